import random
import traceback
from collections import namedtuple

import numpy as np
import pytest

import feedline as fl
from tests.resuming import cut, rest, streamed

Point = namedtuple("Point", "x y")


def total(*values):
    return sum(values)


@pytest.mark.parametrize("method", ["map", "threadpool_map"])
@pytest.mark.parametrize(
    ("item", "input_col", "output_col", "expected"),
    [
        ((1, 2, 4), [0, 2], None, (5, 2)),
        ((1, 2, 4), [2, 0], None, (2, 5)),
        ((1, 2, 4), [-1, 0], 1, (1, 5, 4)),
        ([1, 2], [0, 1], -1, [1, 2, 3]),
        ({"a": 1, "b": 2}, ["a", "b"], None, {"a": 3}),
        ({"a": 1}, "a", "b", {"a": 1, "b": 1}),
        (Point(1, 2), [0, 1], 0, Point(3, 2)),
    ],
)
def test_columns_pick_the_arguments_and_place_the_result(method, item, input_col, output_col, expected):
    before = repr(item)
    (result,) = getattr(fl.items([item]), method)(total, input_col, output_col)
    assert (result, type(result), repr(item)) == (expected, type(expected), before)


def test_a_filter_takes_columns():
    assert list(fl.items([(1, 2), (2, 1)]).filter(lambda a, b: a < b, [0, 1])) == [(1, 2)]


def test_a_missing_column_names_the_keys_that_are_there():
    with pytest.raises(KeyError) as caught:
        list(fl.items([{"text": 1}]).map(str, "txt"))
    assert "['text']" in caught.value.__notes__[0]


def test_bad_arguments_are_refused_when_the_plan_is_built():
    async def fetch(x):
        return x

    pipe = fl.items([1])
    with pytest.raises(ValueError, match="needs input_col"):
        pipe.map(str, output_col=0)
    with pytest.raises(TypeError, match="callable"):
        pipe.map(None)
    with pytest.raises(TypeError, match="async_map"):
        pipe.map(fetch)
    with pytest.raises(ValueError, match="on_error"):
        pipe.map(str, on_error="ignore")


def explode(x):
    if x == 5:
        raise ZeroDivisionError("five")
    return x + 1


@pytest.mark.parametrize("method", ["map", "filter", "threadpool_map"])
def test_an_error_keeps_its_type_and_names_the_stage_and_the_item(method):
    run = iter(getattr(fl.items(range(10)), method)(explode))
    assert len([next(run) for _ in range(5)]) == 5
    with pytest.raises(ZeroDivisionError) as caught:
        next(run)
    assert caught.value.__notes__[-1] == f"In {method}(explode), on item 5."
    assert "in explode" in "".join(traceback.format_exception(caught.value))


def test_an_error_names_the_file_and_key_of_a_sample_that_was_shuffled():
    samples = streamed([{"__url__": "a.tar", "__key__": "007"}]).shuffle(buffer_size=2)
    with pytest.raises(KeyError) as caught:
        list(samples.map(lambda sample: sample["jpg"]))
    assert "(a.tar, 007)" in caught.value.__notes__[-1]


@pytest.mark.parametrize("method", ["map", "filter", "flatmap", "threadpool_map"])
def test_stop_iteration_from_a_function_is_an_error_and_not_a_short_epoch(method):
    def stop(x):
        if x == 5:
            raise StopIteration
        return [x]

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(getattr(fl.items(range(10)), method)(stop))


def draw(_, rng):
    return int(rng.integers(2**62))


def test_no_draw_repeats_between_items_epochs_or_stages_and_a_rerun_repeats_them_all():
    pipe = fl.items(range(50)).random_map(draw).random_map(lambda first, rng: (first, draw(0, rng)))

    def two_epochs(**options):
        with fl.Loader(pipe, seed=3, **options) as loader:
            return [value for _ in range(2) for pair in loader for value in pair]

    assert len(set(two_epochs())) == 200
    assert two_epochs(workers=4) == two_epochs()


def test_an_item_draws_the_same_whichever_others_are_dropped_or_moved():
    def tagged(pipe):
        return pipe.random_map(lambda x, rng: (x, draw(x, rng)))

    whole = dict(tagged(fl.items(range(20))))
    assert dict(tagged(fl.items(range(20))).shuffle()) == whole
    assert dict(tagged(fl.items(range(20)).filter(lambda x: x % 2).prefetch(3))) == {
        x: whole[x] for x in range(1, 20, 2)
    }


def test_seed_globals_repeats_the_draws_and_leaves_the_trainers_generators():
    pipe = streamed(range(8)).map(lambda _: (random.random(), np.random.rand()), seed_globals=True)
    before = random.getstate(), np.random.get_state()[1].tolist()
    head, state = cut(pipe, 3)
    assert head + rest(pipe, state, workers=1) == list(pipe)
    assert len(set(pipe)) == 8
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_seed_globals_is_refused_on_a_thread_of_the_trainer():
    pipe = fl.items(range(3)).map(abs, seed_globals=True)
    with pytest.raises(ValueError, match="prefetching thread"):
        iter(pipe.prefetch(2))
    with pytest.raises(ValueError, match="prefetching thread"):
        fl.Loader(pipe, prefetch=2)


def test_per_worker_is_built_once_and_its_failure_is_not_skipped():
    built = []
    assert list(fl.items([1, 2]).map(fl.per_worker(lambda: built.append(1) or str))) == ["1", "2"]
    assert built == [1]
    with pytest.raises(ZeroDivisionError):
        list(fl.items([1]).map(fl.per_worker(lambda: 1 / 0), on_error="skip"))
