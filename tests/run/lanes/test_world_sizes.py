"""World sizes that do not divide the lanes."""

import random
import sys
import types
import warnings
from functools import partial
from itertools import islice

import pytest

import feedline as fl
from tests.run.lanes.test_order import in_turn, lopsided, merged, ranks_of
from tests.run.lanes.threads import together, transports

pytestmark = pytest.mark.filterwarnings("ignore:uneven=", "ignore:A world size of")

INDEXED = fl.items(range(90)).shuffle().batch(2)
STREAMED = fl.items(range(150)).map(lambda n: n + 0 // (n % 7), on_error="skip").shuffle(buffer_size=5).batch(2)


def job(pipe, world_size, state=None, **options):
    loaders = [fl.Loader(pipe, group=transport, **options) for transport in transports(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def test_three_ranks_take_the_slots_of_two_lanes_in_turn():
    loaders = ranks_of(fl.items(range(14)), 3, lanes=2)
    assert [len(loader) for loader in loaders] == [4, 4, 4]
    assert [list(loader) for loader in loaders] == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


@pytest.mark.parametrize("pipe", [INDEXED, STREAMED])
@pytest.mark.parametrize("uneven", ["drop", "pad"])
@pytest.mark.parametrize("lanes", [1, 2, 4, 6])
def test_the_global_order_is_the_same_through_any_world_sizes(pipe, uneven, lanes):
    rng = random.Random(lanes)
    whole = list(fl.Loader(pipe, lanes=lanes, uneven=uneven))
    loaders, seen = job(pipe, rng.randint(1, 3), lanes=lanes, uneven=uneven), []
    for _ in range(4):
        seen += together(loaders, rng.randint(0, 1) + 1)
        loaders = job(pipe, rng.choice([1, 2, 3, 5]), merged(loaders), uneven=uneven, prefetch=rng.choice([0, 2]))
    seen += together(loaders)
    assert seen[: len(whole)] == whole[: len(seen)]
    assert 0 <= (len(seen) - len(whole)) * (1 if uneven == "pad" else -1) < len(loaders)


@pytest.mark.parametrize("seed", range(25))
def test_ranks_that_keep_everything_give_each_item_once_when_saved_out_of_step(seed):
    rng = random.Random(seed)
    lanes = rng.randint(1, 4)
    pipe = lopsided([rng.randint(8, 25) for _ in range(lanes)]).map(lambda n: n + 0 // (n % 5), on_error="skip")
    alone = fl.Loader(pipe, lanes=lanes, uneven="keep")
    whole = list(alone)
    loaders, seen = ranks_of(pipe, rng.randint(1, 5), lanes=lanes, uneven="keep"), []
    for _ in range(4):
        for loader in loaders:
            seen += islice(loader, rng.choice([0, 1, 2, 3, 30 * (len(loaders) > 2)]))
        if (state := merged(loaders))["epoch"]:
            break
        loaders = ranks_of(pipe, rng.randint(1, 5), state, uneven="keep")
    else:
        seen += in_turn(loaders)
    assert sorted(seen) == sorted(whole)
    assert merged(loaders)["skips"] == alone.stats()["skips"]


@pytest.mark.parametrize("pipe", [INDEXED, STREAMED])
def test_advancing_a_rank_that_shares_its_lanes_equals_reading(pipe):
    for read, advanced in zip(*(ranks_of(pipe, 6, lanes=4, uneven="keep") for _ in range(2)), strict=True):
        advanced.advance(3)
        assert list(advanced) == list(read)[3:]
        assert advanced.stats()["skips"] == read.stats()["skips"]


def test_the_last_maps_run_only_for_a_ranks_own_items():
    seen = []
    loader = fl.Loader(fl.items(range(12)).map(seen.append).batch(2), rank=1, world_size=3, lanes=1)
    assert (len(list(loader)), seen) == (2, [2, 3, 8, 9])


def noted(path, n):
    with open(path, "a") as file:
        file.write(f"{n}\n")
    return n


@pytest.mark.slow
@pytest.mark.parametrize("buffer", [{}, {"buffer_size": 9}], ids=["on a pool", "in hosts"])
def test_workers_too_map_only_a_ranks_own_items(buffer, tmp_path):
    calls = tmp_path / "calls"
    pipe = fl.items(range(601)).shuffle(**buffer).map(partial(noted, calls)).batch(4).map(tuple)
    place = {"rank": 1, "world_size": 3, "lanes": 2, "uneven": "keep"}
    expected = list(fl.Loader(pipe, **place))
    calls.unlink()
    with fl.Loader(pipe, workers=2, **place) as loader:
        assert list(loader) == expected
        assert sorted(map(int, calls.read_text().split())) == sorted(n for batch in expected for n in batch)
        loader.set_epoch(0)
        assert list(islice(loader, 7)) == expected[:7]
        loader.load_state_dict(loader.state_dict())
        loader.advance(5)
        for batch, wanted in zip(loader, expected[12:], strict=True):
            assert batch == wanted == tuple(origin.index for origin in loader.origins())


def test_extra_reading_gets_one_warning_and_an_indexed_plan_none():
    for pipe, expected in [(STREAMED, 1), (INDEXED, 0)]:
        state = merged(ranks_of(pipe, 2))
        loader = fl.Loader(pipe, rank=0, world_size=3)
        with warnings.catch_warnings(record=True, action="always") as caught:
            loader.load_state_dict(state)
            loader.load_state_dict(state)
        assert ["reads 3 times what it hands over" in str(each.message) for each in caught] == [True] * expected


def test_a_loader_with_no_rank_in_one_of_several_jax_processes_warns(monkeypatch):
    started = types.SimpleNamespace(global_state=types.SimpleNamespace(num_processes=2))
    monkeypatch.setitem(sys.modules, "jax._src.distributed", started)
    monkeypatch.delitem(sys.modules, "jax._src.xla_bridge", raising=False)
    with pytest.warns(UserWarning, match="one of 2 JAX processes"):
        fl.Loader(INDEXED)
    with warnings.catch_warnings(action="error"):
        fl.Loader(INDEXED, world_size=1)
