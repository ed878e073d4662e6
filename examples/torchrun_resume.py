"""Train on 2 ranks, get killed in mid-epoch, and resume on 3 with the very same batches.

    python examples/torchrun_resume.py

That starts this file under torchrun three times, with gloo on loopback. `train` is the part to copy.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import feedline as fl

BATCHES_PER_UPDATE = 6
EPOCHS = 2
SAVE_EVERY = 5
KILL_AT = 17


def write_points(folder):
    """Three files of points, labelled by whether they lie in a circle. Some labels are missing."""
    rng = np.random.default_rng(0)
    for shard in range(3):
        with open(folder / f"points-{shard}.jsonl", "w") as file:
            for number in range(700 * shard, 700 * (shard + 1)):
                point = rng.uniform(-1, 1, 2)
                inside = None if rng.random() < 0.02 else int(point @ point < 0.6)
                print(json.dumps({"id": number, "point": point.tolist(), "inside": inside}), file=file)


def jitter(row, rng):
    return row | {"point": (row["point"] + rng.normal(0, 0.01, 2)).astype(np.float32)}


def train(data, out, kill_at):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    from feedline.torch import LoaderState

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    # The filter hides the length, so the ranks agree among themselves on where each epoch ends.
    rows = fl.read_jsonl(fl.files(f"{data}/points-*.jsonl").shuffle()).filter(lambda row: row["inside"] is not None)
    pipe = rows.shuffle(buffer_size=100).random_map(jitter).batch(16).collate(to="torch")
    loader = fl.Loader(pipe, seed=0)

    checkpoint = {"network": network, "data": LoaderState(loader), "step": 0}
    # The metadata is written last, so a checkpoint that has it is whole.
    if saved := sorted(out.glob("step-*/.metadata")):
        dcp.load(checkpoint, checkpoint_id=saved[-1].parent)

    # An update takes as many batches on any number of ranks, so it sees the same rows.
    accumulate = BATCHES_PER_UPDATE // dist.get_world_size()
    with open(out / f"batches-{dist.get_rank()}-of-{dist.get_world_size()}.jsonl", "a", buffering=1) as log:
        for _ in range(loader.epoch, EPOCHS):
            optimizer.zero_grad()  # The last epoch may have ended in the middle of an update.
            trained_on = []
            for batch in loader:
                loss = torch.nn.functional.cross_entropy(model(batch["point"]), batch["inside"])
                (loss / accumulate).backward()
                trained_on.append(json.dumps([checkpoint["step"], batch["id"].tolist(), batch["point"].tolist()]))
                if len(trained_on) < accumulate:
                    continue
                print(*trained_on, sep="\n", file=log)
                trained_on.clear()
                optimizer.step()
                optimizer.zero_grad()
                checkpoint["step"] += 1
                if checkpoint["step"] % SAVE_EVERY == 0:
                    dcp.save(checkpoint, checkpoint_id=out / f"step-{checkpoint['step']:06}")
                if checkpoint["step"] == kill_at and dist.get_rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == 0:
        np.save(out / "weights.npy", torch.nn.utils.parameters_to_vector(network.parameters()).detach().numpy())
    loader.close()
    del model  # If it outlives the group, its destructor can deadlock with gloo's threads.
    dist.destroy_process_group()


def torchrun(ranks, data, out, kill_at=0):
    out.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    command += [__file__, "--train", str(data), str(out), f"--kill-at={kill_at}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True)
    if bool(done.returncode) != bool(kill_at):
        sys.exit(f"torchrun ended with status {done.returncode}.\n{done.stderr}")


def batches(out, ranks):
    """What a job's ranks trained on, in the global order, each with its step."""
    logs = [(out / f"batches-{rank}-of-{ranks}.jsonl").read_text().splitlines() for rank in range(ranks)]
    return [json.loads(line) for lines in zip(*logs, strict=False) for line in lines]


def show(folder):
    write_points(folder)
    torchrun(2, folder, folder / "unbroken")
    unbroken = batches(folder / "unbroken", 2)
    print(f"Unbroken on 2 ranks: {len(unbroken)} batches.", flush=True)

    torchrun(2, folder, folder / "killed", KILL_AT)
    saved_at = KILL_AT - KILL_AT % SAVE_EVERY
    kept = [batch for batch in batches(folder / "killed", 2) if batch[0] < saved_at]
    print(f"Killed on 2 ranks at step {KILL_AT}. The last checkpoint covers {len(kept)} batches.", flush=True)

    # The job began with 2 lanes, one for each rank. The 3 ranks find that in the checkpoint, and share them.
    out = Path(shutil.copytree(folder / "killed", folder / "resumed"))
    torchrun(3, folder, out)
    rest = batches(out, 3)
    if kept + rest != unbroken:
        sys.exit("Resumed on 3: the batches differ from the unbroken run's.")
    # The sums of gradients are taken in another order, so the weights agree only up to rounding.
    drift = np.abs(np.load(out / "weights.npy") - np.load(folder / "unbroken" / "weights.npy")).max()
    print(f"Resumed on 3: {len(rest)} more, equal to the unbroken run's. Weights differ by {drift:.0e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the data, logs and checkpoints there")
    parser.add_argument("--train", nargs=2, type=Path, metavar=("DATA", "OUT"), help="be one rank, under torchrun")
    parser.add_argument("--kill-at", type=int, default=0, metavar="STEP")
    arguments = parser.parse_args()
    if arguments.train:
        train(*arguments.train, arguments.kill_at)
    elif arguments.keep:
        arguments.keep.mkdir(parents=True)
        show(arguments.keep)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            show(Path(scratch))
