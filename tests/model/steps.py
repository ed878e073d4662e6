"""Operations to build random pipelines from, each beside what it does to a plain list of integers."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import feedline as fl


@dataclass(frozen=True)
class Step:
    build: Callable
    """Takes a pipe, a size from 1 to 6, and `mapped`, which stands in for `Pipe.map` at some speed."""
    model: Callable
    """Takes a list and the size."""
    known: Callable = list
    """What the model can tell of the output. With `sorted` it gives the items in any order."""
    draws: bool = False
    repeats: bool = False
    """It reads its input more than once, and a random input differs each time."""
    by_position: bool = False
    """What it, or a step after it, gives depends on which lane an item falls to."""


def digest(group):
    """One integer for a group of them, which depends on their order."""
    total = 7
    for x in group:
        total = (total * 31 + (-1 if x is None else int(x))) % 1_000_003
    return total


def chunks(xs, n):
    return [xs[at : at + n] for at in range(0, len(xs), n)]


def in_turn(*lists):
    return [x for turn in itertools.zip_longest(*lists) for x in turn if x is not None]


def fail_on_multiples(x, n):
    if x % (n + 1) == 0:
        raise ValueError(x)
    return x


async def negate(x):
    return -x


def stream(xs):
    return fl.items(lambda: iter(xs))


class Counting:
    """A source that keeps a state of its own."""

    def __init__(self, n):
        self.n, self.at = n, 0

    def __iter__(self):
        while self.at < self.n:
            self.at += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Dataset:
    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return range(self.n)[index]


def from_files(n, folder):
    """Three files of unequal length."""
    paths = [folder / f"{n}-{part}.jsonl" for part in range(3)]
    for path, part in zip(paths, (range(n // 2), range(n // 2, n * 2 // 3), range(n * 2 // 3, n)), strict=True):
        if not path.exists():
            path.write_text("".join(f"{x}\n" for x in part))
    return fl.read_jsonl(paths)


def from_damaged_files(n, folder):
    """Two files in which a line that is no JSON follows every fourth record."""
    paths = [folder / f"{n}-damaged-{part}.jsonl" for part in range(2)]
    for path, part in zip(paths, (range(n // 3), range(n // 3, n)), strict=True):
        if not path.exists():
            path.write_text("".join(f"{x}\n" + "{\n" * (x % 4 == 1) for x in part))
    return fl.read_jsonl(paths, on_error="skip")


# Ways to run a map, and what to add after a step. None of them may change the stream, or what a state fits.
SPEEDS = {
    "plain": (fl.Pipe.map, lambda pipe: pipe),
    "prefetch": (fl.Pipe.map, lambda pipe: pipe.prefetch(3)),
    "extra map": (lambda pipe, fn, **options: pipe.map(fn, inline=True, **options), lambda pipe: pipe.map(int)),
    "threads": (
        lambda pipe, fn, **options: pipe.threadpool_map(fn, scheduled_tasks=5, max_workers=2, **options),
        lambda pipe: pipe.threadpool_map(int, scheduled_tasks=3, max_workers=2),
    ),
}

# Each gives range(n).
SOURCES = {
    "range": lambda n, folder: fl.items(range(n)),
    "generator": lambda n, folder: stream(range(n)),
    "dataset": lambda n, folder: fl.items(Dataset(n)),
    "stateful": lambda n, folder: fl.items(Counting(n)),
    "files": from_files,
    "damaged files": from_damaged_files,
}


def fork_and_zip(pipe, n, mapped):
    left, right = pipe.fork(2, buffer_size=1)
    return mapped(mapped(left, lambda x: x + n).zip(right), digest)


def fork_and_lag(pipe, n, mapped):
    left, right = pipe.fork(2)
    return mapped(mapped(left, abs).skip(n).zip(right), digest)


def fork_and_concat(pipe, n, mapped):
    left, right = pipe.fork(2)
    return mapped(left, lambda x: x + n).concat(right)


def demux_and_mux(pipe, n, mapped):
    left, right = pipe.demux(2, lambda x: int(x % (n + 1) == 0))
    return mapped(left, lambda x: -x).mux_longest(right)


def unzip_and_zip(pipe, n, mapped):
    left, right = mapped(pipe, lambda x: (x, x + n)).unzip(2)
    return mapped(right.zip(left), digest)


def join(pipe, n, mapped):
    left, right = pipe.enumerate().fork(2)
    backwards = right.batch(n).flatmap(reversed)
    return left.zip_with_iter(backwards, lambda pair: pair[0], merge_fn=lambda a, b: a[1] + b[1])


def same(xs, n):
    return xs


STEPS = {
    "map": Step(lambda p, n, mapped: mapped(p, lambda x: x * 2 + n), lambda xs, n: [x * 2 + n for x in xs]),
    "async_map": Step(lambda p, n, _: p.async_map(negate, scheduled_tasks=n), lambda xs, n: [-x for x in xs]),
    "filter": Step(lambda p, n, _: p.filter(lambda x: x % (n + 1)), lambda xs, n: [x for x in xs if x % (n + 1)]),
    "skip errors": Step(
        lambda p, n, mapped: mapped(p, lambda x: fail_on_multiples(x, n), on_error="skip", max_skips=None),
        lambda xs, n: [x for x in xs if x % (n + 1)],
    ),
    "flatmap": Step(
        lambda p, n, _: p.flatmap(lambda x: range(x, x + (x + n) % 3)),
        lambda xs, n: [y for x in xs for y in range(x, x + (x + n) % 3)],
    ),
    "flatmap with a length": Step(
        lambda p, n, _: p.flatmap(lambda x: [x, n], len_fn=lambda x: 2), lambda xs, n: [y for x in xs for y in (x, n)]
    ),
    "apply": Step(
        lambda p, n, _: p.apply(itertools.accumulate), lambda xs, n: list(itertools.accumulate(xs)), by_position=True
    ),
    "enumerate": Step(
        lambda p, n, mapped: mapped(p.enumerate(n), digest),
        lambda xs, n: list(map(digest, enumerate(xs, n))),
        by_position=True,
    ),
    "batch": Step(
        lambda p, n, mapped: mapped(p.batch(n), digest),
        lambda xs, n: list(map(digest, chunks(xs, n))),
        by_position=True,
    ),
    "whole batches": Step(
        lambda p, n, mapped: mapped(p.batch(n, drop_last=True).collate(), digest),
        lambda xs, n: list(map(digest, chunks(xs, n)))[: len(xs) // n],
        by_position=True,
    ),
    "batch and unbatch": Step(lambda p, n, _: p.batch(n).batch(2).unbatch(2), same),
    "header": Step(lambda p, n, _: p.header(5 * n - 5), lambda xs, n: xs[: 5 * n - 5], by_position=True),
    "skip": Step(lambda p, n, _: p.skip(n), lambda xs, n: xs[n:], by_position=True),
    "cycle": Step(lambda p, n, _: p.cycle(2), lambda xs, n: xs * 2, repeats=True),
    "endless cycle": Step(
        lambda p, n, _: p.cycle().header(7 * n), lambda xs, n: (xs * 7 * n)[: 7 * n], repeats=True, by_position=True
    ),
    "cache": Step(lambda p, n, _: p.in_memory_cache(None), same, repeats=True),
    "sharding_filter": Step(lambda p, n, _: p.sharding_filter(), same, by_position=True),
    "whole shuffle": Step(lambda p, n, _: p.shuffle(), same, known=sorted, draws=True),
    "sliding shuffle": Step(lambda p, n, _: p.shuffle(buffer_size=n), same, known=sorted, draws=True),
    "stored shuffle": Step(
        lambda p, n, _: p.shuffle(buffer_size=n, checkpoint="items"), same, known=sorted, draws=True
    ),
    "concat": Step(lambda p, n, _: p.concat(stream(range(n))), lambda xs, n: xs + list(range(n))),
    "zip": Step(
        lambda p, n, mapped: mapped(p.zip(fl.items(range(5 * n))), digest),
        lambda xs, n: list(map(digest, zip(xs, range(5 * n), strict=False))),
        by_position=True,
    ),
    "zip_longest": Step(
        lambda p, n, mapped: mapped(p.zip_longest(stream(range(5 * n))), digest),
        lambda xs, n: list(map(digest, itertools.zip_longest(xs, range(5 * n)))),
        by_position=True,
    ),
    "mux": Step(
        lambda p, n, _: p.mux(stream(range(5 * n))),
        lambda xs, n: [x for pair in zip(xs, range(5 * n), strict=False) for x in pair],
        by_position=True,
    ),
    "mux_longest": Step(lambda p, n, _: p.mux_longest(fl.items(range(n))), lambda xs, n: in_turn(xs, range(n))),
    "mix": Step(
        lambda p, n, _: fl.mix({"a": p, "b": stream(range(n))}, weights={"a": n, "b": 1}, stop="all_exhausted"),
        lambda xs, n: xs + list(range(n)),
        known=sorted,
        draws=True,
    ),
    "fork and zip": Step(fork_and_zip, lambda xs, n: [digest((x + n, x)) for x in xs]),
    "fork and lag": Step(
        fork_and_lag, lambda xs, n: list(map(digest, zip(map(abs, xs[n:]), xs, strict=False))), by_position=True
    ),
    "fork and concat": Step(fork_and_concat, lambda xs, n: [x + n for x in xs] + xs),
    "demux and mux": Step(
        demux_and_mux, lambda xs, n: in_turn([-x for x in xs if x % (n + 1)], [x for x in xs if x % (n + 1) == 0])
    ),
    "unzip and zip": Step(unzip_and_zip, lambda xs, n: [digest((x + n, x)) for x in xs]),
    "join": Step(join, lambda xs, n: [2 * x for x in xs]),
    "groupby": Step(
        lambda p, n, mapped: mapped(p.groupby(lambda x: x % n), sum),
        lambda xs, n: [sum(x for x in xs if x % n == key) for key in dict.fromkeys(x % n for x in xs)],
    ),
    "groupby in a small buffer": Step(
        lambda p, n, _: p.groupby(lambda x: x % 3, buffer_size=n + 1, group_size=2, guaranteed_group_size=1).unbatch(),
        same,
        known=sorted,
    ),
    "bucketbatch": Step(
        lambda p, n, _: p.bucketbatch(n, batch_num=2, sort_key=sorted).unbatch(), same, known=sorted, draws=True
    ),
    "max_token_bucketize": Step(
        lambda p, n, _: p.max_token_bucketize(8, len_fn=lambda x: x % 4 + 1, buffer_size=n + 1).unbatch(),
        same,
        known=sorted,
        draws=True,
    ),
    "pack": Step(
        lambda p, n, mapped: (
            mapped(p, lambda x: [x] * (x % 3 + 1)).pack(n + 2, split=False, buffer_size=n).flatmap(unpacked)
        ),
        same,
        known=sorted,
    ),
    "random_map": Step(
        lambda p, n, _: p.random_map(lambda x, rng: x * 10 + int(rng.integers(10))),
        same,
        known=lambda xs: [x // 10 for x in xs],
        draws=True,
        by_position=True,
    ),
}


def unpacked(row):
    return row["tokens"][(row["positions"] == 0) & (row["segment_ids"] > 0)].tolist()
