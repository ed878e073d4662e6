"""Branching, merging and grouping: rates, the cost of large buffers, and padding."""

import math
from itertools import islice

import feedline as fl
from bench.harness import Bench, on_torchdata_09, workload
from feedline.core import seeds


def parity(x):
    return x & 1


def group_of(x):
    """Groups of 4, of which 16 are open at a time."""
    return (x >> 6 << 4) | (x & 15)


def fork_and_zip(source, n):
    a, b = source.fork(2)
    return n, sum(pair[1] for pair in a.zip(b))


def demux_and_mux(source, n):
    even, odd = source.demux(2, parity)
    return n, sum(even.mux(odd))


def group(source, n):
    return n, sum(members[-1] for members in source.groupby(group_of, group_size=4))


def with_datapipes(job, n):
    from torchdata.datapipes.iter import IterableWrapper

    return job(IterableWrapper(range(n), deepcopy=False), n)


def against_datapipes(bench, job):
    n = bench.size(48_000, quick=3200)
    sides = {"feedline": lambda: job(fl.items(range(n)), n), "DataPipes": on_torchdata_09(with_datapipes, job, n)}
    bench.race(sides, rounds=9).rate("feedline", "DataPipes", at_least=5)


@workload("fork and zip")
def forking(bench: Bench) -> None:
    against_datapipes(bench, fork_and_zip)


@workload("demux and mux")
def demuxing(bench: Bench) -> None:
    against_datapipes(bench, demux_and_mux)


@workload("groupby, groups of 4")
def grouping(bench: Bench) -> None:
    against_datapipes(bench, group)


def uniform_length(x):
    return seeds.draw(0, x) % 1024 + 1


def lagging(branches, size):
    a, b = branches
    return a.skip(size // 2 - 1).zip(b)


def same(x):
    return x


def joined(numbers, size):
    """Every other key is sought far ahead, and the rest have been waiting."""
    return numbers.zip_with_iter(numbers, lambda x: x if x & 1 else x + size // 4 * 2, same, buffer_size=size)


# Each keeps its buffer well filled. `numbers` is endless, so what is timed is the steady state.
HOLDING = {
    "fork": lambda numbers, size: lagging(numbers.fork(2, size), size),
    "demux": lambda numbers, size: lagging(numbers.demux(2, parity, buffer_size=size), size),
    "zip_with_iter": joined,
    "groupby": lambda numbers, size: numbers.groupby(same, buffer_size=size),
    "shuffle": lambda numbers, size: numbers.shuffle(size),
}


@workload("Time for an item with a buffer of 1,000,000 and of 1,000")
def large_buffers(bench: Bench) -> None:
    import numpy as np

    small, large, n = 1000, bench.size(1_000_000, quick=20_000), bench.size(20_000)
    # A logarithm doubles between the two. As much again is for memory that no longer fits the processor's caches.
    most = 2 * math.log(1_000_000) / math.log(small)
    numbers, ones = fl.items(range(2**60)), np.ones(1024, np.uint16)
    sequences = [ones[: uniform_length(x)] for x in range(4096)]

    def compare(name, build, counts):
        with iter(build(numbers, small)) as few, iter(build(numbers, large)) as many:
            sides = {
                f"{name} of {size:,}": lambda run=run, count=count: sum(1 for _ in islice(run, count))
                for size, run, count in zip((large, small), (many, few), counts, strict=True)
            }
            bench.race(sides, rounds=3, equal_work=False).time(*sides, at_most=most)

    for name, build in HOLDING.items():
        compare(name, build, (n, n))
    compare(
        "pack",
        lambda numbers, size: numbers.map(lambda x: sequences[x % 4096]).pack(2048, split=False, buffer_size=size),
        (n // 8, n // 8),
    )

    # Its work comes a window at a time, so it is timed over whole windows.
    def bucketize(size, items):
        lengths = fl.items([len(sequence) for sequence in sequences]).cycle().header(items)
        return lambda: sum(map(len, lengths.max_token_bucketize(16384, same, buffer_size=size)))

    sides = {
        f"max_token_bucketize of {large:,}": bucketize(large, large),
        f"max_token_bucketize of {small:,}": bucketize(small, large // 10),
    }
    bench.race(sides, rounds=1, warm_up=False, equal_work=False).time(*sides, at_most=most)


def padding(batches):
    return 100 * (1 - sum(map(sum, batches)) / sum(max(batch) * len(batch) for batch in batches))


@workload("Padding, with lengths uniform from 1 to 1,024 and a buffer of 1,000")
def waste(bench: Bench) -> None:
    import numpy as np

    lengths, ones = fl.items(range(bench.size(100_000))).map(uniform_length), np.ones(1024, np.int8)
    rows = lengths.map(lambda length: ones[:length]).pack(2048, split=False, buffer_size=1000)
    bench.value("pack(2048, split=False)", 100 * (1 - np.mean([row["tokens"].mean() for row in rows])), "%", at_most=2)
    batches = list(lengths.max_token_bucketize(16384, same, buffer_size=1000, include_padding=True))
    bench.value("max_token_bucketize(16384, include_padding=True)", padding(batches), "%", at_most=5)
