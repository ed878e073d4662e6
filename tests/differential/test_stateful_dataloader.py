"""The drop-in `DataLoader` and its samplers beside those of the real TorchData 0.11, in one process."""

import inspect
import json
import pickle
import random
from itertools import islice

import pytest
import torch
import torchdata.stateful_dataloader as theirs
from torch.utils.data import IterableDataset, get_worker_info

import feedline as fl
import feedline.stateful_dataloader as ours
import feedline.stateful_dataloader.sampler

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will", "ignore:.*set_vital")

slow = pytest.mark.slow
WORKERS = [
    pytest.param({}, id="no workers"),
    pytest.param({"num_workers": 2}, id="workers", marks=slow),
    pytest.param({"num_workers": 2, "persistent_workers": True}, id="persistent", marks=slow),
]


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


def own_part():
    """Worker 0 ends with a short batch, and before worker 1."""
    info = get_worker_info()
    return range(7) if info is None else [range(3), range(10, 16)][info.id]


class Plain(IterableDataset):
    def __iter__(self):
        yield from own_part()


class Fields:
    """Its state is its attributes."""

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class CountsEpochs(Fields, IterableDataset):
    def __init__(self):
        self.at = self.epoch = 0

    def __iter__(self):
        while self.at < len(own_part()):
            self.at += 1
            yield 100 * self.epoch + own_part()[self.at - 1]
        self.at, self.epoch = 0, self.epoch + 1


class OwnIterator(Fields, IterableDataset):
    """Has no position until `__iter__` has rewound it."""

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == len(own_part()):
            raise StopIteration
        self.at += 1
        return own_part()[self.at - 1]

    def state_dict(self):
        return {"at": self.at}


class Iterator(Fields):
    def __init__(self, values):
        self.values, self.at = list(values), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.values):
            raise StopIteration
        self.at += 1
        return self.values[self.at - 1]


class StateInIterator(IterableDataset):
    def __iter__(self):
        return Iterator(own_part())


class Counting(Fields):
    """A map-style dataset whose samples depend on how many this copy has made."""

    def __init__(self):
        self.made = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.made += 1
        return 100 * self.made + index


DATASETS = {kind.__name__: kind for kind in (Plain, CountsEpochs, OwnIterator, StateInIterator, Counting)}


def after(side, build, epochs, batches, options):
    """What two passes give after a state taken `batches` into an epoch. With `None`, before `iter` is called."""
    stopped, resumed = (side.StatefulDataLoader(build(), collate_fn=list, **options) for _ in range(2))
    for _ in range(epochs):
        list(stopped)
    if batches is not None:
        list(islice(stopped, batches))
    state = stopped.state_dict()
    resumed.load_state_dict(json.loads(json.dumps(state)) if side is ours else pickle.loads(pickle.dumps(state)))
    return list(resumed), list(resumed)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("name", DATASETS)
def test_each_kind_of_dataset_resumes_as_in_torchdata_and_as_an_unbroken_run(name, workers):
    options = {"batch_size": 2, **workers}
    unbroken = theirs.StatefulDataLoader(DATASETS[name](), collate_fn=list, **options)
    passes = [list(unbroken) for _ in range(3)]
    cuts = [(1, None), (1, 1), (0, 4)] if workers else [(epoch, cut) for epoch in (0, 1) for cut in (None, 0, 1, 3, 4)]
    for epochs, batches in cuts:
        expected = passes[epochs][batches or 0 :], passes[epochs + 1]
        assert after(ours, DATASETS[name], epochs, batches, options) == expected, (epochs, batches)
        if batches == 1:
            assert after(theirs, DATASETS[name], epochs, batches, options) == expected


@pytest.mark.parametrize("side", [theirs, ours], ids=["theirs", "ours"])
@pytest.mark.parametrize("kind", [CountsEpochs, Counting])
def test_a_state_from_before_the_first_batch_or_between_epochs_holds_the_datasets(side, kind):
    moved = kind()
    vars(moved).update(dict.fromkeys(vars(moved), 3))
    stopped = side.StatefulDataLoader(moved, batch_size=None)
    for _ in range(2):
        resumed = side.StatefulDataLoader(kind(), batch_size=None)
        resumed.load_state_dict(pickle.loads(pickle.dumps(stopped.state_dict())))
        assert list(resumed) == list(stopped) != list(side.StatefulDataLoader(kind(), batch_size=None))


class KeepsLoadedPlace(IterableDataset):
    """Any loaded state is where its next pass starts, that from the end of a pass too."""

    at = start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for self.at in range(self.at + 1, 4):  # noqa: B020
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


@pytest.mark.parametrize(("epochs", "batches", "first"), [(1, None, [[1, 2], [3]]), (0, 2, [])])
def test_a_datasets_state_from_its_end_does_not_cost_the_next_epoch(epochs, batches, first):
    assert after(ours, KeepsLoadedPlace, epochs, batches, {"batch_size": 2}) == (first, [[1, 2], [3]])


class DrawsItsOrder(Fields):
    """Its order comes from the system's entropy, and is known only through its state."""

    order, at = None, 0

    def __iter__(self):
        self.order = self.order or random.SystemRandom().sample(range(30), 30)
        while self.at < 30:
            self.at += 1
            yield self.order[self.at - 1]
        self.order, self.at = None, 0


class IteratorDrawsItsOrder:
    def __iter__(self):
        return Iterator(random.SystemRandom().sample(range(30), 30))


@pytest.mark.parametrize("side", [theirs, ours], ids=["theirs", "ours"])
@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("kind", [DrawsItsOrder, IteratorDrawsItsOrder])
def test_a_sampler_that_is_known_only_through_its_state_resumes(side, kind, size):
    def loader():
        return side.StatefulDataLoader(range(30), size, sampler=kind(), collate_fn=lambda rows: rows)

    for cut in (1, 3):
        stopped, resumed = loader(), loader()
        batches = iter(stopped)
        list(islice(batches, cut))
        resumed.load_state_dict(pickle.loads(pickle.dumps(batches.state_dict())))
        assert list(resumed) == list(batches)


def test_a_drawn_order_is_restored_even_if_another_starts_with_the_same_index():
    class StartsAtZero:
        def __iter__(self):
            return Iterator([0, *random.SystemRandom().sample(range(1, 30), 29)])

    stopped, resumed = (ours.StatefulDataLoader(range(30), None, sampler=StartsAtZero()) for _ in range(2))
    next(indices := iter(stopped))
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert list(resumed) == list(indices)


def add_worker(worker):
    get_worker_info().dataset[0] = -1


ARGUMENTS = {
    "batch_size": lambda side: {"batch_size": None, "collate_fn": int},
    "shuffle": lambda side: {"shuffle": False},
    "sampler": lambda side: {"sampler": side.sampler.RandomSampler(range(9), generator=seeded())},
    "batch_sampler": lambda side: {
        "batch_size": 1,
        "batch_sampler": side.sampler.BatchSampler(side.sampler.RandomSampler(range(9), True, 70, seeded()), 8, False),
    },
    "collate_fn": lambda side: {"collate_fn": sum},
    "pin_memory": lambda side: {"pin_memory": True, "collate_fn": sum},
    "pin_memory_device": lambda side: {"pin_memory_device": ""},
    "drop_last": lambda side: {"drop_last": True, "sampler": side.sampler.StatefulDistributedSampler(range(9), 2, 1)},
    "generator": lambda side: {"generator": seeded()},
    "num_workers": lambda side: {"num_workers": 2},
    "timeout": lambda side: {"num_workers": 1, "timeout": 60},
    "worker_init_fn": lambda side: {"num_workers": 1, "worker_init_fn": add_worker},
    "multiprocessing_context": lambda side: {"num_workers": 1, "multiprocessing_context": "fork"},
    "prefetch_factor": lambda side: {"num_workers": 1, "prefetch_factor": 1},
    "persistent_workers": lambda side: {"num_workers": 1, "persistent_workers": True},
    "in_order": lambda side: {"num_workers": 1, "in_order": False},
    "snapshot_every_n_steps": lambda side: {"num_workers": 1, "snapshot_every_n_steps": 2},
}


def test_every_argument_is_there_with_its_default_and_is_tried():
    real, own = (inspect.signature(side.StatefulDataLoader).parameters for side in (theirs, ours))
    assert [(name, each.default) for name, each in own.items()] == [(name, each.default) for name, each in real.items()]
    assert set(real) == {"dataset", *ARGUMENTS}


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * ("num_workers" in make(ours))) for name, make in ARGUMENTS.items()]
)
def test_each_argument_gives_the_same_batches_before_and_after_a_resume(name):
    def run(side):
        options = [{"batch_size": 2, "collate_fn": list} | ARGUMENTS[name](side) for _ in range(2)]
        stopped, resumed = (side.StatefulDataLoader(list(range(9)), **each) for each in options)
        batches = iter(stopped)
        first = next(batches)
        resumed.load_state_dict(stopped.state_dict())
        return len(stopped), first, list(batches), list(resumed)

    assert run(ours) == run(theirs)


class CountsSnapshots(CountsEpochs):
    """Each sample says how often the state had been taken when it was made."""

    snapshots = 0

    def __iter__(self):
        for self.at in range(self.at + 1, 13):  # noqa: B020
            yield self.at, self.snapshots

    def state_dict(self):
        self.snapshots += 1
        return {"at": self.at}


@slow
@pytest.mark.parametrize(("every", "snapshots"), [(1, 11), (5, 2), (None, 0)])
def test_snapshot_every_n_steps_spares_the_dataset_and_resumes_exactly(every, snapshots):
    options = {"batch_size": 1, "num_workers": 1, "snapshot_every_n_steps": every}
    assert list(ours.StatefulDataLoader(CountsSnapshots(), collate_fn=list, **options))[-1] == [(12, snapshots)]
    for side in (theirs, ours):
        rest, _ = after(side, CountsSnapshots, 0, 7, options)
        assert [at for ((at, _),) in rest] == [8, 9, 10, 11, 12]


@slow
def test_the_states_of_a_datasets_copies_need_as_many_workers():
    stopped = ours.StatefulDataLoader(Counting(), num_workers=2)
    next(iter(stopped))
    with pytest.warns(UserWarning, match="num_workers=2"):
        ours.StatefulDataLoader(Counting()).load_state_dict(stopped.state_dict())


class Draws(Counting):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return random.random()


@slow
def test_a_dataset_with_a_state_gets_the_same_random_numbers_on_any_workers():
    alone, on_workers = ours.StatefulDataLoader(Draws()), ours.StatefulDataLoader(Draws(), num_workers=2)
    on_workers.load_state_dict(alone.state_dict())
    assert list(alone) == list(on_workers)


SAMPLERS = {
    "random": lambda module: module.RandomSampler(range(9), generator=seeded()),
    "more than there are": lambda module: module.RandomSampler(range(4), num_samples=10, generator=seeded()),
    "with replacement": lambda module: module.RandomSampler(range(9), True, 40, seeded()),
    "seeded by torch": lambda module: (torch.manual_seed(5), module.RandomSampler(range(9)))[1],
    "batches": lambda module: module.BatchSampler(range(9), 2, False),
    "random batches": lambda module: module.BatchSampler(module.RandomSampler(range(9), generator=seeded()), 2, True),
    "distributed": lambda module: module.StatefulDistributedSampler(range(15), 2, 1, seed=3),
    "distributed batches": lambda module: module.BatchSampler(
        module.StatefulDistributedSampler(range(15), 2, 0), 2, False
    ),
}


@pytest.mark.parametrize("build", SAMPLERS.values(), ids=SAMPLERS)
def test_the_samplers_give_the_same_indices_and_resume_alike(build):
    def run(module):
        stopped, resumed = build(module), build(module)
        first, indices, rest = [*stopped], iter(stopped), iter(resumed)
        taken = [next(indices), next(indices)]
        if hasattr(stopped, "state_dict"):
            resumed.load_state_dict(stopped.state_dict())
        else:
            rest.load_state_dict(indices.state_dict())
        return len(stopped), first, taken, list(iter(rest.__next__, None)), [*resumed]

    with torch.random.fork_rng():
        assert run(ours.sampler) == run(theirs.sampler)


def test_an_empty_state_is_refused_where_torchdata_starts_afresh():
    theirs.StatefulDataLoader(range(3)).load_state_dict({})
    with pytest.raises(fl.StateError):
        ours.StatefulDataLoader(range(3)).load_state_dict({})


def test_a_stored_state_with_the_datasets_still_loads(samples):
    loader = ours.StatefulDataLoader(Counting(), batch_size=None)
    loader.load_state_dict(json.loads((samples / "torch-dataloader-v2.json").read_text()))
    assert next(iter(loader)) == 302
