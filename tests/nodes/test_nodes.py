import copy
import json
import threading
from itertools import count, islice

import pytest

import feedline as fl
from feedline import nodes
from feedline.nodes import Batcher, Cycler, Filter, Header, IterableWrapper, Loader, Mapper, SamplerWrapper, Shuffler
from feedline.testing import check_pipe
from tests.differential.node_programs import Counter, Epochs


class Numbers(nodes.BaseNode):
    """Counts its epochs in its state, as TorchData's own nodes do."""

    def __init__(self, size):
        super().__init__()
        self.size, self.epoch, self.at, self.reads = size, -1, 0, 0

    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.epoch, self.at = initial_state["place"] if initial_state else (self.epoch + 1, 0)

    def next(self):
        if self.at == self.size:
            raise StopIteration
        self.at, self.reads = self.at + 1, self.reads + 1
        return 1000 * self.epoch + self.at - 1

    def get_state(self):
        return {"place": (self.epoch, self.at)}


class Passing(nodes.BaseNode):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.source.reset(initial_state)

    def next(self):
        return next(self.source)

    def get_state(self):
        return self.source.state_dict()


class Rewinding:
    """Goes back to its start as it ends, so its state at the end would repeat the pass."""

    at = 0

    def __iter__(self):
        while self.at < 5:
            self.at += 1
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def numbers(size):
    return IterableWrapper(range(size))


def mixture(stop, **options):
    sources = {"a": numbers(3), "b": SamplerWrapper(Epochs(5), 1)}
    return nodes.MultiNodeWeightedSampler(sources, {"a": 1, "b": 2}, stop, **options)


def through_json(state):
    return json.loads(json.dumps(state))


CHAINS = {
    "shuffled list": lambda: Shuffler(numbers(12), 4, seed=1),
    "shuffled user's node": lambda: Shuffler(Numbers(12), 4, seed=1),
    "stored buffer": lambda: Shuffler(Numbers(12), 4, seed=1, checkpoint="items"),
    "inside a user's node": lambda: Batcher(Passing(Shuffler(SamplerWrapper(Epochs(9)), 3, seed=1)), 2, False),
    "cycles": lambda: Cycler(Shuffler(SamplerWrapper(Epochs(4)), 2, seed=1), 3),
    "header of endless": lambda: Header(Cycler(Numbers(3)), 8),
    "filter": lambda: Filter(Numbers(12), lambda x: x % 3 == 1),
    "batches undone": lambda: nodes.Unbatcher(Batcher(IterableWrapper(Counter(11)), 3)),
    "rewinding iterable": lambda: Batcher(IterableWrapper(Rewinding()), 2, drop_last=False),
    "threads": lambda: nodes.Prefetcher(nodes.ParallelMapper(Numbers(9), str, 2, in_order=False), 3),
    "mixture": lambda: mixture(nodes.StopCriteria.CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED),
    "native pipe": lambda: Mapper(fl.items(range(7)).shuffle(), str),
}


@pytest.mark.parametrize("build", CHAINS.values(), ids=CHAINS)
def test_a_state_from_any_point_of_an_epoch_gives_the_rest_and_the_next_epoch(build):
    unbroken = Loader(build())
    first, second, third = (list(unbroken) for _ in range(3))
    for cut in range(len(second) + 2):
        loader = Loader(build())
        assert list(loader) == first
        before = list(islice(loader, cut))
        resumed = Loader(build(), restart_on_stop_iteration=False)
        resumed.load_state_dict(through_json(loader.state_dict()))
        assert (before + list(resumed), list(resumed)) == (second, third)


def test_a_state_at_the_end_of_an_epoch_begins_the_next_by_default():
    loader, resumed = Loader(Numbers(2)), Loader(Numbers(2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [1000, 1001]


def test_the_item_that_a_loader_reads_to_test_a_state_is_not_counted():
    loader, resumed, again = (Loader(numbers(3)) for _ in range(3))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    iter(resumed)
    again.load_state_dict(resumed.state_dict())
    assert list(again) == [1, 2]


def test_a_cycler_ends_at_once_on_an_empty_source():
    node = Cycler(numbers(0))
    assert (list(node), node.state_dict()[Cycler.NUM_CYCLES_KEY]) == ([], 0)


def test_a_cyclers_state_holds_the_cycles_done():
    node = Cycler(numbers(100))
    assert len(list(islice(node, 1950))) == 1950
    state, fresh = node.state_dict(), Cycler(numbers(100))
    fresh.reset(state)
    assert (state["num_cycles"], fresh.state_dict()["num_cycles"], next(fresh)) == (19, 19, 50)


def test_a_header_reads_no_further_than_it_must():
    for n in (0, 2):
        source = Numbers(9)
        assert (list(Header(source, n)), source.reads) == (list(range(n)), n)


def test_an_unseeded_shuffler_resumes_in_a_fresh_object_that_would_have_another_order():
    node, fresh = Shuffler(numbers(200), 50), Shuffler(numbers(200), 50)
    before, state = list(islice(node, 70)), through_json(node.state_dict())
    assert list(islice(fresh, 70)) != before
    fresh.reset(state)
    rest = list(fresh)
    assert (state[Shuffler.NUM_YIELDED_KEY], rest, sorted(before + rest)) == (70, list(node), list(range(200)))


def test_a_shufflers_state_holds_the_buffer_only_on_request():
    def state(**options):
        node = Shuffler(Mapper(numbers(50), "record {}".format), 10, **options)
        next(node)
        return json.dumps(node.state_dict())

    assert ("record" in state(), "record" in state(checkpoint="items")) == (False, True)


def test_a_shuffler_resumes_without_reading_from_the_start():
    node, source = Shuffler(Numbers(30_000), 100), Numbers(30_000)
    list(islice(node, 20_000))
    fresh = Shuffler(source, 100)
    fresh.reset(node.state_dict())
    assert next(fresh) == next(node)
    assert source.reads < 3000


def test_another_buffer_size_is_an_error():
    with pytest.raises(fl.StateError, match=r"buffer_size=4.*buffer_size=3"):
        Shuffler(numbers(9), 4).reset(Shuffler(numbers(9), 3).state_dict())


@pytest.mark.parametrize("build", [lambda: Cycler(numbers(2)), lambda: SamplerWrapper(Counter(2)), CHAINS["filter"]])
def test_each_missing_key_is_an_error(build):
    state = build().state_dict()
    for key in state:
        with pytest.raises(fl.StateError, match=f"lacks the key '{key}'"):
            build().reset({name: value for name, value in state.items() if name != key})


def test_a_loader_refuses_a_state_with_a_missing_key():
    with pytest.raises(fl.StateError, match="lacks the key 'root'"):
        Loader(numbers(2)).load_state_dict({"feedline": 1, "num_yielded": 0})


def test_a_state_of_format_version_1_loads(samples):
    loader = Loader(Cycler(Shuffler(SamplerWrapper(Epochs(6)), 3), 2))
    saved = json.loads((samples / "nodes-v1.json").read_text())
    loader.load_state_dict(saved["state"])
    assert list(loader) == saved["rest"]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Header(numbers(1), -1), ValueError, "n must be 0 or more"),
        (lambda: Cycler(numbers(1), 0), ValueError, "max_cycles"),
        (lambda: Shuffler(numbers(1), -1), ValueError, "None"),
        (lambda: Mapper([1], str), TypeError, "IterableWrapper"),
        (lambda: Batcher(numbers(1), 0), ValueError, "batch_size"),
        (lambda: nodes.ParallelMapper(numbers(1), str, 1, method="fiber"), ValueError, "method"),
        (lambda: mixture("never"), ValueError, "stop_criteria"),
    ],
)
def test_bad_arguments_are_refused_when_the_node_is_built(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_each_rank_draws_other_choices_from_a_mixture():
    def choices(rank):
        return list(islice(mixture(nodes.StopCriteria.CYCLE_FOREVER, rank=rank, world_size=2), 40))

    assert choices(0) == choices(0) != choices(1)


def test_a_subclass_of_a_built_in_node_keeps_its_own_methods():
    class Negated(Header):
        def next(self):
            return -super().next()

    assert list(Batcher(Negated(numbers(9), 4), 2)) == [[0, -1], [-2, -3]]


def test_an_error_is_never_followed_by_a_clean_end():
    node = Mapper(numbers(3), lambda x: 1 / x)
    with pytest.raises(ZeroDivisionError):
        next(node)
    with pytest.raises(fl.FeedlineError, match="cannot go on"):
        next(node)


def test_a_reset_ends_the_threads_of_the_last_pass():
    node = nodes.Prefetcher(IterableWrapper(count()), 2)
    next(node)
    (reader,) = (thread for thread in threading.enumerate() if thread.name == "feedline prefetch")
    node.reset()
    assert not reader.is_alive()


def test_a_node_in_use_can_be_copied():
    node = Cycler(SamplerWrapper(range(2)), 2)
    next(node)
    assert list(copy.deepcopy(node)) == [0, 1, 0, 1]


SOURCES = {
    "built in": lambda: Mapper(Shuffler(SamplerWrapper(Epochs(9)), 3), str),
    "a user's": lambda: Passing(Shuffler(SamplerWrapper(Epochs(9)), 3)),
}


@pytest.mark.parametrize("build", SOURCES.values(), ids=SOURCES)
def test_a_node_is_a_source_for_a_pipe_and_follows_its_loaders_epochs(build):
    assert len(check_pipe(fl.items(build()), workers=0, lanes=3)) == 9
    ranks = [fl.Loader(build(), rank=rank, world_size=2, uneven="keep") for rank in range(2)]
    for loader in ranks:
        loader.set_epoch(3)
    assert sorted(int(item) for loader in ranks for item in loader) == list(range(300, 309))
