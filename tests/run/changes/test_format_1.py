"""A state of format 1 has no log of a filter and no checksum of rows. The samples were written by that release."""

import json
import logging
from itertools import islice

import pytest

import feedline as fl
from tests.resuming import streamed

RECORDS = range(150)


def length(n, longer):
    return 5 + n * n % 51 + longer * (n % 4 == 0)


def rows(blocked=0, longer=0):
    kept = streamed(RECORDS).filter(lambda n: n % 7 != blocked).shuffle(5)
    packed = kept.map(lambda n: [1000 * n + at + 1 for at in range(length(n, longer))]).pack(
        64, split=False, buffer_size=4
    )
    return packed.map(lambda row: [token for token in row["tokens"].tolist() if token]).shuffle(6)


@pytest.fixture
def saved(samples):
    """What 2 ranks had been given after 5 steps, and their merged state."""
    sample = json.loads((samples / "packed-states-1.json").read_text())
    return sample["seen"], fl.merge_states(sample["states"])


def changed(pipe, state):
    loader = fl.Loader(pipe, uneven="keep")
    loader.load_state_dict(state, allow_changes=True)
    return loader


def test_a_state_that_was_merged_from_old_ones_still_warns_and_goes_on_exactly(saved, caplog):
    seen, state = saved
    with caplog.at_level(logging.WARNING, "feedline"):
        rest = list(changed(rows(), state))
    assert "saved in format 1" in caplog.text
    assert sorted(seen + rest) == sorted(fl.Loader(rows(), lanes=2, uneven="keep"))


@pytest.mark.parametrize(("blocked", "longer"), [(1, 0), (3, 0), (0, 1), (0, 5), (2, 3)])
def test_after_one_step_from_each_lane_any_change_loses_nothing(blocked, longer, saved, caplog):
    seen, state = saved
    old = fl.Loader(rows(), uneven="keep")
    old.load_state_dict(state)
    seen += islice(old, 2)
    with caplog.at_level(logging.WARNING, "feedline"):
        loader = changed(rows(blocked, longer), old.state_dict())
        again = changed(rows(blocked, longer), loader.state_dict())
    assert "format 1" not in caplog.text
    assert (rest := list(loader)) == list(again)
    wanted = {1000 * n + at + 1 for n in RECORDS if n % 7 not in (0, blocked) for at in range(length(n, 0))}
    assert {token for row in seen + rest for token in row} >= wanted
