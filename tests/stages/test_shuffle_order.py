import warnings
from itertools import chain, islice

import numpy as np
import pytest

import feedline as fl
from feedline.stages.shuffle_order import due_times, steady_order


@pytest.mark.parametrize("scale", [1, 2, 5, 40, 300])
def test_the_planned_order_is_that_of_a_plain_buffer(scale):
    steps = 3000
    due = due_times(7, scale, np.arange(scale + steps)).tolist()
    held, expected = list(range(scale - 1)), []
    for index in range(scale - 1, scale - 1 + steps):
        held.append(index)
        expected.append(held[0] if index + 1 - held[0] >= 4 * scale else min(held, key=due.__getitem__))
        held.remove(expected[-1])
    planned = chain.from_iterable(steady_order(7, scale, range(scale - 1), scale - 1))
    assert list(islice(planned, steps)) == expected


def numbers():
    yield from range(100)


@pytest.mark.parametrize("source", [range(100), numbers], ids=["indexed", "streamed"])
def test_a_shuffle_for_all_epochs_keeps_two_parts_apart(source):
    with warnings.catch_warnings(action="error"):
        shuffled = fl.items(source).shuffle(None if source is not numbers else 30, seed=42, reshuffle=False)
        validation, training = list(shuffled.header(10)), shuffled.skip(10)
    assert validation != list(range(10))
    loader = fl.Loader(training, seed=3, lanes=2)
    for _ in range(3):
        assert sorted([*validation, *loader]) == list(range(100))


def test_the_order_for_all_epochs_never_changes():
    assert list(fl.items(range(6)).shuffle(reshuffle=False)) == [5, 4, 0, 1, 2, 3]
    assert list(fl.items(range(6)).shuffle(3, seed=1, reshuffle=False)) == [1, 0, 4, 5, 3, 2]


def test_a_split_by_position_after_a_reshuffle_is_warned_of():
    shuffled = fl.items(range(100)).shuffle().map(str)
    with warnings.catch_warnings(action="error"):
        shuffled.header(10)
        fl.items(range(100)).shuffle().skip(10).header(10)
    with pytest.warns(UserWarning, match=r"random_split.*reshuffle=False") as caught:
        shuffled.skip(10)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="even with a seed"):
        fl.items(range(100)).shuffle(seed=42).skip(10)
