import json
from itertools import islice

import pytest

import feedline as fl
from tests.run.lanes.test_order import in_turn, merged, ranks_of

PIPE = fl.items(range(40)).shuffle().shuffle(buffer_size=3).batch(2)


def states_after(steps, world_size=2, **options):
    loaders = ranks_of(PIPE, world_size, **options)
    in_turn(loaders, steps)
    return [loader.state_dict() for loader in loaders]


@pytest.mark.parametrize("steps", [0, 3])
def test_a_ranks_own_state_loads_there_and_nowhere_else(steps):
    state = states_after(steps)[1]
    same, other = fl.Loader(PIPE, rank=1, world_size=2), fl.Loader(PIPE, rank=0, world_size=2)
    expected = list(same)[steps:]
    same.load_state_dict(state)
    assert list(same) == expected
    for loader in (other, fl.Loader(PIPE)):
        with pytest.raises(fl.StateError, match=r"that of rank 1 of 2(.|\n)*merge_states"):
            loader.load_state_dict(state)


def test_a_rank_can_be_replayed_alone_from_a_jobs_state():
    replay = fl.Loader(PIPE, rank=1, world_size=2, uneven="keep")
    replay.load_state_dict(fl.merge_states(states_after(3)))
    assert list(replay) == list(ranks_of(PIPE, 2)[1])[3:]


def test_other_lanes_than_the_states_are_refused():
    with pytest.raises(fl.StateError, match="lanes=2, and the loader has lanes=4"):
        ranks_of(PIPE, 2, fl.merge_states(states_after(1)), lanes=4)


def test_a_state_of_ranks_out_of_step_does_not_load_into_ranks_in_step():
    with pytest.raises(fl.StateError, match='uneven="keep"'):
        ranks_of(PIPE, 2, fl.merge_states(states_after(1, uneven="keep")))


def test_a_state_from_between_epochs_resumes_on_another_world_size():
    loaders = ranks_of(PIPE, 4)
    in_turn(loaders)
    resumed = ranks_of(PIPE, 2, merged(loaders))
    assert [loader.epoch for loader in resumed] == [1, 1]
    assert in_turn(resumed) == in_turn(loaders)


def test_duplicates_and_order_do_not_matter_and_merging_twice_changes_nothing():
    first, second = states_after(2)
    whole = fl.merge_states([first, second])
    assert fl.merge_states([second, first, states_after(2, prefetch=2)[1]]) == whole == fl.merge_states([whole, whole])


@pytest.mark.parametrize(
    ("states", "message"),
    [
        (list, "no states"),
        (lambda: states_after(1, 4)[:2], "rank 2, 3 of 4 is missing"),
        (lambda: [states_after(1)[0], states_after(2)[1]], "step 1 of epoch 0, and rank 1 at step 2"),
        (lambda: [*states_after(1), states_after(2)[1]], "Two states of rank 1"),
        (lambda: [states_after(1)[0], states_after(1, seed=5)[1]], "seed=0, and another seed=5"),
        (lambda: [states_after(1)[0], states_after(1, lanes=4)[1]], "lanes=2, and another lanes=4"),
        (lambda: [state | {"position": {"count": 1}} for state in states_after(1)], "lacks the key 'mark'"),
    ],
)
def test_states_that_do_not_make_up_one_job_are_refused(states, message):
    with pytest.raises(fl.StateError, match=message):
        fl.merge_states(states())


def test_a_merged_state_without_one_of_its_lanes_is_refused():
    state = fl.merge_states(states_after(1))
    del state["position"]["mark"]["lanes"]["1"]
    with pytest.raises(fl.StateError, match="lacks the key '1'"):
        ranks_of(PIPE, 2, state)


def test_stored_states_of_two_ranks_still_resume(samples):
    states = json.loads((samples / "ranks-v1.json").read_text())
    assert in_turn(ranks_of(PIPE, 4, fl.merge_states(states)), 1) == [[13, 4], [14, 39], [35, 31], [12, 8]]


def test_ranks_come_from_torchruns_variables(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    pipe = fl.items(range(6))
    assert list(fl.Loader(pipe)) == [1, 4]
    assert list(fl.Loader(pipe, rank=0, world_size=2)) == [0, 2, 4]
    assert list(fl.Loader(pipe, world_size=1)) == list(pipe) == list(range(6))
    monkeypatch.delenv("RANK")
    with pytest.raises(ValueError, match="do not say which rank"):
        fl.Loader(pipe)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rank": 2, "world_size": 2}, ValueError, "below world_size"),
        ({"rank": 1}, ValueError, "below world_size"),
        ({"world_size": 2}, ValueError, "needs a rank"),
        ({"rank": -1, "world_size": 2}, ValueError, "rank must be 0 or more"),
        ({"lanes": 0}, ValueError, "lanes must be 1 or more"),
        ({"uneven": "trim"}, ValueError, "uneven must be one of"),
        ({"group": "dp"}, TypeError, "process group"),
    ],
)
def test_a_place_that_cannot_be_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        fl.Loader(PIPE, **options)


def test_fullsync_passes_items_through_in_a_single_process():
    pipe = fl.items(range(5)).fullsync().batch(2)
    assert (list(pipe), len(pipe)) == ([[0, 1], [2, 3], [4]], 3)
    assert list(islice(fl.Loader(pipe, rank=1, world_size=2), 9)) == [[1, 3]]


def test_fullsync_under_torchrun_needs_a_process_group(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.FeedlineError, match="no process group"):
        list(fl.items("ab").fullsync())
