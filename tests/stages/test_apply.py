import itertools

import pytest

import feedline as fl
from feedline.testing import check_pipe


def test_a_generator_with_a_state_of_its_own_resumes_and_splits():
    pipe = fl.items(range(6)).apply(itertools.accumulate)
    assert check_pipe(pipe, workers=0, lanes=2) == [0, 1, 3, 6, 10, 15]


def test_a_generator_cannot_turn_an_error_of_its_input_into_a_clean_end():
    def forgiving(items):
        try:
            yield from items
        except ZeroDivisionError:
            return

    with pytest.raises(ZeroDivisionError):
        list(fl.items([1, 0, 2]).map(lambda x: 1 / x).apply(forgiving))
