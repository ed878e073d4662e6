"""Warm passes over a disk cache."""

import os
import shutil
import tempfile
from functools import partial

from bench.harness import Bench, dataset, on_torchdata_09, peak_memory, workload


def path_in(folder):
    return lambda item: f"{folder}/{item}.tmp"


def warm_folder(n):
    """The files are written directly, as a cold pass would write them, but without waiting for the disk."""

    def write(folder):
        for item in range(n):
            (folder / f"{item}.tmp").write_text(str(item))

    return str(dataset(f"cache-block-{n}", write))


def with_feedline(folder, n):
    import feedline as fl

    f = path_in(folder)
    return sum(1 for _ in fl.items(range(n)).on_disk_cache(filepath_fn=f).end_caching(filepath_fn=f))


def with_datapipes(folder, n):
    from torchdata.datapipes.iter import IterableWrapper

    f = path_in(folder)
    block = IterableWrapper(range(n)).on_disk_cache(filepath_fn=f).map(lambda item: (item, str(item).encode()))
    return sum(1 for _ in block.end_caching(filepath_fn=f))


def with_stat(folder, n):
    f = path_in(folder)
    return sum(1 for item in range(n) if os.stat(f(item)))


def cold(n):
    folder = tempfile.mkdtemp()
    try:
        return with_feedline(folder, n)
    finally:
        shutil.rmtree(folder)


@workload("on_disk_cache, warm, 1,000 items")
def warm_beside_torchdata(bench: Bench) -> None:
    folder = warm_folder(n := 1000)
    sides = {"feedline": partial(with_feedline, folder, n), "TorchData 0.9": on_torchdata_09(with_datapipes, folder, n)}
    bench.race(sides, rounds=9).rate("feedline", "TorchData 0.9", at_least=5)


@workload("on_disk_cache, warm, 100,000 items")
def warm_beside_stat(bench: Bench) -> None:
    folder = warm_folder(n := bench.size(100_000))
    race = bench.race(
        {
            "feedline": partial(with_feedline, folder, n),
            "os.stat": partial(with_stat, folder, n),
            "feedline on a tenth": partial(with_feedline, folder, n // 10),
        },
        equal_work=False,
    )
    race.rate("feedline", "os.stat", at_least=0.3)
    race.time("feedline", "feedline on a tenth", at_most=1.5)
    peaks = [peak_memory(with_feedline, folder, count) for count in (n // 10, n)]
    bench.value("peak memory over that on a tenth", peaks[1] / peaks[0], "x", at_most=1.05)


@workload("on_disk_cache, cold")
def cold_passes(bench: Bench) -> None:
    n = bench.size(2000)
    sides = {"feedline": partial(cold, n), "feedline on a tenth": partial(cold, n // 10)}
    bench.race(sides, rounds=2, warm_up=False, equal_work=False).time("feedline", "feedline on a tenth", at_most=1.5)
