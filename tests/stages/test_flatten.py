import itertools

import numpy as np
import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.resuming import streamed


@pytest.mark.parametrize(
    ("level", "expected"),
    [(0, [[[1, (2, 3)], [[4]]]]), (1, [[1, (2, 3)], [[4]]]), (2, [1, (2, 3), [4]]), (-1, [1, (2, 3), 4])],
)
def test_unbatch_goes_to_any_depth(level, expected):
    assert list(fl.items([[[1, (2, 3)], [[4]]]]).unbatch(level)) == expected


def test_unbatch_gives_the_rows_of_a_collated_dict():
    assert list(fl.items([{"x": np.array([1, 2]), "s": ["a", "b"]}]).unbatch()) == [
        {"x": 1, "s": "a"},
        {"x": 2, "s": "b"},
    ]


@pytest.mark.parametrize("item", [3, "text", {"x": 1}])
def test_unbatch_refuses_what_is_no_batch(item):
    with pytest.raises(TypeError, match="unbatch_level"):
        list(fl.items([item]).unbatch())


def test_flatmap_with_no_function_flattens_items_or_a_field():
    assert list(fl.items([[1, 2], [], (3,)]).flatmap()) == [1, 2, 3]
    assert list(fl.items([{"ids": [1, 2]}]).flatmap(input_col="ids")) == [1, 2]


def test_flatmap_resumes_inside_an_item():
    assert check_pipe(streamed([3, 0, 1, 2]).flatmap(range), workers=0) == [0, 1, 2, 0, 0, 1]


def test_a_wrong_len_fn_is_an_error():
    with pytest.raises(fl.DataError, match=r"gave 3 items.*adds up to 2"):
        list(fl.items([1, 2]).flatmap(range, len_fn=lambda _: 1))


def test_len_fn_gives_no_length_where_the_items_change_with_the_epoch():
    with pytest.raises(TypeError):
        len(fl.items(range(9)).shuffle().header(3).flatmap(range, len_fn=int))


def test_an_endless_generator_streams_under_workers():
    with fl.Loader(fl.items([5]).flatmap(itertools.count).header(3), workers=1) as loader:
        assert list(loader) == [5, 6, 7]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_parts_before_an_error_come_first(workers):
    def halves(x):
        yield x
        raise OSError("cut")

    with fl.Loader(fl.items([7]).flatmap(halves), workers) as loader:
        run = iter(loader)
        assert next(run) == 7
        with pytest.raises(OSError, match="cut") as caught:
            next(run)
    assert caught.value.__notes__[-1] == "In flatmap(halves), on item 0."


def test_a_source_too_short_to_balance_is_split_after_it_expands():
    pipe = fl.items([8]).flatmap(range).batch(2)
    assert list(fl.Loader(pipe, lanes=4)) == [[0, 4], [1, 5], [2, 6], [3, 7]]


def test_a_promised_length_follows_a_list_that_grows():
    data = [1, 2]
    loader = fl.Loader(fl.items(data).flatmap(lambda n: [n] * n, len_fn=lambda n: n))
    assert (len(loader), list(loader)) == (3, [1, 2, 2])
    data.append(1)
    assert (list(loader), len(loader)) == ([1, 2, 2, 1], 4)
