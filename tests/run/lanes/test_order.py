"""Lanes and ranks in one process, against a plain model. Ranks that must talk are in test_agreement.py."""

import json
import warnings
from itertools import islice, zip_longest

import pytest

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:uneven=")


def ranks_of(pipe, world_size, state=None, **options):
    loaders = [fl.Loader(pipe, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def in_turn(loaders, steps=None):
    parts = [list(islice(loader, steps)) for loader in loaders]
    return [item for step in zip_longest(*parts) for item in step if item is not None]


def merged(loaders):
    return fl.merge_states(json.loads(json.dumps(loader.state_dict())) for loader in loaders)


def lopsided(lengths):
    """A pipe of unknown length whose lane `l` holds the first `lengths[l]` numbers equal to `l`."""
    lanes = len(lengths)
    return fl.items(range(lanes * max(lengths))).filter(lambda n: n // lanes < lengths[n % lanes])


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_the_global_order_is_the_same_on_every_world_size(world_size):
    pipe = fl.items(range(19)).batch(2)
    complete = [[0, 4], [1, 5], [2, 6], [3, 7], [8, 12], [9, 13], [10, 14], [11, 15]]
    assert in_turn(ranks_of(pipe, world_size, lanes=4)) == complete
    assert in_turn(ranks_of(pipe, world_size, lanes=4, uneven="keep")) == [*complete, [16], [17], [18]]
    assert in_turn(ranks_of(pipe, world_size, lanes=4, uneven="pad")) == [
        *((batch, False) for batch in [*complete, [16], [17], [18]]),
        ([3, 7], True),
    ]


@pytest.mark.parametrize(("uneven", "lengths"), [("drop", [2, 2]), ("pad", [3, 3]), ("keep", [3, 2])])
def test_five_rows_on_two_ranks_have_exact_lengths(uneven, lengths):
    loaders = ranks_of(fl.items(range(5)), 2, uneven=uneven)
    assert [len(loader) for loader in loaders] == [len(list(loader)) for loader in loaders] == lengths


def test_evaluating_counts_each_row_once_and_tells_padding_apart():
    rows = in_turn(ranks_of(fl.items("abcde"), 2, uneven="pad"))
    assert rows == [("a", False), ("b", False), ("c", False), ("d", False), ("e", False), ("b", True)]


def test_pad_gives_pairs_on_one_rank_too():
    assert list(fl.Loader(fl.items("ab"), uneven="pad")) == [("a", False), ("b", False)]


def test_an_empty_lane_is_padded_from_another():
    assert in_turn(ranks_of(fl.items("a"), 3, uneven="pad")) == [("a", False), ("a", True), ("a", True)]


def test_padding_does_not_count_a_skip_again():
    loader = fl.Loader(fl.items([1, 0, 1, 1, 1, 1]).map(lambda n: 1 // n, on_error="skip"), lanes=2, uneven="pad")
    assert [padding for _, padding in loader] == [False] * 5 + [True]
    assert loader.stats()["skips"] == 1


def test_lengths_allow_for_a_skip_that_shortens_the_first_lanes():
    pipe = fl.items(dict.fromkeys(range(9))).skip(2)
    loaders = ranks_of(pipe, 4, uneven="pad")
    assert sorted(row for row, padding in in_turn(loaders) if not padding) == list(range(2, 9))
    assert [len(loader) for loader in ranks_of(pipe, 4)] == [1] * 4


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("uneven", ["drop", "pad", "keep"])
def test_unknown_lengths_end_resume_and_advance_alike(uneven, prefetch):
    pipe, options = lopsided([4, 2, 3]), {"lanes": 3, "uneven": uneven, "prefetch": prefetch}
    expected = {
        "drop": [0, 1, 2, 3, 4, 5],
        "keep": [0, 1, 2, 3, 4, 5, 6, 8, 9],
        "pad": [(n, False) for n in range(7)] + [(1, True), (8, False), (9, False), (4, True), (2, True)],
    }[uneven]
    for cut in range(len(expected) + 1):
        loader = fl.Loader(pipe, **options)
        assert list(islice(loader, cut)) == expected[:cut]
        assert in_turn(ranks_of(pipe, 1, loader.state_dict(), **options)) == expected[cut:]
        loader = fl.Loader(pipe, **options)
        loader.advance(cut)
        assert in_turn(ranks_of(pipe, 1, loader.state_dict(), **options)) == expected[cut:] == list(loader)
    loader = fl.Loader(pipe, **options)
    run = iter(loader)
    next(run)
    loader.advance(len(expected))
    assert (loader.epoch, list(loader)) == (1, expected[1:])


@pytest.mark.parametrize("uneven", ["drop", "pad", "keep"])
def test_advancing_ranks_decodes_nothing(uneven):
    seen = []
    loader = fl.Loader(fl.items(range(16)).map(seen.append).batch(2), rank=1, world_size=2, lanes=4, uneven=uneven)
    loader.advance(3)
    assert (len(list(loader)), seen) == (1, [11, 15])


@pytest.mark.parametrize("uneven", ["pad", "keep"])
@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4), (1, 4), (2, 1), (2, 2)])
def test_any_cut_resumes_on_another_world_size(before, after, uneven):
    pipe = fl.items(range(43)).shuffle().shuffle(buffer_size=3).batch(2)
    whole = in_turn(ranks_of(pipe, 1, lanes=4, uneven=uneven))
    for steps in range(len(whole) // before):
        loaders = ranks_of(pipe, before, lanes=4, uneven=uneven)
        given = in_turn(loaders, steps) + in_turn(ranks_of(pipe, after, merged(loaders), uneven=uneven))
        assert given[: len(whole)] == whole
        assert all(padding for _, padding in given[len(whole) :])


def test_a_job_can_change_its_size_at_every_step():
    pipe = fl.items(range(48)).shuffle()
    given, state = [], None
    for world_size in [1, 4, 3, 6, 2, 12, 1, 3, 4, 12]:
        loaders = ranks_of(pipe, world_size, state, lanes=12)
        given += in_turn(loaders, 1)
        state = merged(loaders)
    assert given == list(pipe)


def test_drop_says_when_a_resume_in_mid_round_leaves_a_step_incomplete():
    pipe = fl.items(range(12))
    loaders = ranks_of(pipe, 2, lanes=4)
    assert in_turn(loaders, 1) == [0, 1]
    with pytest.warns(UserWarning, match="left 2 items out of epoch 0, because it was resumed in the middle"):
        assert in_turn(ranks_of(pipe, 4, merged(loaders))) == list(range(2, 10))


def test_drop_warns_only_of_more_than_a_round():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(fl.Loader(lopsided([4, 2]), lanes=2))) == 4
        assert len(list(fl.Loader(fl.items(range(7)), lanes=4))) == 4
    with pytest.warns(UserWarning, match="left at least 3 items out of epoch 0"):
        assert len(list(fl.Loader(lopsided([5, 2]), lanes=2))) == 4


def test_drop_warns_when_it_leaves_everything():
    with pytest.warns(UserWarning, match="left 3 items"):
        assert list(fl.Loader(fl.items("abc"), rank=0, world_size=4)) == []


def test_ranks_that_keep_everything_merge_wherever_each_stands():
    pipe = lopsided([5, 1, 3, 2])
    loaders = ranks_of(pipe, 4, uneven="keep")
    assert [list(islice(loader, n)) for loader, n in zip(loaders, [3, 9, 1, 0], strict=True)] == [
        [0, 4, 8],
        [1],
        [2],
        [],
    ]
    for world_size in (1, 2, 4):
        assert sorted(in_turn(ranks_of(pipe, world_size, merged(loaders), uneven="keep"))) == [3, 6, 7, 10, 12, 16]


def test_skips_and_their_journal_follow_the_lanes():
    broken = {3, 4}

    def read(n):
        if n in broken:
            raise OSError(n)
        return n

    pipe = fl.items(range(24)).map(read, on_error="skip").shuffle(buffer_size=4)
    whole = in_turn(ranks_of(pipe, 2, uneven="keep"))
    loaders = ranks_of(pipe, 2, uneven="keep")
    first = in_turn(loaders, 2)
    broken.clear()
    for world_size in (1, 2):
        resumed = ranks_of(pipe, world_size, merged(loaders), uneven="keep")
        assert first + in_turn(resumed) == whole
        assert merged(resumed)["skips"] == 2


def test_an_error_comes_after_the_complete_rounds_and_leaves_the_state_exact():
    loader = fl.Loader(fl.items(range(8)).filter(lambda n: 1 / (n - 5)), lanes=2)
    run = iter(loader)
    assert list(islice(run, 4)) == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        next(run)
    assert in_turn(ranks_of(fl.items(range(8)).filter(bool), 1, loader.state_dict())) == [4, 5, 6, 7]


def test_an_endless_pipe_needs_no_process_group():
    assert in_turn(ranks_of(fl.items(range(400)).filter(bool).cycle(), 2), 2) == [2, 1, 4, 3]


@pytest.mark.parametrize("uneven", ["drop", "pad"])
def test_an_empty_lane_of_an_endless_pipe_is_an_error(uneven):
    loader = fl.Loader(fl.items(range(400)).filter(lambda n: n % 2).cycle(), rank=0, world_size=2, uneven=uneven)
    with pytest.raises(fl.DataError, match="Lane 0 of 2 ended after 0 items"):
        next(iter(loader))


@pytest.mark.parametrize("promised", [2, 4])
def test_a_lane_that_breaks_its_promised_length_is_an_error(promised):
    pipe = fl.items(range(2)).flatmap(lambda n: [n] * 3, len_fn=lambda n: promised)
    with pytest.raises(fl.DataError):
        list(fl.Loader(pipe, rank=0, world_size=2))


def test_a_missing_process_group_is_an_error_before_anything_is_read():
    seen = []
    with pytest.raises(fl.FeedlineError, match=r"no process group(.|\n)*init_process_group"):
        next(iter(fl.Loader(fl.items(range(9)).filter(seen.append), rank=0, world_size=2)))
    assert seen == []
