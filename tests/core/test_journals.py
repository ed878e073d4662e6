"""Skips are counted once for each failed call, and are kept only as long as a restore can come by them."""

import json
import logging
from itertools import islice

import pytest

import feedline as fl
from tests.resuming import cut, rest


def numbers(count=30):
    return fl.items([str(n) if n % 3 else "x" for n in range(count)]).map(int, on_error="skip")


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "feedline")


def test_each_reading_of_a_fork_counts_its_own_skips():
    failures = []
    a, b = fl.items([str(n) if n % 3 else "x" for n in range(30)]).map(int, on_error=failures.append).fork(2)
    part = a.cycle(2).skip(3).concat(b)
    with fl.Loader(pipe := part.mux_longest(part)) as loader:
        items = list(loader)
        assert loader.stats()["skips"] == len(failures) == 40
    found, state = cut(pipe, 0)
    while len(found) < len(items):
        with fl.Loader(pipe) as loader:
            loader.load_state_dict(state)
            found.append(next(iter(loader)))
            state = loader.state_dict()
    assert (found, state["skips"], len(failures)) == (items, 40, 80)


@pytest.mark.parametrize("speed", [{"prefetch": 0}, {"prefetch": 50}, {"workers": 1}])
def test_a_cache_counts_its_inputs_skips_in_every_pass(speed):
    pipe = fl.items(["1", "x", "3", "y"]).map(int, on_error="skip").in_memory_cache().cycle(5)
    with fl.Loader(pipe, **speed) as loader:
        assert (list(loader), loader.stats()["skips"]) == ([1, 3] * 5, 10)
        assert (list(loader), loader.stats()["skips"]) == ([1, 3] * 5, 20)


def forked():
    a, b = numbers().fork(2)
    return a.zip(b).map(sum)


ENDLESS = {
    "a cycle": lambda: numbers().cycle(),
    "an input that has ended": lambda: numbers().concat(fl.items([0])).cycle(),
    "a stage with no mark": lambda: numbers().apply(iter).cycle(),
    "a cache": lambda: numbers().in_memory_cache().cycle(),
    "a fork": lambda: forked().cycle().shuffle(buffer_size=50),
    "a mix": lambda: fl.mix({"a": numbers(), "b": numbers(7)}, {"a": 1, "b": 1}, stop="never"),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_run_keeps_a_bounded_journal_and_still_resumes(name):
    pipe = ENDLESS[name]()
    with fl.Loader(pipe) as loader, fl.Loader(pipe) as resumed:
        run = iter(loader)
        assert sum(1 for _ in islice(run, 12_000)) == 12_000
        state = loader.state_dict()
        assert state["skips"] > 5500
        assert sum(len(entries) for entries in run.driver.run.journals[0].values()) < 3000
        assert len(json.dumps(state["journals"])) < 4000
        resumed.load_state_dict(state)
        assert list(islice(resumed, 100)) == list(islice(run, 100))
        assert resumed.stats()["skips"] == loader.stats()["skips"]


@pytest.mark.slow
def test_the_journals_of_lanes_in_workers_are_bounded_too():
    with fl.Loader(numbers(600).cycle(), workers=1, lanes=2, start_method="fork", prefetch=0) as loader:
        run = iter(loader)
        assert sum(1 for _ in islice(run, 16_000)) == 16_000
        assert sum(len(entries) for lane in run.driver.run.journals.values() for entries in lane.values()) < 5000
        assert loader.stats()["skips"] >= 8000


def test_a_branch_that_restarts_keeps_the_whole_journal():
    a, b = fl.items(range(9000)).map(lambda n: n // (n % 2), on_error="skip", max_skips=None).fork(2)
    _, state = cut(pipe := a.apply(iter).zip(b), 4498)
    assert rest(pipe, state) == [(8997, 8997), (8999, 8999)]


def test_states_of_format_1_with_skips_before_a_fork_go_on(samples):
    saved = json.loads((samples / "forked-skips-states-1.json").read_text())
    for name, pipe in forked_plans().items():
        with fl.Loader(pipe) as loader:
            loader.load_state_dict(saved[name]["state"])
            assert list(loader) == saved[name]["rest"], name


def forked_plans():
    a, b = numbers().fork(2)
    mixed = fl.mix({"a": numbers(), "b": numbers(9)}, {"a": 1, "b": 1}, stop="all_exhausted")
    return {
        "both branches": forked().cycle(3).shuffle(buffer_size=8),
        "the second branch": b.cycle(3).shuffle(buffer_size=8),
        "a mix before the second": mixed.fork(2)[1].cycle(3),
        "a branch and a cache": a.cycle(2).concat(numbers().in_memory_cache().cycle(2)).shuffle(buffer_size=8),
    }
