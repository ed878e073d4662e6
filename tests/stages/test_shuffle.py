import json
from collections import Counter as Tally
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.resuming import Counter, Spy, cut, rest, streamed


@pytest.mark.parametrize("checkpoint", ["positions", "items"])
@pytest.mark.parametrize("size", [1, 2, 5, 12, 100, None, fl.BufferSpec(None, max_bytes=40), fl.BufferSpec(6, 30)])
def test_a_shuffle_resumes_at_every_cut_with_every_item_once(size, checkpoint):
    words = [(index, "x" * (index * 7 % 30 if index % 20 < 10 else 0)) for index in range(45)]
    assert sorted(check_pipe(streamed(words).shuffle(size, checkpoint=checkpoint), workers=0)) == words


def test_12_rows_saved_after_3_give_the_same_9():
    pipe = fl.items(range(12)).shuffle()
    assert rest(pipe, cut(pipe, 3)[1]) == list(pipe)[3:]


@pytest.mark.parametrize("size", [fl.DEFAULT_BUFFER, 3])
def test_every_order_of_an_input_that_fits_is_as_likely(size):
    loader = fl.Loader(fl.items("abc").shuffle(size).batch(3).map("".join))
    tally = Tally(order for _ in range(900) for order in loader)
    assert len(tally) == 6
    assert all(110 < times < 190 for times in tally.values())


@pytest.mark.parametrize("n", [65_537, 200_000])
def test_a_long_permutation_is_complete_and_well_mixed(n):
    order = np.array(list(fl.items(range(n)).shuffle()))
    assert np.array_equal(np.sort(order), np.arange(n))
    assert abs(np.corrcoef(order, np.arange(n))[0, 1]) < 0.02
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02


def test_the_order_depends_on_the_seed_the_epoch_and_the_cycle():
    pipe = fl.items(range(30)).shuffle().cycle(2).batch(30).map(tuple)
    loaders = [fl.Loader(pipe, seed=seed) for seed in (0, 1)]
    assert len({order for loader in loaders for _ in range(2) for order in loader}) == 8


def test_a_shuffles_own_seed_takes_the_place_of_the_loaders():
    pipe = fl.items(range(30)).shuffle(seed=5)
    assert list(fl.Loader(pipe, seed=1)) == list(fl.Loader(pipe, seed=2)) != list(fl.items(range(30)).shuffle(seed=6))


def test_no_item_is_held_for_over_4_buffers_and_the_mixing_stays_high():
    order = np.array(list(streamed(range(60_000)).shuffle(1000)))
    assert (np.arange(60_000) + 1000 - order).max() <= 4000
    assert order[5120:51_200].reshape(-1, 256).std(axis=1).mean() / 1000 >= 0.9


def test_a_limit_in_bytes_bounds_what_is_held():
    source = Spy()
    next(iter(streamed([b"x" * 100] * 500).map(source).shuffle(fl.BufferSpec(400, max_bytes=1000))))
    assert len(source.seen) == 10


@pytest.mark.parametrize(("shuffles", "bound"), [(1, 4.5), (2, 9)])
def test_a_restore_reads_a_few_buffers_however_far_the_run_had_come(shuffles, bound):
    def build(source):
        pipe = fl.items(source)
        for _ in range(shuffles):
            pipe = pipe.shuffle(2000)
        return pipe

    _, state = cut(build(Counter(50_000)), 30_000)
    source = Counter(50_000)
    loader = fl.Loader(build(source))
    loader.load_state_dict(state)
    assert list(islice(loader, 5)) == list(islice(build(Counter(50_000)), 30_000, 30_005))
    assert source.reads <= bound * 2000
    assert len(json.dumps(state)) < 4000


def test_a_restore_maps_only_the_items_that_were_held():
    spy = Spy()
    pipe = fl.items(range(9000)).map(spy).shuffle(500).batch(4000)
    _, state = cut(pipe, 1)
    spy.seen.clear()
    rest(pipe, state)
    assert len(spy.seen) <= 5001


@pytest.mark.parametrize("between", [lambda p: p, lambda p: p.threadpool_map(abs), lambda p: p.batch(2).prefetch(3)])
def test_an_input_that_does_not_repeat_is_an_error_that_says_what_to_do(between):
    def build(keep):
        return between(fl.items(range(2000)).filter(keep)).shuffle(50)

    _, state = cut(build(lambda x: x % 2), 100)
    with pytest.raises(fl.StateError, match='checkpoint="items"'):
        rest(build(lambda x: x % 3), state)


@pytest.mark.parametrize("after", [lambda pipe: pipe, lambda pipe: pipe.threadpool_map(abs, max_workers=2)])
def test_stored_items_serve_an_input_that_does_not_repeat(after):
    def build(keep):
        return after(fl.items(range(3000)).filter(keep).shuffle(50, checkpoint="items"))

    for count in range(400, 410):
        head, state = cut(build(lambda x: x % 2), count)
        stood_at = 2 * (count + 49)
        assert sorted(head + rest(build(lambda x: True), state)) == [*range(1, stood_at, 2), *range(stood_at, 3000)]


def test_stored_items_are_saved_as_they_were_before_a_later_stage_changed_them():
    def double(row):
        row["x"] *= 2
        return row

    pipe = fl.items(lambda: ({"x": x} for x in range(30))).shuffle(8, checkpoint="items").map(double).prefetch(30)
    assert sorted(row["x"] for row in check_pipe(pipe, workers=0)) == list(range(0, 60, 2))


def test_another_buffer_size_is_an_error_that_names_both():
    _, state = cut(streamed(range(30)).shuffle(8), 3)
    with pytest.raises(fl.StateError, match=r"shuffle.*buffer_size=9.*buffer_size=8"):
        fl.Loader(streamed(range(30)).shuffle(9)).load_state_dict(state)


def test_losing_the_index_of_a_long_source_earns_a_warning(recwarn):
    lost = fl.items(range(20_000)).filter(bool).map(str)
    with pytest.warns(UserWarning, match=r"filter\(bool\) loses"):
        lost.shuffle()
    lost.shuffle(buffer_size=10_000)
    fl.items(range(20_000)).shuffle().filter(bool).shuffle()
    assert not recwarn


def test_an_endless_pipe_cannot_be_shuffled_whole():
    with pytest.raises(ValueError, match="endless"):
        fl.items("ab").cycle().shuffle(None)
