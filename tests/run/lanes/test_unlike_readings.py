"""A demux of which one branch is split into lanes before it, and another after `apply`."""

import warnings

import pytest

import feedline as fl
from tests.resuming import streamed

NUMBERS = streamed(range(100)).shuffle(buffer_size=5)
BY_PLACE = {
    "batch": NUMBERS.batch(2).map(lambda batch: (sum(batch), batch)),
    "enumerate": NUMBERS.map(lambda n: [n]).enumerate(),
    "random_map": NUMBERS.random_map(lambda n, rng: (int(rng.integers(9)), [n])),
    "pack": NUMBERS.map(lambda n: [n]).pack(2).map(lambda row: (int(row["tokens"].sum()), row["tokens"].tolist())),
}


def records(pipe, first=lambda branch: branch.apply(iter), lanes=2):
    a, b = pipe.demux(2, lambda pair: pair[0] % 3 % 2)
    return sorted(n for _, numbers in fl.Loader(first(a).concat(b), lanes=lanes, uneven="keep") for n in numbers)


@pytest.mark.parametrize("name", BY_PLACE)
def test_it_is_warned_of_where_it_loses_records_and_the_advice_helps(name):
    with pytest.warns(UserWarning, match=rf"(?s)before {name}\(.*sharding_filter"):
        assert records(BY_PLACE[name]) != list(range(100))
    with warnings.catch_warnings(action="error"):
        assert records(BY_PLACE[name].sharding_filter()) == list(range(100))
        assert records(BY_PLACE[name], first=lambda branch: branch) == list(range(100))
        assert records(BY_PLACE[name], lanes=1) == list(range(100))


def test_items_that_are_the_same_in_both_readings_get_no_warning():
    with warnings.catch_warnings(action="error"):
        assert records(NUMBERS.filter(lambda n: n < 90).map(lambda n: (n, [n]))) == list(range(90))
        assert records(BY_PLACE["batch"].apply(iter)) == list(range(100))
