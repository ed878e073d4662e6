"""The drop-in DataLoader beside torch's, and the cost of agreement between ranks."""

import json
import os
import socket
import subprocess
import sys
import tarfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

import feedline as fl
from bench.harness import Bench, dataset, workload
from bench.workloads.workers import write_jpeg_shards

STEP = 0.010


def write_jpeg_files(folder, count):
    write_jpeg_shards(folder, count)
    for shard in list(folder.glob("*.tar")):
        with tarfile.open(shard) as archive:
            for member in archive:
                if member.name.endswith(".jpg"):
                    (folder / member.name).write_bytes(archive.extractfile(member).read())
        shard.unlink()


class Photos:
    """A dataset in the manner of torchvision's ImageFolder with Resize and ToTensor."""

    def __init__(self, folder):
        self.paths = sorted(map(str, folder.glob("*.jpg")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import torch
        from PIL import Image

        with Image.open(self.paths[index]) as image:
            pixels = np.array(image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float().div(255), index


class Tensors:
    """Samples that cost nothing to make, so that 32 of them measure the collation and the transport of 19 MB."""

    def __init__(self, count):
        import torch

        self.count, self.sample = count, torch.ones(3, 224, 224)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.sample, index


def race_loaders(bench, data, at_least, rounds):
    import torch

    from feedline.torch import DataLoader

    def side(loader):
        def epoch():
            count = labels = 0
            for images, indices in loader:
                count, labels = count + len(images), labels + int(indices.sum())
                images[:, :, ::4, 0].sum()  # Reads from every page, as a copy to the GPU would.
            return count, labels

        return epoch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    options = {"batch_size": 32, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    ours, theirs = DataLoader(data, **options), torch.utils.data.DataLoader(data, **options)
    try:
        race = bench.race({"feedline": side(ours), "torch": side(theirs)}, unit="samples", rounds=rounds)
        race.rate("feedline", "torch", at_least=at_least)
    finally:
        ours.close()
        torch.set_num_threads(threads)


@workload("feedline.torch.DataLoader on a map-style dataset of 500x375 JPEGs, batch 32, 2 workers")
def jpegs(bench: Bench) -> None:
    count = bench.size(512, quick=128)
    race_loaders(bench, Photos(dataset(f"jpeg-files-{count}", lambda folder: write_jpeg_files(folder, count))), 1.05, 3)


@workload("feedline.torch.DataLoader on batches of 19 MB, 2 workers")
def large_batches(bench: Bench) -> None:
    race_loaders(bench, Tensors(32 * bench.size(60)), 4, 3)


class Counted:
    def __init__(self, count):
        self.count, self.fetched = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.fetched.append(index)
        return index


@workload("feedline.torch.DataLoader resuming at 90% of a shuffled epoch")
def resume(bench: Bench) -> None:
    from feedline.torch import DataLoader

    count = bench.size(256_000)
    stopped, resumed = (DataLoader(Counted(count), 256, shuffle=True) for _ in range(2))
    earlier = {int(index) for batch in islice(stopped, len(stopped) * 9 // 10) for index in batch.tolist()}
    state = json.dumps(stopped.state_dict())
    began = time.perf_counter()
    resumed.load_state_dict(json.loads(state))
    batches = iter(resumed)
    next(batches)
    bench.value(f"time to the first batch, of {count:,} samples", 1000 * (time.perf_counter() - began), "ms")
    list(batches)
    fetched = resumed.dataset.fetched
    if len(earlier | set(fetched)) != count:
        raise ValueError("The resumed loader missed samples.")
    bench.value("earlier samples fetched", len(earlier.intersection(fetched)), "samples", at_most=0)
    bench.value("state", len(state), "bytes")


def be_rank(rank, port, listener, steps, rounds):
    """Time epochs of steps that wait 10 ms, as for a GPU, with agreement and without. Rank 0 prints the times."""
    import torch.distributed as dist

    own = {"master_listen_fd": listener} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, **own)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    pipe = fl.items(range(2 * 32 * steps)).filter(lambda n: True).batch(32).collate()
    loaders = {uneven: fl.Loader(pipe, uneven=uneven) for uneven in ("drop", "keep")}
    times = {uneven: [] for uneven in loaders}
    for loader in loaders.values():
        list(loader)
    for turn in range(rounds):
        for uneven in list(loaders)[:: -1 if turn % 2 else 1]:
            dist.barrier()
            wall, cpu = time.perf_counter(), time.process_time()
            if sum(time.sleep(STEP) is None for _ in loaders[uneven]) != steps:
                raise ValueError("The epoch has the wrong length.")
            times[uneven].append([(time.perf_counter() - wall) / steps, (time.process_time() - cpu) / steps])
    dist.barrier()
    if rank == 0:
        print(json.dumps(times))


@workload("Agreement between 2 ranks on a pipe of unknown length, steps of 10 ms")
def agreement(bench: Bench) -> None:
    steps, rounds = bench.size(150, quick=20), bench.size(3, quick=1)
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = (listener.getsockname()[1], listener.fileno(), steps, rounds)
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import be_rank; be_rank({rank}, *{arguments})"],
                cwd=Path(__file__).parents[2],
                env=os.environ | loopback,
                pass_fds=[listener.fileno()],
                stdout=subprocess.PIPE,
            )
            for rank in range(2)
        ]
    try:
        times = json.loads(ranks[0].communicate(timeout=120)[0].splitlines()[-1])
        ranks[1].communicate(timeout=20)
    finally:
        for rank in ranks:
            rank.kill()
    extra = 100 * (np.array(times["drop"]) - np.array(times["keep"])) / STEP
    bench.value("time added to a step", extra[:, 0].tolist(), "%", at_most=2)
    bench.value("CPU time added to a step, all threads", extra[:, 1].tolist(), "%", at_most=2)
