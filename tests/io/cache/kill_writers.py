"""Kills a cache writer at a random moment, 100 times, while three others share its folder. Prints what it saw.

It is a program of its own so that it can fork, which is quick, but unsafe in a process with threads.
"""

import json
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import feedline as fl

ITEMS = range(4)


def names(folder, item):
    """One file at the key, several with one at the key, several elsewhere, and one elsewhere."""
    return [f"{folder}/{item}{suffix}" for suffix in ([""], [".a", "", ".b"], [".a", ".b"], [".a"])[item]]


def content(name):
    return os.path.basename(name).encode() * 30_000


def work(folder, order, log, on_start):
    def chunks(name):
        on_start()
        for start in range(0, len(data := content(name)), 20_000):
            yield data[start : start + 20_000]
            time.sleep(0.0002)

    def make(item):
        os.write(log, b"%d" % item)
        return [(name, chunks(name)) for name in names(folder, item)]

    paths = []
    for path in fl.items(order).on_disk_cache(lambda item: f"{folder}/{item}").flatmap(make).end_caching(timeout=60):
        assert Path(path).read_bytes() == content(path), path
        paths.append(path)
    assert paths == [name for item in order for name in names(folder, item)], paths


def spawn(fn):
    if pid := os.fork():
        return pid
    try:
        fn()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def one_round(folder, rng, seen):
    orders = [rng.sample(ITEMS, len(ITEMS)) for _ in range(4)]
    (made, log), (started, start), (gate, opener) = os.pipe(), os.pipe(), os.pipe()
    nowhere = os.open(os.devnull, os.O_WRONLY)
    others = [spawn(lambda o=order: (os.read(gate, 1), work(folder, o, log, int))) for order in orders[1:]]
    victim = spawn(lambda: (work(folder, orders[0], nowhere, lambda: os.write(start, b".")), signal.pause()))
    os.close(start)
    os.read(started, 1)
    os.write(opener, b"...")
    time.sleep(rng.random() ** 2 * 0.008)
    os.kill(victim, signal.SIGKILL)
    seen["killed"] += os.waitpid(victim, 0)[1] == signal.SIGKILL
    seen["failed"] += sum(os.waitpid(pid, 0)[1] != 0 for pid in others)
    os.close(log)
    makes = os.read(made, 100)
    seen["made twice"] += len(makes) - len(set(makes))
    seen["taken over"] += b"%d" % orders[0][0] in makes
    seen["partial files"] += len(list(folder.glob(".*.partial")))
    for descriptor in (made, started, gate, opener, nowhere):
        os.close(descriptor)


if __name__ == "__main__":
    root, rng, seen = Path(sys.argv[1]), random.Random(0), Counter()
    work(root / "imports", ITEMS, os.open(os.devnull, os.O_WRONLY), int)
    for number in range(100):
        one_round(root / str(number), rng, seen)
    print(json.dumps(seen))
