"""What happens between a loader's epochs, and at its end."""

import threading
from itertools import islice

import pytest

import feedline as fl
from feedline import nodes
from feedline.nodes import Cycler, Header, IterableWrapper, Loader, ParallelMapper, Prefetcher
from tests.nodes.test_nodes import Passing


class GoesOn:
    """Rewinds only at its end. `reached[n]` is set when it gives item `n`."""

    def __init__(self, size=100):
        self.size, self.at, self.reached = size, 0, [threading.Event() for _ in range(size)]

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            self.reached[self.at - 1].set()
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class StartsAfresh(GoesOn):
    """Rewinds in `__iter__`, unless a state has been loaded for that pass."""

    loaded = 0

    def __iter__(self):
        self.at, self.loaded = self.loaded, 0
        yield from super().__iter__()

    def load_state_dict(self, state):
        self.loaded = state["at"]


AHEAD = {
    "prefetcher": lambda node: Prefetcher(node, 4),
    "threads": lambda node: ParallelMapper(node, int, 2),
    "through a user's node": lambda node: Prefetcher(Passing(node), 4),
}


@pytest.mark.parametrize("ahead", AHEAD.values(), ids=AHEAD)
@pytest.mark.parametrize(("kind", "step"), [(GoesOn, 3), (StartsAfresh, 0)])
def test_an_epoch_that_is_left_early_loses_nothing_to_reading_ahead(ahead, kind, step):
    source = kind()
    loader = Loader(ahead(IterableWrapper(source)))
    for start in (0, step, 2 * step):
        assert list(islice(loader, 3)) == [start, start + 1, start + 2]
        assert ahead is AHEAD["threads"] or source.reached[start + 4].wait(30)
    loader.shutdown()


@pytest.mark.parametrize("wrap", [lambda node: node, Passing])
def test_reading_ahead_across_the_rounds_of_a_cycle_repeats_nothing(wrap):
    assert list(Loader(Prefetcher(Cycler(wrap(IterableWrapper(GoesOn(3))), 3), 8))) == [0, 1, 2] * 3


def test_a_header_after_reading_ahead_leaves_the_rest_for_the_next_epoch():
    loader = Loader(Header(ParallelMapper(Cycler(IterableWrapper(GoesOn(5))), int, 2), 3))
    assert [list(loader) for _ in range(3)] == [[0, 1, 2], [3, 4, 0], [1, 2, 3]]


def test_an_iterable_that_the_program_has_moved_stays_where_it_was_put():
    source = GoesOn()
    loader = Loader(ParallelMapper(IterableWrapper(source), int, 2))
    assert list(islice(loader, 3)) == [0, 1, 2]
    source.at = 99
    assert list(loader) == [99]


class RewindsInIter:
    at = 0

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 5:
            raise StopIteration
        self.at += 1
        return self.at

    state_dict, load_state_dict = GoesOn.state_dict, GoesOn.load_state_dict


@pytest.mark.parametrize("build", [lambda data: Loader(IterableWrapper(data)), lambda data: fl.Loader(fl.items(data))])
def test_an_object_that_rewinds_in_iter_and_returns_itself_resumes(build):
    stopped, resumed = build(RewindsInIter()), build(RewindsInIter())
    run = iter(stopped)
    assert [next(run), next(run)] == [1, 2]
    resumed.load_state_dict(stopped.state_dict())
    assert (list(resumed), list(resumed)) == ([3, 4, 5], [1, 2, 3, 4, 5])


def test_shutdown_ends_every_thread_keeps_the_state_and_allows_another_pass():
    def build():
        inner = Passing(Prefetcher(IterableWrapper(range(50)), 2))
        return Loader(Prefetcher(nodes.MultiNodeWeightedSampler({"a": inner}, {"a": 1}, "ALL_DATASETS_EXHAUSTED"), 2))

    before, loader, resumed = set(threading.enumerate()), build(), build()
    items = iter(loader)
    assert next(items) == 0
    assert len(set(threading.enumerate()) - before) == 2
    loader.shutdown()
    assert set(threading.enumerate()) <= before
    with pytest.raises(fl.FeedlineError, match="was closed"):
        next(items)
    resumed.load_state_dict(loader.state_dict())
    assert (list(resumed), list(loader)) == (list(range(1, 50)), list(range(50)))
