"""Node programs, written against whichever package they are given."""

import importlib
import random
from functools import partial
from itertools import islice

from tests.differential.outcomes import outcome, surface

MODULES = ["nodes"]
RANDOM_PIPELINES = 200

SAME = [
    "list(Unbatcher(IterableWrapper(['ab', (1,), []])))",
    "list(Unbatcher(W()))",
    "list(Mapper(W(), lambda x: 1 / x))",
    "list(ParallelMapper(W(), lambda x: 1 / x, 2))",
    "list(ParallelMapper(W(), abs, 2, prebatch=0))",
    "sorted(ParallelMapper(W(9), abs, 2, in_order=False))",
    "list(ParallelMapper(W(9), abs, 2, method='process', multiprocessing_context='fork', prebatch=2))",
    "list(MapStyleWrapper('ab', [1, 2]))",
    "list(MultiNodeWeightedSampler({'a': W()}, {'b': 1.0}))",
    "list(MultiNodeWeightedSampler({'a': W()}, {'a': -1.0}))",
    "list(MultiNodeWeightedSampler({'a': W()}, {'a': 1.0}, 'x'))",
    "sorted(MultiNodeWeightedSampler({'a': W(), 'b': W()}, {'a': 1.0, 'b': 2.0}, StopCriteria.ALL_DATASETS_EXHAUSTED))",
    "sorted(set(MultiNodeWeightedSampler({'a': W(), 'b': W(8)}, {'a': 1.0, 'b': 2.0})))",
    "list(MultiNodeWeightedSampler({'a': W()}, {'a': 1.0}, StopCriteria.FIRST_DATASET_EXHAUSTED))",
    "list(islice(MultiNodeWeightedSampler({'a': W()}, {'a': 1.0}, StopCriteria.CYCLE_FOREVER), 7))",
    "sorted(name for name in vars(StopCriteria) if name.isupper() and getattr(StopCriteria, name) == name)",
    "len(W())",
    "len(Loader(W()))",
    "next(BaseNode())",
    "next(type('Forgetful', (BaseNode,), {'reset': lambda self, state=None: None, 'next': lambda self: 1})())",
    "isinstance(Counter(1), Stateful), isinstance([], Stateful)",
    "[list(loader) for loader in [Loader(SamplerWrapper(Epochs(2), 5, lambda epoch: 2 * epoch))] * 3]",
    "[[list(each) for _ in 'ab'] for each in [Loader(SamplerWrapper(Epochs(2)))] if each.state_dict()]",
    "[(n.reset(), n.reset(), list(n), list(n), n.reset(), n.reset(), list(n)) for n in [Mapper(SamplerWrapper(Epochs(2)), str)]]",  # noqa: E501
]


class Epochs:
    def __init__(self, size):
        self.size = size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(100 * self.epoch, 100 * self.epoch + self.size))


class Counter:
    """Keeps its own position, and counts on from one pass to the next."""

    def __init__(self, size):
        self.size, self.at, self.passes = size, 0, 0
        self.begun = False

    def __iter__(self):
        if self.begun:
            self.at, self.passes = 0, self.passes + 1
        self.begun = True
        return self._rest()

    def _rest(self):
        while self.at < self.size:
            self.at += 1
            yield 100 * self.passes + self.at

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        self.at, self.passes, self.begun = state["at"], state["passes"], False


def total(item):
    return sum(map(total, item)) if isinstance(item, list) else item


def random_pipeline(nodes, seed):
    rng = random.Random(seed)

    class RunningSum(nodes.BaseNode):
        def __init__(self, source):
            super().__init__()
            self.source = source

        def reset(self, initial_state=None):
            super().reset(initial_state)
            self.source.reset(initial_state and initial_state["source"])
            self.sum = initial_state["sum"] if initial_state else 0

        def next(self):
            self.sum += total(next(self.source))
            return self.sum

        def get_state(self):
            return {"source": self.source.state_dict(), "sum": self.sum}

    size = rng.randint(6, 16)
    sources = [
        lambda: nodes.IterableWrapper(range(size)),
        lambda: nodes.IterableWrapper(dict.fromkeys(range(size))),
        lambda: nodes.SamplerWrapper(Epochs(size), rng.randint(0, 2)),
        lambda: nodes.MapStyleWrapper(range(0, 5000, 2), Epochs(size)),
        lambda: nodes.IterableWrapper(Counter(size)),
    ]
    steps = [
        lambda node: nodes.Mapper(node, total),
        lambda node: nodes.Batcher(node, rng.randint(1, 3), drop_last=False),
        lambda node: nodes.Batcher(node, 2),
        lambda node: nodes.Unbatcher(nodes.Mapper(node, lambda x: [x] * (1 + total(x) % 2))),
        RunningSum,
        lambda node: nodes.ParallelMapper(node, total, 2, prebatch=rng.choice([None, 2])),
        lambda node: nodes.Prefetcher(node, rng.randint(1, 4)),
    ]
    node = rng.choice(sources)()
    for _ in range(rng.randint(0, 3)):
        # TorchData's threads poll, which would make many of them slow.
        node = rng.choice(steps if seed % 25 == 0 else steps[:5])(node)
    return nodes.Loader(node, restart_on_stop_iteration=rng.random() < 0.7)


def stop_and_resume(nodes, seed):
    """An epoch, a part of the next, and two more passes from the state in new objects."""
    loader = random_pipeline(nodes, seed)
    first = list(loader)
    before = list(islice(loader, random.Random(seed).randint(0, len(first) + 1)))
    resumed = random_pipeline(nodes, seed)
    resumed.load_state_dict(loader.state_dict())
    return first, before, list(resumed), list(resumed)


def run(package):
    nodes = importlib.import_module(f"{package}.nodes")
    names = {**globals(), **vars(nodes), "W": lambda n=3: nodes.IterableWrapper(range(n))}
    return {
        "surface": surface(package, MODULES),
        "written": {line: outcome(partial(eval, line, names)) for line in SAME},
        "random": [outcome(partial(stop_and_resume, nodes, seed)) for seed in range(RANDOM_PIPELINES)],
    }
