"""How the rate grows with the workers, up to the machine's cores. Each worker always has as much to do."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import feedline as fl
from bench.harness import Bench, dataset, workload
from bench.workloads import text, workers
from bench.workloads.lanes import with_cpu_times
from feedline.workers.confinement import keep_freed_memory


def sizes():
    """1, the number of cores, and the powers of four between them."""
    cores = os.cpu_count()
    return [n for n in (1, 4, 16, 64) if n < cores] + [cores]


def _bare_pool(n, *initializer):
    return ProcessPoolExecutor(n, multiprocessing.get_context("spawn"), *initializer)


def _report(bench, n, race, first, trainer, limit):
    rates = race.rates[f"{n} workers"]
    bench.value(f"{n} workers over 1", [rate / first for rate in rates], "x")
    race.rate(f"{n} workers", limit)
    bench.value(f"trainer's CPU time with {n} workers", trainer[1:], "s")


def _tokens_by_hand(paths, buffer):
    return text.tally(text.by_hand(paths, buffer))


@workload("The text pipeline, with a lane for each worker")
def packed(bench: Bench) -> None:
    """The limit is as many processes that each run the hand-written loop, and hand nothing over."""
    paths, buffer, first = text.corpus(bench.size(text.RECORDS)), bench.size(text.BUFFER), None
    for n in sizes():
        trainer, limit = [], f"{n} hand-written loops"
        loader = fl.Loader(text.pipeline(paths * n, buffer), workers=n, lanes=n, uneven="keep")
        with loader, _bare_pool(n, keep_freed_memory) as bare:
            sides = {
                f"{n} workers": with_cpu_times(lambda loader=loader: text.tally(loader), trainer),
                limit: lambda n=n: sum(bare.map(_tokens_by_hand, [paths] * n, [buffer] * n)),
            }
            race = bench.race(sides, unit="tokens", rounds=3)
        first = first or max(race.rates["1 workers"])
        _report(bench, n, race, first, trainer, limit)


def _decode_all(_):
    labels = [workers.decode(sample)[1] for sample in workers.in_memory]
    return len(labels), sum(labels)


@workload("JPEG shards with skips, on one lane and on a lane for each worker")
def jpegs(bench: Bench) -> None:
    """The limit is as many processes that only decode, from memory."""
    count, first = bench.size(768, quick=128), None
    folder = dataset(f"jpeg-shards-{count}", lambda folder: workers.write_jpeg_shards(folder, count))
    paths = sorted(map(str, folder.glob("*.tar")))
    for n in sizes():
        pipe = fl.read_webdataset(paths * n).map(workers.decode, on_error="skip").batch(32).collate()
        trainer, limit = [], f"{n} processes that only decode"
        with ExitStack() as stack:
            many, one = (stack.enter_context(fl.Loader(pipe, workers=n, lanes=lanes)) for lanes in (n, 1))
            bare = stack.enter_context(_bare_pool(n, workers.hold_samples, (paths,)))
            sides = {
                f"{n} workers": with_cpu_times(lambda many=many: workers.tally(many), trainer),
                f"{n} workers, 1 lane": lambda one=one: workers.tally(one),
                limit: lambda n=n, bare=bare: tuple(map(sum, zip(*bare.map(_decode_all, range(n)), strict=True))),
            }
            race = bench.race(sides, unit="images", rounds=2)
        first = first or max(race.rates["1 workers"])
        _report(bench, n, race, first, trainer, limit)
        race.rate(f"{n} workers, 1 lane", limit)


def _sum_of_squares(n):
    return n + sum(i * i for i in range(5000))


@workload("threadpool_map of a pure-Python function")
def threads(bench: Bench) -> None:
    """It scales only on a free-threaded Python, and needs nothing installed there but feedline."""
    count = bench.size(4000)
    numbers = fl.items(range(count))
    bench.value("the GIL is on", getattr(sys, "_is_gil_enabled", lambda: True)())
    sides = {"map": lambda: (count, sum(numbers.map(_sum_of_squares)))}
    for n in sizes():
        sides[f"{n} threads"] = lambda n=n: (count, sum(numbers.threadpool_map(_sum_of_squares, max_workers=n)))
    race = bench.race(sides, rounds=3)
    for n in sizes():
        race.rate(f"{n} threads", "map")
