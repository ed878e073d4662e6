"""One process of a JAX job on loopback, with two CPU devices. It prints what it has found as JSON lines."""

import json
import os
import signal
import sys
import warnings
from itertools import islice

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl
import feedline.jax

# The filter hides the length, and leaves one lane shorter than the other.
PIPE = fl.items(range(60)).filter(lambda n: n % 2 or n < 44).shuffle(5).batch(4, drop_last=True).collate()


def record(name, value):
    print(json.dumps([name, value]), flush=True)


def whole(array):
    return multihost_utils.process_allgather(array, tiled=True).tolist()


def train(folder, steps, stop=None):
    """Go on from the latest checkpoint, if any, and save after step 7, which is in the second epoch."""
    loader, seen = feedline.jax.Loader(PIPE), []
    everywhere = NamedSharding(Mesh(np.array(jax.devices()), ("all",)), PartitionSpec())
    weights = jax.make_array_from_process_local_data(everywhere, np.ones(1, np.float32))
    update = jax.jit(lambda weights, batch: 0.9 * weights + batch.mean(), out_shardings=everywhere)
    with ocp.CheckpointManager(folder) as manager, loader:
        if step := manager.latest_step() or 0:
            items = {"model": ocp.args.StandardRestore({"weights": weights}), "data": loader.restore_args()}
            weights = manager.restore(step, args=ocp.args.Composite(**items))["model"]["weights"]
        while step < steps:
            for batch in islice(loader, steps - step):
                weights, step = update(weights, batch), step + 1
                seen.append(whole(batch))
                if step == 7 and stop:
                    items = {"model": ocp.args.StandardSave({"weights": weights}), "data": loader.save_args()}
                    manager.save(step, args=ocp.args.Composite(**items))
                if step == stop:
                    manager.wait_until_finished()
                    multihost_utils.sync_global_devices("saved")
                    os.kill(os.getpid(), signal.SIGKILL)
    return {"seen": seen, "weights": np.asarray(weights).tolist()}


def first(folder):
    record("whole", train(f"{folder}/unbroken", 13))
    with warnings.catch_warnings(record=True, action="always") as caught:
        fl.Loader(PIPE)
    record("warnings", [str(each.message) for each in caught])

    padded = feedline.jax.Loader(fl.items(range(11)).filter(bool).batch(4).collate(), uneven="pad")
    record("real", [n for rows, flags in padded for n, flag in zip(whole(rows), whole(flags), strict=True) if not flag])

    # The model is split across the processes, and the rows within each.
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("model", "data"))
    rows = fl.items(np.arange(8).reshape(4, 2)).batch(2).collate()
    loader = feedline.jax.Loader(rows, sharding=NamedSharding(mesh, PartitionSpec("data", "model")))
    record("peers", [whole(batch) for batch in loader])

    try:
        list(feedline.jax.Loader(fl.items(range(12)).batch(4).collate()))
    except fl.DataError as error:
        record("short batch", str(error))

    failing = fl.items(range(400)).filter(lambda n: n != 301 or 1 // 0).batch(2).collate()
    try:
        list(feedline.jax.Loader(failing))
    except (ZeroDivisionError, fl.FeedlineError) as error:
        record("failure", type(error).__name__)
    train(f"{folder}/killed", 13, stop=9)


def second(folder):
    record("rest", train(f"{folder}/killed", 13))


if __name__ == "__main__":
    job, folder, port, process, processes = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])
    jax.config.update("jax_num_cpu_devices", 2)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            address, processes, process, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    globals()[job](folder)
    record("torch", "torch" in sys.modules)
