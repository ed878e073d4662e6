import copy
import json
import os
import random
import signal
import threading
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import feedline as fl
from feedline.torch import DataLoader
from tests.datapipes.support import EVERY_NUMBER_ONCE

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


class Augmented(data.Dataset):
    def __init__(self, n=14):
        self.n, self.fetched = n, []

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        self.fetched.append(index)
        return torch.tensor([index, *draws()], dtype=torch.float64)


class Sharded(data.IterableDataset):
    """Uneven shards, each in an order that comes from the global generator."""

    def __iter__(self):
        info = data.get_worker_info()
        rows = list(range(13) if info is None else range(info.id, 13 - 6 * info.id, info.num_workers))
        random.shuffle(rows)
        for row in rows:
            yield torch.tensor([row, *draws()], dtype=torch.float64)


class Counting(data.IterableDataset):
    def __init__(self):
        self.at, self.made = 0, []

    def __iter__(self):
        while self.at < 7:
            self.at += 1
            self.made.append(self.at)
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def lists(batches, n=None):
    return [batch.tolist() for batch in islice(batches, n)]


def seeded(seed, *arguments, **options):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    return DataLoader(*arguments, **options)


def through_json(loader):
    return json.loads(json.dumps(loader.state_dict()))


class Bulk(list):
    def __getitems__(self, indices):
        return [-self[index] for index in indices]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"dataset": range(10), "batch_size": 3},
        lambda: {"dataset": range(10), "batch_size": 3, "drop_last": True, "collate_fn": sum},
        lambda: {"dataset": range(10), "batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
        lambda: {"dataset": {"a": np.ones(2), "b": np.zeros(2)}, "sampler": "bab", "batch_size": None},
        lambda: {"dataset": Bulk(range(9)), "batch_sampler": [[1, 2], [8]], "pin_memory": True},
        lambda: {"dataset": [{"x": (n, str(n))} for n in range(5)], "batch_size": 2, "in_order": True},
        lambda: {"dataset": range(9), "sampler": data.DistributedSampler(range(9), 2, 1), "batch_size": 2},
        lambda: {"dataset": Counting(), "batch_size": 3},
        lambda: {"dataset": Counting(), "batch_size": 3, "drop_last": True},
        lambda: {"dataset": data.datapipes.iter.IterableWrapper(range(7)).sharding_filter(), "batch_size": None},
    ],
)
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_it_yields_what_torchs_loader_yields(arguments, workers):
    ours, theirs = DataLoader(**arguments(), num_workers=workers), data.DataLoader(**arguments(), num_workers=workers)
    for _ in range(1 if workers else 2):
        assert repr(list(ours)) == repr(list(theirs))


def test_large_batches_arrive_as_torch_collates_them():
    image = torch.rand(100, 300, 3)
    rows = [
        {"view": image.permute(2, 0, 1) + n, "pair": (image.numpy() * n, image.bfloat16()), "n": n} for n in range(5)
    ]
    torch.testing.assert_close(list(DataLoader(rows, 2, num_workers=1)), list(data.DataLoader(rows, 2)), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="equal size"):
        list(DataLoader([image, image[:1]], 2, num_workers=1))


def test_the_stream_is_the_same_for_any_workers_and_no_draw_repeats():
    def two_epochs(**options):
        loader = seeded(0, Augmented(), 4, shuffle=True, **options)
        return lists(loader), lists(loader)

    first, second = two_epochs()
    assert two_epochs(num_workers=3) == two_epochs(num_workers=1, persistent_workers=True) == (first, second)
    assert len({draw for batch in first + second for row in batch for draw in row[1:]}) == 2 * 14 * 3
    assert [row[0] for row in first[0]] != [row[0] for row in second[0]]
    assert lists(seeded(1, Augmented(), 4, shuffle=True)) != first


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(random.getrandbits(32))},
        lambda: {"sampler": data.WeightedRandomSampler([1.0] * 14, 14)},
    ],
)
def test_every_cut_resumes_exactly_and_fetches_no_earlier_sample(options):
    loader = seeded(0, Augmented(), 4, **options())
    states, first = [through_json(loader)], []
    for batch in loader:
        first.append(batch.tolist())
        states.append(through_json(loader))
    between, second = through_json(loader), lists(loader)
    for cut, state in enumerate(states):
        resumed = seeded(99, Augmented(), 4, **options())
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert lists(resumed) == first[cut:]
        assert resumed.dataset.fetched == [row[0] for batch in first[cut:] for row in batch]
        assert lists(resumed) == second
    resumed.load_state_dict(between)
    assert lists(resumed) == second


def test_a_state_moves_between_worker_counts():
    whole = lists(seeded(0, Augmented(50), 4, shuffle=True))
    given, state = [], None
    for workers in (4, 0, 2):
        loader = seeded(7 if state else 0, Augmented(50), 4, shuffle=True, num_workers=workers)
        if state:
            loader.load_state_dict(state)
        given += lists(loader, 5)
        state = through_json(loader)
    assert given == whole


def test_a_distributed_sampler_resumes_in_its_epoch_from_any_ranks_state():
    def on_rank(rank):
        return DataLoader(range(20), 2, sampler=data.DistributedSampler(range(20), 2, rank))

    first, second, resumed = on_rank(0), on_rank(1), on_rank(1)
    first.sampler.set_epoch(3), second.sampler.set_epoch(3)
    lists(first, 2)
    resumed.load_state_dict(through_json(first))
    assert lists(resumed) == lists(second)[2:]


def test_a_sampler_that_cannot_repeat_itself_is_an_error_on_resume():
    class Private(data.Sampler):
        def __init__(self, seed):
            self.rng = random.Random(seed)

        def __iter__(self):
            return iter(self.rng.sample(range(99), 99))

    loader, resumed = DataLoader(range(99), 4, sampler=Private(0)), DataLoader(range(99), 4, sampler=Private(1))
    lists(loader, 2)
    resumed.load_state_dict(through_json(loader))
    with pytest.raises(fl.StateError, match="Private gives other indices"):
        list(resumed)


@pytest.mark.parametrize("dataset", [Augmented, Sharded])
def test_loading_leaves_the_trainers_generators_alone(dataset):
    loader = seeded(0, dataset(), 4)
    loader.state_dict()
    expected = draws()
    list(seeded(0, dataset(), 4))
    assert draws() == expected


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_an_iterable_dataset_resumes_exactly(options):
    loader = seeded(0, Sharded(), 2, **options)
    lists(loader)
    states, first = [], []
    for batch in loader:
        first.append(batch.tolist())
        states.append(through_json(loader))
    second = lists(loader)
    assert first != second
    resumed = seeded(5, Sharded(), 2, **options)
    for cut in (1, len(first) - 1, len(first)):
        resumed.load_state_dict(states[cut - 1])
        assert lists(resumed) == first[cut:]
    assert lists(resumed) == second


def test_an_iterable_datasets_own_state_spares_reading_again():
    loader, resumed = DataLoader(Counting(), 2), DataLoader(Counting(), 2)
    lists(loader, 2)
    resumed.load_state_dict(through_json(loader))
    assert (lists(resumed), resumed.dataset.made) == ([[5, 6], [7]], [5, 6, 7])


def test_workers_seeded_alike_by_worker_init_fn_shuffle_alike():
    class ShuffledThenSharded(data.IterableDataset):
        def __iter__(self):
            return iter(random.sample(range(20), 20)[data.get_worker_info().id :: 2])

    loader = DataLoader(ShuffledThenSharded(), None, num_workers=2, worker_init_fn=lambda _: random.seed(1))
    assert sorted(loader) == list(range(20))


@pytest.mark.parametrize("context", [None, pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("base", [data.Dataset, data.IterableDataset])
def test_worker_init_fn_sees_the_dataset_that_the_worker_reads(base, context):
    class Tagged(base):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            info = data.get_worker_info()
            return self.tag == info.id and info.num_workers == 2 and info.dataset is self

        def __iter__(self):
            return iter([self[0], self[1]])

    def tag(worker_id):
        data.get_worker_info().dataset.tag = worker_id

    loader = DataLoader(Tagged(), None, num_workers=2, worker_init_fn=tag, multiprocessing_context=context)
    assert list(loader) == [True] * 4


def test_workers_that_are_not_persistent_see_changes_to_the_dataset_and_then_end():
    before = set(psutil.Process().children())
    dataset = [1, 2]
    loader = DataLoader(dataset, None, num_workers=1)
    assert list(loader) == [1, 2]
    dataset[:] = [3, 4, 5]
    assert list(loader) == [3, 4, 5]
    next(iter(loader))
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("base", [Augmented, Sharded])
@pytest.mark.slow
def test_a_killed_worker_leaves_the_stream_unchanged(base, tmp_path):
    def collate(samples):
        if any(sample[0] == 4 for sample in samples) and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.stack(samples)

    expected = lists(seeded(0, base(), 2, num_workers=2))
    assert lists(seeded(0, base(), 2, num_workers=2, collate_fn=collate)) == expected
    assert (tmp_path / "died").exists()


def test_an_error_keeps_its_type_and_names_the_index():
    with pytest.raises(KeyError) as caught:
        list(DataLoader({0: 1}, 2, sampler=[0, 7], num_workers=1))
    assert "In dict[7]." in caught.value.__notes__


def test_a_stuck_worker_times_out():
    loader = DataLoader(range(2), num_workers=1, timeout=0.2, collate_fn=lambda _: threading.Event().wait())
    with pytest.raises(fl.WorkerError):
        list(loader)


def test_two_passes_can_be_open_at_once_and_have_a_length():
    loader = DataLoader(range(3))
    assert [(int(a), int(b)) for a, b in zip(loader, loader, strict=True)] == [(0, 0), (1, 1), (2, 2)]
    assert len(iter(loader)) == len(lists(copy.deepcopy(loader))) == 3


def test_it_never_splits_by_rank(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(DataLoader(range(3), None)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        ({"dataset": range(9), "batch_size": 2}, {"batch_size": 3}, "batch_size=3, but .* batch_size=2"),
        ({"dataset": range(9)}, {"dataset": range(8)}, "length=8"),
        ({"dataset": range(9)}, {"shuffle": True}, "RandomSampler"),
        ({"dataset": range(9), "shuffle": True}, {"generator": torch.Generator()}, "same sampler and generator"),
        ({"dataset": Counting()}, {"num_workers": 2}, "num_workers=2, but .* num_workers=0"),
    ],
)
def test_a_state_of_another_loader_is_refused(saved, loading, message):
    with pytest.raises(fl.StateError, match=message):
        DataLoader(**saved | loading).load_state_dict(DataLoader(**saved).state_dict())


def test_a_damaged_or_newer_state_is_refused():
    loader = DataLoader(range(3))
    state = loader.state_dict()
    for broken in ({}, state | {"feedline.torch": 3}, {name: state[name] for name in state if name != "seeds"}):
        with pytest.raises(fl.StateError):
            loader.load_state_dict(broken)


def test_stored_states_still_resume(samples):
    states = json.loads((samples / "torch-dataloader-v1.json").read_text())
    map_style, iterable = DataLoader(range(10), 3, shuffle=True), DataLoader(Counting(), 3)
    map_style.load_state_dict(states["map-style"])
    iterable.load_state_dict(states["iterable"])
    assert (lists(map_style), lists(iterable)) == ([[7, 8, 5], [4, 9, 2], [6]], [[4, 5, 6], [7]])


class SharedOrder(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(random.Random(worker.seed - worker.id).sample(range(24), 24)[worker.id :: worker.num_workers])


def test_a_workers_seed_less_its_number_is_the_same_in_all_workers():
    loader = DataLoader(SharedOrder(), None, num_workers=2)
    first, second = list(loader), list(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(24))


def test_a_ported_datapipe_that_draws_gives_each_record_once_and_resumes_in_a_later_epoch():
    def build():
        return DataLoader(EVERY_NUMBER_ONCE["buckets"](), None, num_workers=2, persistent_workers=True)

    loader, resumed = build(), build()
    assert sorted(loader) == list(range(24))
    next(items := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(items)


def test_an_iterator_that_is_dropped_unread_does_not_cost_the_rest_of_a_resumed_epoch():
    loader, resumed = DataLoader(range(4), None), DataLoader(range(4), None)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    iter(resumed)
    assert (list(resumed), list(resumed)) == ([1, 2, 3], [0, 1, 2, 3])


class Remembering:
    """Its state is how far its latest pass has come."""

    given = skip = 0

    def __iter__(self):
        self.given, self.skip = self.skip, 0
        while self.given < 6:
            self.given += 1
            yield self.given - 1

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.skip = state["given"]


def torchdatas_sampler():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return StatefulDistributedSampler(range(6), 1, 0, shuffle=False)


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize(("sampler", "earlier"), [(Remembering, 7), (torchdatas_sampler, 7), (torchdatas_sampler, 3)])
def test_a_sampler_that_remembers_its_last_pass_resumes_in_the_next(sampler, earlier, taken):
    loader, resumed = (DataLoader(range(6), None, sampler=sampler()) for _ in range(2))
    list(islice(loader, earlier))
    list(islice(loader, taken))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(range(taken, 6))
