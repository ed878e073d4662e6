import pytest

import feedline as fl
from tests.resuming import Counter, Spy, streamed


@pytest.mark.parametrize("n", [0, 1, 3])
@pytest.mark.parametrize("ahead", [lambda p: p, lambda p: p.threadpool_map(abs).prefetch(50)])
def test_header_reads_no_further_than_it_must(n, ahead):
    source = Counter(100)
    assert list(ahead(fl.items(source)).header(n)) == list(range(n))
    assert source.reads == n


@pytest.mark.parametrize("source", [fl.items, streamed])
def test_skipped_items_do_not_run_through_maps(source):
    spy = Spy()
    assert list(source(range(10)).map(spy).batch(2).skip(4)) == [[8, 9]]
    assert spy.seen == [8, 9]


def test_enumerate_numbers_an_indexed_pipe_where_it_stands():
    letters = fl.items("abcdef")
    assert sorted(letters.enumerate(1).shuffle().skip(0)) == list(enumerate("abcdef", 1))
    assert [number for number, _ in letters.shuffle().skip(2).enumerate()] == [0, 1, 2, 3]


def test_after_the_split_numbers_run_across_the_lanes():
    pipe = streamed(range(20)).sharding_filter().skip(2).header(5).enumerate()
    assert list(fl.Loader(pipe, lanes=3, uneven="keep")) == [(0, 2), (1, 3), (2, 4), (3, 5), (4, 6)]


def test_a_length_is_exact_or_a_type_error():
    assert [
        len(fl.items(range(5)).header(9)),
        len(fl.items(range(5)).skip(9)),
        len(fl.items("ab").cycle().header(7)),
    ] == [5, 0, 7]
    unknown = fl.items(range(5)).filter(bool)
    for pipe, reason in (
        (unknown.header(2), "filter"),
        (unknown.cycle().header(2), "filter"),
        (unknown.cycle(), "endless"),
    ):
        with pytest.raises(TypeError, match=reason):
            len(pipe)


@pytest.mark.parametrize("empty", [fl.items([]), fl.items([0]).filter(bool)])
def test_a_cycle_over_nothing_ends(empty):
    assert list(empty.cycle()) == []


def test_a_short_cycle_repeats_each_item_as_often_in_lanes():
    loader = fl.Loader(fl.items(range(5)).cycle().header(50), lanes=2)
    assert sorted(loader) == sorted(list(range(5)) * 10)
