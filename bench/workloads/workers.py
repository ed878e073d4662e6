"""Worker processes and thread pools, beside torch's DataLoader, TorchData 0.9 and the limits of the machine."""

import io
import multiprocessing
import tarfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import feedline as fl
from bench.harness import Bench, dataset, on_torchdata_09, stopwatch, workload
from bench.workloads.lanes import cpu_seconds_of_children, with_cpu_times
from feedline.workers.confinement import keep_freed_memory

SHARDS = 4


def write_jpeg_shards(folder, count):
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos, rng, jpegs = load_sample_images().images, np.random.default_rng(0), []
    for n in range(64):
        top, left = rng.integers(0, 50), rng.integers(0, 140)
        Image.fromarray(photos[n % 2][top : top + 375, left : left + 500]).save(
            file := io.BytesIO(), "JPEG", quality=90
        )
        jpegs.append(file.getvalue())
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for n in range(shard, count, SHARDS):
                for extension, data in (("jpg", jpegs[n % 64]), ("cls", b"%d" % (n % 10))):
                    member = tarfile.TarInfo(f"{n:06}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def decode(sample):
    import numpy as np
    from PIL import Image

    image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
    return np.array(image), int(sample["cls"])


in_memory = []


def hold_samples(paths):
    keep_freed_memory()  # as feedline's workers do, or they would beat the limit
    in_memory.extend(fl.read_webdataset(paths))


def decode_half(half):
    labels = [decode(sample)[1] for sample in in_memory[half::2]]
    return len(labels), sum(labels)


def tally(batches):
    sizes_and_sums = [(len(images), int(labels.sum())) for images, labels in batches]
    return tuple(map(sum, zip(*sizes_and_sums, strict=True)))


@workload("Shards of 500x375 JPEGs, Pillow decode and resize to 224, batch 32, 2 workers")
def jpegs(bench: Bench) -> None:
    import webdataset as wds
    from torch.utils.data import DataLoader

    # Long enough that the start and the last batch of an epoch, when a worker is idle, do not decide the ratio.
    count = bench.size(4096, quick=128)
    folder = dataset(f"jpeg-shards-{count}", lambda folder: write_jpeg_shards(folder, count))
    paths = sorted(map(str, folder.glob("*.tar")))
    caller_shares, plain_cpu, skipping_cpu = [], [], []

    with ExitStack() as stack:
        samples = fl.read_webdataset(paths)
        plain = stack.enter_context(fl.Loader(samples.map(decode).batch(32).collate(), workers=2))
        skipping = stack.enter_context(fl.Loader(samples.map(decode, on_error="skip").batch(32).collate(), workers=2))
        bare = stack.enter_context(ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), hold_samples, (paths,)))
        shards = wds.WebDataset(paths, shardshuffle=False).map(decode).batched(32)
        peer = DataLoader(shards, batch_size=None, num_workers=2, persistent_workers=True)

        def with_feedline():
            workers = cpu_seconds_of_children()
            with stopwatch():
                work = with_cpu_times(lambda: tally(plain), plain_cpu)()
            caller = plain_cpu[-1]
            caller_shares.append(100 * caller / (caller + cpu_seconds_of_children() - workers))
            return work

        sides = {
            "feedline": with_feedline,
            "two processes that only decode": lambda: tuple(map(sum, zip(*bare.map(decode_half, (0, 1)), strict=True))),
            'feedline with on_error="skip"': with_cpu_times(lambda: tally(skipping), skipping_cpu),
            "DataLoader with WebDataset": lambda: tally(peer),
        }
        race = bench.race(sides, unit="images", rounds=3)
    race.rate("feedline", "two processes that only decode", at_least=0.95)
    race.rate('feedline with on_error="skip"', "two processes that only decode", at_least=0.88)
    race.rate("feedline", "DataLoader with WebDataset")
    bench.value("CPU time in the calling process", caller_shares[1:], "%", at_most=5)
    ratios = [skips / none for skips, none in zip(skipping_cpu[1:], plain_cpu[1:], strict=True)]
    bench.value("the same with skips, over that without", ratios, "x", at_most=1.5)
    bench.value("the calling process's CPU time for an image", [1e3 * cpu / count for cpu in skipping_cpu[1:]], "ms")


def decode_to_floats(sample):
    image, label = decode(sample)
    return image.astype("float32"), label


def holding(batches, n):
    """Keep the last `n` batches alive, as the queue before a busy trainer does. A new one then lands in cold memory."""
    held = deque(maxlen=n)
    return (held.append(batch) or batch for batch in batches)


@workload("The same JPEGs from a generator, which stays in the calling process")
def jpegs_from_generator(bench: Bench) -> None:
    """With skips, that process makes up the batches, and a worker stacks them. After an inline map it stacks them."""
    count = bench.size(4096, quick=128)
    folder = dataset(f"jpeg-shards-{count}", lambda folder: write_jpeg_shards(folder, count))
    samples = list(fl.read_webdataset(sorted(map(str, folder.glob("*.tar")))))[: count // 2]
    source = fl.items(lambda: iter(samples))
    for case, fn, held in ("5 MB", decode, 0), ("5 MB, 8 held", decode, 8), ("19 MB", decode_to_floats, 0):
        skipping = source.map(fn, on_error="skip")
        pipes = {"no skips": source.map(fn), "skips": skipping, "stacked here": skipping.map(same, inline=True)}
        cpu, sides = {name: [] for name in pipes}, {}
        with ExitStack() as stack:
            for name, pipe in pipes.items():
                loader = stack.enter_context(fl.Loader(pipe.batch(32).collate(), workers=2))
                side = with_cpu_times(lambda loader=loader, held=held: tally(holding(loader, held)), cpu[name])
                sides[f"{case}, {name}"] = side
            bench.race(sides, unit="images", rounds=3).rate(f"{case}, skips", f"{case}, stacked here")
        for name, times in cpu.items():
            each = [1e3 * seconds / len(samples) for seconds in times[1:]]
            bench.value(f"{case}, {name}: the calling process's CPU time for an image", each, "ms")


class Filled:
    """A dataset of float arrays that cost next to nothing to make, so that the transport is what is timed."""

    def __init__(self, count, shape):
        self.count, self.shape = count, shape

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        import numpy as np

        return np.full(self.shape, index, np.float32)


def touch(batches):
    """Read a value from each page, since memory that is mapped and never read has not been paid for."""
    import numpy as np

    sums = [float(np.asarray(batch).reshape(-1)[::1024].sum(dtype=np.float64)) for batch in batches]
    return len(sums), sum(sums)


def race_large_batches(bench, pipe, dataset, batch_size):
    from torch.utils.data import DataLoader

    peer = DataLoader(dataset, batch_size=batch_size, num_workers=2, persistent_workers=True)
    with fl.Loader(pipe, workers=2) as loader:
        sides = {"feedline": lambda: touch(loader), "DataLoader": lambda: touch(peer)}
        return bench.race(sides, unit="batches", rounds=9)


@workload("Batches of 19 MB from 2 workers, made whole")
def large_batches(bench: Bench) -> None:
    batches = Filled(bench.size(64, quick=6), (32, 3, 224, 224))
    race_large_batches(bench, fl.items(batches), batches, None).rate("feedline", "DataLoader", at_least=4)


@workload("Batches of 19 MB from 2 workers, stacked from 32 images")
def stacked_batches(bench: Bench) -> None:
    images = Filled(32 * bench.size(64, quick=6), (3, 224, 224))
    race = race_large_batches(bench, fl.items(images).batch(32).collate(), images, 32)
    race.rate("feedline", "DataLoader", at_least=6)


def same(x):
    return x


def wait_5_ms(x):
    time.sleep(0.005)
    return x


def with_feedline(fn, count, threads):
    return count, sum(fl.items(range(count)).threadpool_map(fn, max_workers=threads))


def with_datapipes(fn, count, threads):
    from torchdata.datapipes.iter import IterableWrapper

    return count, sum(IterableWrapper(range(count)).threadpool_map(fn, max_workers=threads))


def with_bare_threads(fn, count, threads):
    """Each thread works through a share of its own, with no hand-over and no order."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        return count, sum(pool.map(lambda first: sum(map(fn, range(first, count, threads))), range(threads)))


@workload("threadpool_map, trivial function, 4 threads")
def trivial_threads(bench: Bench) -> None:
    work = same, bench.size(50_000, quick=2000), 4
    race = bench.race(
        {"feedline": lambda: with_feedline(*work), "TorchData 0.9": on_torchdata_09(with_datapipes, *work)}
    )
    race.rate("feedline", "TorchData 0.9", at_least=5)


@workload("threadpool_map, 5 ms waits, 64 threads")
def waiting_threads(bench: Bench) -> None:
    work = wait_5_ms, bench.size(64 * 200, quick=640), 64
    sides = {
        "feedline": lambda: with_feedline(*work),
        "threads that only wait": lambda: with_bare_threads(*work),
        "TorchData 0.9": on_torchdata_09(with_datapipes, *work),
    }
    race = bench.race(sides, rounds=3)
    race.rate("feedline", "threads that only wait", at_least=0.95)
    race.rate("feedline", "TorchData 0.9")
    bench.value("rate of feedline over 64 items in 5 ms", [rate * 0.005 / 64 for rate in race.rates["feedline"]], "x")
