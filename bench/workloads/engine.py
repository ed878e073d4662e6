"""The cost of a stage, of a checkpoint and of a restore."""

import json
import statistics
import time
from itertools import islice

import feedline as fl
from bench.harness import Bench, dataset, on_torchdata_09, peak_memory, workload


def increment(x):
    return x + 1


def indivisible(x):
    return x % 3 != 0


def double(x):
    return x * 2


def consume(n, batches):
    return n, sum(batch[-1] for batch in batches)


def with_built_ins(n):
    items = map(double, filter(indivisible, map(increment, range(n))))
    return consume(n, iter(lambda: list(islice(items, 32)), []))


def chain_of(n):
    return fl.items(range(n)).map(increment).filter(indivisible).map(double).batch(32)


def with_webdataset(n):
    import webdataset as wds

    stages = wds.map(increment), wds.select(indivisible), wds.map(double), wds.batched(32, collation_fn=None)
    return consume(n, wds.DataPipeline(lambda: iter(range(n)), *stages))


def with_nodes(n):
    from torchdata import nodes

    class Filter(nodes.BaseNode):  # 0.11 has none
        def __init__(self, source):
            super().__init__()
            self.source = source

        def reset(self, initial_state=None):
            super().reset(initial_state)
            self.source.reset(initial_state)

        def next(self):
            while not indivisible(x := next(self.source)):
                pass
            return x

        def get_state(self):
            return self.source.state_dict()

    node = Filter(nodes.Mapper(nodes.IterableWrapper(range(n)), increment))
    return consume(n, nodes.Loader(nodes.Batcher(nodes.Mapper(node, double), 32, drop_last=False)))


def with_grain(n):
    import grain

    items = grain.MapDataset.range(n).map(increment).filter(indivisible).map(double)
    # Grain's docs advise against reading threads for data that is in memory.
    in_place = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return consume(n, items.to_iter_dataset(in_place).batch(32, batch_fn=list))


def with_datapipes(n):
    from torchdata.datapipes.iter import IterableWrapper

    return consume(
        n, IterableWrapper(range(n), deepcopy=False).map(increment).filter(indivisible).map(double).batch(32)
    )


def with_spdl(n):
    from spdl.pipeline import PipelineBuilder

    # Coroutines run on SPDL's own loop, which spares it a trip to a thread. It drops what maps to None.
    async def first(x):
        return increment(x)

    async def keep(x):
        return x if indivisible(x) else None

    async def last(x):
        return double(x)

    builder = PipelineBuilder().add_source(range(n)).pipe(first).pipe(keep).pipe(last).aggregate(32).add_sink(16)
    pipeline = builder.build(num_threads=1)
    with pipeline.auto_stop():
        return consume(n, pipeline.get_iterator(timeout=60))


@workload("range, map, filter, map, batch(32)")
def chain(bench: Bench) -> None:
    n = bench.size(500_000)
    sides = {
        "feedline": lambda: consume(n, chain_of(n)),
        "feedline's Loader": lambda: consume(n, fl.Loader(chain_of(n))),
        "built-ins": lambda: with_built_ins(n),
    }
    race = bench.race(sides, rounds=7)
    race.time("feedline", "built-ins", at_most=1.6)
    race.time("feedline's Loader", "built-ins", at_most=1.6)


@workload("range, map, filter, map, batch(32), beside other loaders")
def chain_peers(bench: Bench) -> None:
    n = bench.size(50_000)
    sides = {
        "built-ins": lambda: with_built_ins(n),
        "feedline": lambda: consume(n, chain_of(n)),
        "WebDataset": lambda: with_webdataset(n),
        "torchdata.nodes": lambda: with_nodes(n),
        "Grain": lambda: with_grain(n),
        "DataPipes": on_torchdata_09(with_datapipes, n),
    }
    race = bench.race(sides, rounds=3)
    for side in list(sides)[1:]:
        race.time(side, "built-ins")

    few = n // 25
    race = bench.race({"built-ins": lambda: with_built_ins(few), "SPDL": lambda: with_spdl(few)}, rounds=3)
    race.time("SPDL", "built-ins")


def records(count, padding):
    """Ten JSON Lines files of numbered records."""

    def write(folder):
        for part in range(10):
            numbers = range(part * count // 10, (part + 1) * count // 10)
            with open(folder / f"{part}.jsonl", "w") as file:
                file.writelines(f'{{"n": {n}, "text": "{"x" * padding}"}}\n' for n in numbers)

    return sorted(map(str, dataset(f"numbered-{count}-{padding}", write).iterdir()))


def numbers(items):
    return [record["n"] for record in items]


def shuffled(paths, buffer, shuffles, reads):
    # A filter sees all that a restore reads again. A map would be passed over.
    pipe = fl.read_jsonl(paths).filter(lambda record: reads.append(None) or True)
    for _ in range(shuffles):
        pipe = pipe.shuffle(buffer_size=buffer)
    return pipe


def stop_and_resume(paths, buffer, shuffles, cut):
    """The unbroken order, the resumed one, the state's bytes, and the records read before the first resumed item."""
    reads = []
    loader = fl.Loader(shuffled(paths, buffer, shuffles, reads))
    run = iter(loader)
    head = numbers(islice(run, cut))
    state = json.dumps(loader.state_dict())
    unbroken = head + numbers(run)

    reads.clear()
    loader = fl.Loader(shuffled(paths, buffer, shuffles, reads))
    loader.load_state_dict(json.loads(state))
    run = iter(loader)
    first = numbers(islice(run, 1))
    read_again = len(reads)
    return unbroken, head + first + numbers(run), len(state), read_again


@workload("Resume after 150,000 of 200,000 records, shuffle buffer 10,000")
def resume(bench: Bench) -> None:
    count, cut, buffer = bench.size(200_000), bench.size(150_000), bench.size(10_000)
    for what, padding, shuffles, most in [("1 KB", 1000, 1, 4.5), ("30 B", 0, 1, 4.5), ("two shuffles", 0, 2, 9)]:
        unbroken, resumed, state, read_again = stop_and_resume(records(count, padding), buffer, shuffles, cut)
        wrong = sum(a != b for a, b in zip(unbroken, resumed, strict=False)) + abs(count - len(resumed))
        bench.value(f"{what}: records lost or out of place", wrong, at_most=0)
        bench.value(f"{what}: state", state, "bytes", at_most=65_536)
        bench.value(f"{what}: read again", read_again / buffer, "buffers", at_most=most)
        if padding:
            # While the buffer fills and empties, it holds a narrower span than in the steady state.
            starts = range(5 * buffer, count - buffer - 256, 256)
            spread = statistics.mean(statistics.pstdev(unbroken[start : start + 256]) for start in starts)
            bench.value("mixing", spread / buffer, at_least=0.9)


@workload("The same resume in other loaders")
def resume_peers(bench: Bench) -> None:
    import datasets
    from torch.utils.data import IterableDataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    count, cut, buffer = bench.size(200_000), bench.size(150_000), bench.size(10_000)
    paths = records(count, 0)

    def streaming():
        return datasets.IterableDataset.from_json(paths).shuffle(seed=0, buffer_size=buffer)

    first, second = streaming(), streaming()
    head = numbers(islice(first, cut))
    second.load_state_dict(first.state_dict())
    bench.value("Hugging Face streaming: records lost", count - len(set(head + numbers(second))))

    reads = []

    class Shuffled(IterableDataset):
        def __iter__(self):
            return (record for record in shuffled(paths, buffer, 1, reads))

    first, second = (StatefulDataLoader(Shuffled(), batch_size=250, collate_fn=len) for _ in range(2))
    sum(islice(first, cut // 250))
    second.load_state_dict(first.state_dict())
    reads.clear()
    next(iter(second))
    bench.value("StatefulDataLoader over a generator: read again", len(reads) / buffer, "buffers")


@workload("A checkpoint at every batch of 256, with 1 ms of work an item")
def checkpoint(bench: Bench) -> None:
    pipe = fl.read_jsonl(records(bench.size(200_000), 0)).shuffle(buffer_size=bench.size(10_000)).batch(256)

    def seconds_a_batch(save):
        loader, start = fl.Loader(pipe), time.perf_counter()
        batches = 0
        for _ in loader:
            batches += 1
            if save:
                json.dumps(loader.state_dict())
        return (time.perf_counter() - start) / batches

    # The work is left out of both runs and added afterwards, since its noise would be larger than the cost.
    costs = [100 * (seconds_a_batch(True) - seconds_a_batch(False)) / 0.256 for _ in range(bench.size(5, quick=1))]
    bench.value("state_dict() and json.dumps(), over 256 ms", costs, "%", at_most=1)


def read_through(paths):
    loader = fl.Loader(fl.read_jsonl(paths).shuffle(buffer_size=10_000).map(dict).batch(256))
    for step, _ in enumerate(loader):
        if step % 100 == 0:
            loader.state_dict()


def permute(n):
    for _ in fl.Loader(fl.items(range(n)).shuffle().batch(256)):
        pass


@workload("Peak memory when the data grows tenfold")
def memory(bench: Bench) -> None:
    count = bench.size(200_000)
    for what, fn, small, large in [
        ("shuffled JSON Lines", read_through, records(count, 0), records(10 * count, 0)),
        ("a whole shuffle of a range", permute, 2 * count, 20 * count),
    ]:
        before = bench.value(what, peak_memory(fn, small) / 1e6, "MB")
        bench.value(f"{what}, tenfold", peak_memory(fn, large) / 1e6 / before, "x", at_most=1.1)
