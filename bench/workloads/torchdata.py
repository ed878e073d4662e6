"""One program on TorchData and, with its imports changed, on feedline."""

import importlib

from bench.harness import Bench, on_torchdata_09, workload
from bench.workloads.engine import consume, double, increment, indivisible


def with_datapipes(package, n):
    numbers = importlib.import_module(f"{package}.datapipes.iter").IterableWrapper(range(n))
    return consume(n, numbers.map(increment).filter(indivisible).map(double).batch(32))


def with_nodes(package, n):
    nodes = importlib.import_module(f"{package}.nodes")

    class Filter(nodes.BaseNode):  # 0.11 has none
        def __init__(self, source_node, filter_fn):
            super().__init__()
            self.source, self.filter_fn = source_node, filter_fn

        def reset(self, initial_state=None):
            super().reset(initial_state)
            self.source.reset(initial_state)

        def next(self):
            while not self.filter_fn(x := next(self.source)):
                pass
            return x

        def get_state(self):
            return self.source.state_dict()

    def run(kind):
        kept = kind(nodes.Mapper(nodes.IterableWrapper(range(n)), increment), indivisible)
        return consume(n, nodes.Loader(nodes.Batcher(nodes.Mapper(kept, double), 32, drop_last=False)))

    return run, Filter


@workload("ported DataPipes: range, map, filter, map, batch(32)")
def datapipes(bench: Bench) -> None:
    n = bench.size(100_000, quick=5_000)
    sides = {
        "feedline.datapipes": lambda: with_datapipes("feedline", n),
        "TorchData 0.9": on_torchdata_09(with_datapipes, "torchdata", n),
    }
    bench.race(sides).rate("feedline.datapipes", "TorchData 0.9", at_least=3)


@workload("ported nodes: range, map, filter, map, batch(32)")
def nodes(bench: Bench) -> None:
    from feedline.nodes import Filter

    n = bench.size(300_000, quick=5_000)
    (ours, own_filter), (theirs, their_filter) = with_nodes("feedline", n), with_nodes("torchdata", n)
    race = bench.race(
        {
            "feedline.nodes": lambda: ours(Filter),
            "with the filter as a user's node": lambda: ours(own_filter),
            "TorchData 0.11": lambda: theirs(their_filter),
        }
    )
    race.rate("feedline.nodes", "TorchData 0.11", at_least=3)
    race.rate("with the filter as a user's node", "TorchData 0.11")
