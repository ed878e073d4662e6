"""The soak's job. It prints a line for each batch, and goes on until it is killed."""

import hashlib
import json
import logging
import sys
import time
from pathlib import Path

import numpy as np

import feedline as fl

SAVE_EVERY = 7


def decode(sample):
    return np.frombuffer(sample["bin"], np.uint8)


def augment(pixels, rng):
    # Large enough that a batch comes back through shared memory.
    return np.tile(pixels, 16) + rng.integers(256, dtype=np.uint8)


def batches(shards, **options):
    samples = fl.read_webdataset(fl.files(shards).shuffle(), interleave=2, **options).shuffle(buffer_size=200)
    return samples.map(decode).random_map(augment).batch(16).collate()


def digests(loader):
    while True:
        for batch in loader:
            yield hashlib.sha1(batch).hexdigest()


def train(shards, checkpoint, workers, seconds_a_step):
    with fl.Loader(batches(shards, storage_options={"timeout": 1}), workers=workers) as loader:
        step = 0
        if checkpoint.exists():
            step, state = json.loads(checkpoint.read_text())
            loader.load_state_dict(state)
        for digest in digests(loader):
            print(step, digest, flush=True)
            step += 1
            if step % SAVE_EVERY == 0:
                draft = checkpoint.with_suffix(".draft")
                draft.write_text(json.dumps([step, loader.state_dict()]))
                draft.replace(checkpoint)
            time.sleep(seconds_a_step)


if __name__ == "__main__":
    logging.getLogger("feedline").setLevel(logging.ERROR)
    train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
