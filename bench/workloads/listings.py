"""Many shards on many lanes."""

import os
from itertools import islice

import feedline as fl
from bench.harness import Bench, dataset, peak_memory, workload

LANES = 128
KINDS = 100


def shards(count):
    """JSON Lines files of 128 to 227 records. Most are hard links, so that they take little room."""

    def write(folder):
        for number in range(count):
            path = folder / f"{number:06}.jsonl"
            if number < KINDS:
                path.write_text("".join(f'{{"n": {n}}}\n' for n in range(LANES + number)))
            else:
                os.link(folder / f"{number % KINDS:06}.jsonl", path)

    return str(dataset(f"shards-{count}", write))


def first_round(folder, lanes):
    with fl.Loader(fl.read_jsonl(fl.files(folder).shuffle()), lanes=lanes) as loader:
        count = len(list(islice(loader, LANES)))
        loader.state_dict()
    return count


@workload("100,000 shards on 128 lanes")
def many_shards(bench: Bench) -> None:
    """From listing a folder of shards of unequal size to the 128th record and a state, in one process.

    On 128 lanes that is one record from each. Memory is the peak resident size of a new process that does the same.
    """
    folder = shards(bench.size(100_000, quick=2_000))
    sides = {"128 lanes": lambda: first_round(folder, LANES), "1 lane": lambda: first_round(folder, 1)}
    bench.race(sides, unit="records", rounds=2).time("128 lanes", "1 lane", at_most=3)
    many, one = (peak_memory(first_round, folder, lanes) for lanes in (LANES, 1))
    bench.value("memory of 1 lane", one / 2**20, "MiB")
    bench.value("memory of 128 lanes over 1 lane", many / one, "x", at_most=3)
