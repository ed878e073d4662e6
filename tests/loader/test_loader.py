import json
import os
from itertools import islice

import pytest

import feedline as fl
from tests.resuming import Spy, cut, rest, streamed

SHUFFLED = fl.items(range(100)).shuffle()


def epochs(count, pipe=SHUFFLED, **options):
    loader = fl.Loader(pipe, **options)
    return [list(loader) for _ in range(count)]


def test_two_epochs_a_save_and_two_more_are_four_full_epochs_each_in_its_own_order():
    loader, resumed = fl.Loader(SHUFFLED), fl.Loader(SHUFFLED)
    first = [list(loader), list(loader)]
    resumed.load_state_dict(loader.state_dict())
    four = first + [list(resumed) for _ in range(resumed.epoch, 4)]
    assert four == epochs(4)
    assert len(set(map(tuple, four))) == 4
    assert all(sorted(epoch) == list(range(100)) for epoch in four)


def test_50_rows_in_batches_of_4_on_4_workers_resume_at_every_cut():
    pipe = fl.items(range(50)).map(abs).batch(4)
    expected = [list(range(50))[start : start + 4] for start in range(0, 50, 4)]
    with fl.Loader(pipe, workers=4) as loader:
        saves = [loader.state_dict()] + [loader.state_dict() for _ in loader]
        assert len(saves) == len(loader) + 1 == 14
        for done, state in enumerate(saves):
            loader.load_state_dict(json.loads(json.dumps(state)))
            assert list(loader) == expected[done:]


def test_50_rows_in_batches_of_8_are_7_batches_from_workers_that_persist():
    with fl.Loader(fl.items(range(50)).map(lambda _: os.getpid()).batch(8), workers=4) as loader:
        passes = [list(loader) for _ in range(3)]
        assert [len(loader), *map(len, passes)] == [7] * 4
    pids = {pid for batches in passes for batch in batches for pid in batch}
    assert len(pids) <= 4
    assert os.getpid() not in pids


def test_an_inline_map_stays_in_the_calling_process():
    with fl.Loader(fl.items([0]).map(abs).map(lambda _: os.getpid(), inline=True), workers=1) as loader:
        assert list(loader) == [os.getpid()]


def test_a_loaded_state_applies_to_the_next_pass_only():
    loader = fl.Loader(SHUFFLED)
    loader.load_state_dict(cut(SHUFFLED, 30)[1])
    assert [list(loader), list(loader)] == [epochs(1)[0][30:], epochs(2)[1]]


def test_set_epoch_keeps_a_loaded_position_only_in_its_own_epoch():
    loader = fl.Loader(SHUFFLED)
    for epoch, expected in (0, epochs(1)[0][30:]), (2, epochs(3)[2]):
        loader.load_state_dict(cut(SHUFFLED, 30)[1])
        loader.set_epoch(epoch)
        assert list(loader) == expected


def test_a_new_pass_starts_the_next_epoch_and_closes_an_unfinished_one():
    loader = fl.Loader(SHUFFLED)
    unfinished = iter(loader)
    next(unfinished)
    assert (loader.epoch, list(loader), loader.epoch) == (0, epochs(2)[1], 2)
    with pytest.raises(fl.FeedlineError, match="closed"):
        next(unfinished)


def test_a_state_brings_its_seed_unless_another_was_asked_for():
    head, state = cut(SHUFFLED, 30, seed=7)
    assert head + rest(SHUFFLED, state) == epochs(1, seed=7)[0]
    with pytest.raises(fl.StateError, match=r"seed=8.*seed=7"):
        rest(SHUFFLED, state, seed=8)


def test_a_list_that_has_grown_is_read_whole_in_the_next_epoch():
    data = [1]
    loader = fl.Loader(fl.items(data))
    assert list(loader) == [1]
    data.append(2)
    assert list(loader) == [1, 2]


def test_advance_passes_over_batches_without_decoding_them():
    spy = Spy()
    loader = fl.Loader(streamed(range(20)).shuffle(5).map(spy).batch(4), prefetch=2)
    loader.advance(3)
    assert spy.seen == []
    assert list(loader) == list(streamed(range(20)).shuffle(5).batch(4))[3:]
    assert len(spy.seen) == 8


@pytest.mark.parametrize("first", [lambda pipe: pipe, lambda pipe: pipe.filter(bool)])
def test_advance_gets_workers_past_an_item_that_would_kill_them(first):
    pipe = first(fl.items(range(1, 13))).map(lambda x: os._exit(1) if x == 2 else x).batch(4)
    with fl.Loader(pipe, workers=1) as loader:
        loader.advance(2)
        assert (list(loader), loader.stats()["worker_restarts"]) == ([[9, 10, 11, 12]], 0)


@pytest.mark.parametrize("options", [{}, {"prefetch": 3}, {"workers": 1}])
def test_advance_moves_a_pass_that_is_under_way(options):
    with fl.Loader(fl.items(range(200)).map(abs), **options) as loader:
        run = iter(loader)
        assert list(islice(run, 20)) == list(range(20))
        loader.advance(150)
        assert rest(fl.items(range(200)), loader.state_dict()) == list(run) == list(range(170, 200))


def test_advance_goes_on_from_a_broken_off_pass_and_into_later_epochs():
    loader = fl.Loader(SHUFFLED)
    next(iter(loader))
    loader.advance(229)
    assert (loader.epoch, list(loader)) == (2, epochs(3)[2][30:])


def test_advance_over_an_empty_pipe_is_an_error_and_not_a_hang():
    with pytest.raises(ValueError, match="empty"):
        fl.Loader(fl.items([])).advance(1)


def test_a_timeout_that_could_never_apply_earns_a_warning():
    with pytest.warns(UserWarning, match="no effect"):
        fl.Loader(SHUFFLED, timeout=2)


@pytest.mark.parametrize(
    "options", [{"workers": -1}, {"workers": 1.5}, {"seed": "a"}, {"prefetch": -1}, {"timeout": 0}]
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fl.Loader(SHUFFLED, **options)


def test_a_dataset_in_place_of_a_pipe_says_how_to_wrap_it():
    with pytest.raises(TypeError, match="items"):
        fl.Loader([1, 2])


def test_advance_past_the_end_of_a_pass_that_is_under_way_ends_it():
    loader = fl.Loader(SHUFFLED)
    run = iter(loader)
    assert len(list(islice(run, 50))) == 50
    loader.advance(60)
    assert (list(run), list(loader)) == ([], epochs(2)[1][10:])


def test_a_loaded_position_outlives_passes_that_were_never_read():
    loader = fl.Loader(SHUFFLED)
    loader.load_state_dict(cut(SHUFFLED, 30)[1])
    iter(loader)
    assert list(loader) == epochs(1)[0][30:]


def test_leaving_out_the_rest_of_a_failed_epoch_earns_a_warning():
    loader = fl.Loader(fl.items([1, 0]).map(lambda x: 1 / x))
    with pytest.raises(ZeroDivisionError):
        list(loader)
    with pytest.warns(UserWarning, match="Epoch 0 failed after 1 items"):
        iter(loader)
