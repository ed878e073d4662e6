import json
import os
import random
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline import dataloader2 as dl2
from feedline.dataloader2 import DataLoader2, InProcessReadingService, MultiProcessingReadingService
from feedline.dataloader2.adapter import Shuffle
from tests.datapipes.support import Passing, numbers, sharded, with_pid


def epochs(loader, seed=None):
    if seed is not None:
        loader.seed(seed)
    return list(loader), list(loader)


def test_a_seed_repeats_all_later_epochs_and_without_one_each_loader_differs():
    loader = DataLoader2(sharded())
    first, second = epochs(loader, 1)
    assert first != second
    assert epochs(loader, 1) == epochs(DataLoader2(sharded()), 1) == (first, second) != epochs(loader, 2)
    assert epochs(DataLoader2(sharded())) != epochs(DataLoader2(sharded()))


def test_workers_change_nothing_in_the_stream_and_outlast_a_new_seed():
    datapipe = Passing(sharded()).map(with_pid)
    with DataLoader2(datapipe, reading_service=MultiProcessingReadingService(1)) as loader:
        passes = [*epochs(loader, 1), *epochs(loader, 2)]
    alone = [*epochs(DataLoader2(datapipe), 1), *epochs(DataLoader2(datapipe), 2)]
    assert [[x for x, _ in each] for each in passes] == [[x for x, _ in each] for each in alone]
    (worker,) = {pid for each in passes for _, pid in each}
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


@pytest.mark.parametrize("cut", [None, 0, 7, 24, 25])
def test_a_state_gives_the_rest_of_the_stream(cut):
    loader, resumed = DataLoader2(sharded(), None, InProcessReadingService(3)), DataLoader2(sharded())
    if cut is not None:
        list(islice(items := iter(loader), cut))
    state = loader.state_dict()
    resumed.load_state_dict(state)
    rest = list(loader if cut in (None, 25) else items), list(loader)
    assert epochs(resumed) == epochs(DataLoader2.from_state(state)) == rest


def test_seeding_each_epoch_keeps_a_loaded_position():
    loader, resumed = DataLoader2(sharded()), DataLoader2(sharded())
    loader.seed(5)
    list(islice(items := iter(loader), 7))
    resumed.load_state_dict(loader.state_dict())
    resumed.seed(5)
    assert list(resumed) == list(items)


def test_a_state_of_format_version_1_loads(samples):
    saved, loader = json.loads((samples / "dataloader2-v1.json").read_text()), DataLoader2(sharded(8))
    loader.load_state_dict(saved["state"])
    assert list(loader) == saved["rest"]


def test_a_state_with_a_missing_key_or_of_another_graph_is_refused():
    state = DataLoader2(sharded()).state_dict()
    for key in state:
        with pytest.raises(fl.StateError, match=f"lacks the key '{key}'"):
            DataLoader2(sharded()).load_state_dict({name: state[name] for name in state if name != key})
    other = DataLoader2(sharded(9))
    other.load_state_dict(state)
    with pytest.raises(fl.StateError, match="length=9"):
        iter(other)


def test_adapters_leave_the_programs_graph_alone():
    datapipe = sharded()
    assert list(DataLoader2(datapipe, Shuffle(False))) == list(range(24)) != list(datapipe)


def test_a_shard_that_the_program_applied_is_kept():
    datapipe = numbers(7).sharding_filter()
    datapipe.apply_sharding(3, 1)
    assert list(DataLoader2(datapipe)) == [1, 4]


def note(name):
    def call(datapipe, worker, *seed_generator):
        os.environ[name] = f"{name} in {os.getpid()} as {worker.worker_id} of {worker.num_workers}"
        return datapipe.map(lambda x: (*x, name))

    return call


@pytest.mark.slow
def test_the_worker_functions_change_the_graph_and_run_in_each_worker(monkeypatch):
    for name in ("INIT", "RESET"):
        monkeypatch.setenv(name, "")
    datapipe = numbers(1).map(lambda _: (os.getpid(), os.environ["INIT"], os.environ["RESET"]))
    service = MultiProcessingReadingService(1, worker_init_fn=note("INIT"), worker_reset_fn=note("RESET"))
    with DataLoader2(datapipe, reading_service=service) as loader:
        for ((pid, *rest),) in epochs(loader):
            assert pid != os.getpid()
            assert rest == [f"INIT in {pid} as 0 of 1", f"RESET in {pid} as 0 of 1", "INIT", "RESET"]


class Limiting(dl2.CheckpointableReadingServiceInterface):
    def __init__(self, log):
        self.log = lambda event: log.append(event)

    def initialize(self, datapipe):
        self.log("initialize")
        return datapipe.header(3)

    def restore(self, datapipe, serialized_state):
        self.log(serialized_state)
        return datapipe.header(3)

    def checkpoint(self):
        return b"saved,"

    def initialize_iteration(self, seed_generator, iter_reset_fn=None):
        self.log("epoch")

    def finalize_iteration(self):
        self.log("end")

    def finalize(self):
        self.log("finalize")


def test_a_users_service_is_called_through_the_life_of_the_loader():
    log = []
    service = dl2.SequentialReadingService(InProcessReadingService(), Limiting(log))
    with DataLoader2(numbers(9), reading_service=service) as loader:
        next(iter(loader))
    with DataLoader2.from_state(loader.state_dict(), service) as resumed:
        assert list(resumed) == [1, 2]
    assert log == ["initialize", "epoch", "finalize", b"saved,", "epoch", "end", "finalize"]
    with pytest.raises(RuntimeError, match="shut down"):
        iter(loader)


def test_an_iterator_that_is_dropped_unread_does_not_cost_the_rest_of_a_resumed_epoch():
    loader = DataLoader2(numbers(5))
    next(iter(loader))
    resumed = DataLoader2.from_state(loader.state_dict())
    iter(resumed)
    assert (list(resumed), list(resumed)) == ([1, 2, 3, 4], [0, 1, 2, 3, 4])


def drawing():
    kept = numbers(40).filter(lambda _: random.random() < 0.7)
    return kept.flatmap(lambda x: [(x, random.random())]).map(lambda pair: (*pair, np.random.rand()))


def on_workers(datapipe, count, **functions):
    return DataLoader2(datapipe, reading_service=MultiProcessingReadingService(count, **functions))


def test_a_seed_repeats_global_draws_on_any_number_of_workers_and_after_a_resume():
    with on_workers(drawing(), 2) as loader, on_workers(drawing(), 1) as resumed:
        first, second = epochs(loader, 1)
        loader.seed(1)
        taken = list(islice(loader, 9))
        resumed.load_state_dict(loader.state_dict())
        assert (taken + list(resumed), list(resumed)) == (first, second)
    draws = [draw for item in first + second for draw in item[1:]]
    assert len(set(draws)) == len(draws) > 50


def seed_random(datapipe, worker, seed_generator):
    random.seed(42)
    return datapipe


@pytest.mark.slow
def test_only_the_generator_that_a_reset_function_seeds_repeats_in_every_epoch():
    before = random.getstate()
    with on_workers(drawing(), 2, worker_reset_fn=seed_random) as loader:
        first, second = epochs(loader)
    assert [item[:2] for item in first] == [item[:2] for item in second]
    assert len({item[1] for item in first}) == len(first)
    assert {item[2] for item in first}.isdisjoint(item[2] for item in second)
    assert random.getstate() == before
