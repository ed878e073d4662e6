"""`"auto"` against the best fixed size, on functions that wait, release the GIL, and hold it."""

import functools
import hashlib
import time
from contextlib import ExitStack

import feedline as fl
from bench.harness import Bench, workload
from feedline.workers.cpus import usable_cpus

BLOCK = bytes(1 << 20)


def waiting(x):
    time.sleep(0.01)
    return x


def releasing(x):
    hashlib.sha256(BLOCK).digest()
    return x


def pure_python(x):
    sum(n * n for n in range(10_000))
    return x


FUNCTIONS = {"waits 10 ms": waiting, "hashes 1 MB, without the GIL": releasing, "pure Python": pure_python}


def count_for(seconds, items):
    """How many items arrive in that time."""
    deadline = time.perf_counter() + seconds
    with iter(items) as run:
        for count, _ in enumerate(run, 1):
            if time.perf_counter() > deadline:
                return count
    raise AssertionError("The input is endless.")


def endless():
    return fl.items(range(10**12))


def race_auto(bench, name, auto, fixed):
    """A short trial of each size finds the best, which then races "auto". Taking the best of a race would be biased."""
    seconds = 0.1 if bench.quick else 0.5

    def rate(items):
        began = time.perf_counter()
        return count_for(seconds / 2, items) / (time.perf_counter() - began)

    best = max(fixed, key=lambda size: rate(fixed[size]))
    sides = {f"{name}, auto": auto, f"{name}, fixed at {best}": fixed[best]}
    timed = {side: functools.partial(count_for, seconds, items) for side, items in sides.items()}
    bench.race(timed, rounds=5, warm_up=False, equal_work=False).rate(*sides, at_least=0.9)


@workload('threadpool_map(max_workers="auto") over the best fixed size, after half a second to settle')
def threads(bench: Bench) -> None:
    for name, fn in FUNCTIONS.items():
        with ExitStack() as stack:
            sizes = sorted({1, 2, usable_cpus(), 2 * usable_cpus(), 32, 64, 128})
            loaders = {size: fl.Loader(endless().threadpool_map(fn, max_workers=size)) for size in ("auto", *sizes)}
            for loader in loaders.values():
                count_for(0.05, stack.enter_context(loader))
            count_for(0.45, auto := loaders.pop("auto"))
            race_auto(bench, name, auto, loaders)


@workload('Loader(workers="auto") over the best fixed size within the usable CPUs')
def processes(bench: Bench) -> None:
    cpus = usable_cpus()
    for name, fn in FUNCTIONS.items():
        with ExitStack() as stack:
            loaders = {size: fl.Loader(endless().map(fn), size) for size in ("auto", *{1, max(1, cpus // 2), cpus})}
            for loader in loaders.values():
                count_for(0, stack.enter_context(loader))
            race_auto(bench, name, loaders.pop("auto"), loaders)
