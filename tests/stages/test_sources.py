import random

import numpy as np
import pytest

import feedline as fl
from tests.resuming import Counter, cut, rest


class Squares:
    def __init__(self):
        self.fetched = []

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.fetched.append(index)
        return index * index


def test_a_dataset_resumes_without_fetching_earlier_items():
    head, state = cut(fl.items(Squares()).shuffle().batch(10), 90)
    dataset = Squares()
    tail = rest(fl.items(dataset).shuffle().batch(10), state)
    assert len(dataset.fetched) == 100
    assert sorted(x for batch in head + tail for x in batch) == [index * index for index in range(1000)]


def test_a_huge_range_shuffles_and_skips_by_its_indices():
    first, second = fl.items(range(10**15)).shuffle().skip(10**14).header(2)
    assert first != second


def test_a_mapping_is_streamed_by_its_keys():
    pipe = fl.items({"a": 1, "b": 2})
    assert (list(pipe), len(pipe)) == (["a", "b"], 2)


def test_a_source_with_a_state_resumes_without_reading_again():
    _head, state = cut(fl.items(Counter(5000)).batch(1000), 4)
    source = Counter(5000)
    assert rest(fl.items(source).batch(1000), state) == [list(range(4000, 5000))]
    assert source.reads <= 2000


def test_resume_reread_ignores_the_state_of_a_source():
    _, state = cut(fl.items(Counter(10), resume="reread"), 7)
    source = Counter(10)
    assert (rest(fl.items(source, resume="reread"), state), source.reads) == ([7, 8, 9], 10)


def test_a_source_that_rewinds_at_its_end_is_not_repeated_after_the_last_short_batch():
    _, state = cut(fl.items(Counter(5)).batch(3), 2)
    assert rest(fl.items(Counter(5)).batch(3), state) == []


def test_a_stateful_source_starts_afresh_after_an_unfinished_pass_and_in_two_passes_at_once():
    pipe = fl.items(Counter(4))
    one = iter(pipe)
    assert [next(one), next(one)] == [0, 1]
    assert list(pipe) == [0, 1, 2, 3]
    assert list(one) == [2, 3]
    next(iter(pipe))
    assert list(pipe) == [0, 1, 2, 3]


class Wrapper:
    def __init__(self):
        self.inner = iter("abc")

    def __iter__(self):
        yield from self.inner


@pytest.mark.parametrize("make", [lambda: iter("abc"), lambda: (c for c in "abc"), Wrapper])
def test_a_one_shot_source_is_an_error_on_its_second_pass(make):
    pipe = fl.items(make())
    assert list(pipe) == ["a", "b", "c"]
    with pytest.raises(fl.FeedlineError, match="one-shot"):
        list(pipe)


def test_a_one_shot_source_is_an_error_after_a_peek():
    pipe = fl.items(iter("abc"))
    next(iter(pipe))
    with pytest.raises(fl.FeedlineError, match="one-shot"):
        list(pipe)


def test_an_iterator_that_rewinds_itself_serves_many_epochs():
    class Rewinding:
        def __iter__(self):
            self.left = [2, 1]
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    assert list(fl.items(Rewinding()).cycle(3)) == [1, 2] * 3


def test_a_source_is_told_the_epoch():
    class Epochal:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    loader = fl.Loader(fl.items(Epochal()))
    assert [list(loader), list(loader)] == [[0], [1]]


def test_a_generator_is_closed_with_the_run():
    closed = []

    def generate():
        try:
            yield from range(10)
        finally:
            closed.append(True)

    with iter(fl.items(generate).map(str)) as run:
        next(run)
    assert closed == [True]


def test_a_source_that_has_shrunk_cannot_be_resumed():
    _, state = cut(fl.items(lambda: iter(range(10))), 8)
    with pytest.raises(fl.StateError, match="ended"):
        rest(fl.items(lambda: iter(range(5))), state)


def test_seed_globals_makes_a_random_generator_function_repeat_and_leaves_the_trainer_alone():
    pipe = fl.items(lambda: ((random.random(), np.random.rand()) for _ in range(6)), seed_globals=True)
    before = random.getstate()
    head, state = cut(pipe, 2)
    assert head + rest(pipe, state) == list(pipe)
    assert len(set(pipe)) == 6
    assert random.getstate() == before


@pytest.mark.parametrize(
    ("data", "options", "advice"),
    [
        ({1}, {}, "sorted"),
        (3, {}, "sequence"),
        (iter([]), {"indexed": True}, "__len__"),
        ([], {"resume": "state"}, "state_dict"),
    ],
)
def test_an_unusable_source_is_refused_when_the_plan_is_built(data, options, advice):
    with pytest.raises(TypeError, match=advice):
        fl.items(data, **options)


def test_a_series_gives_its_values_in_order_whatever_its_labels():
    import pandas as pd

    assert list(fl.items(pd.Series(["a", "b", "c"], index=[2, 0, 1]))) == ["a", "b", "c"]


def test_a_closed_run_lets_go_of_the_sources_iterator():
    released = []

    class Connection:
        def __iter__(self):
            return self

        def __next__(self):
            return 0

        def __del__(self):
            released.append(True)

    pipe = fl.items(lambda: Connection())
    with iter(pipe) as run:
        next(run)
    assert released == [True]


def test_a_look_through_one_pipe_costs_another_over_the_same_source_no_record():
    source = Counter(4)
    assert list(fl.items(source).header(2)) == [0, 1]
    assert list(fl.items(source)) == [0, 1, 2, 3]


def test_two_pipes_over_one_source_do_not_move_each_other():
    source = Counter(6)
    train, validate = fl.items(source).skip(2), fl.items(source).header(2)
    assert [(x, list(validate)) for x in train] == [(x, [0, 1]) for x in range(2, 6)]


def test_a_hugging_face_stream_that_was_looked_at_is_read_from_its_start_in_every_lane():
    import datasets

    stream = datasets.Dataset.from_dict({"x": list(range(6))}).to_iterable_dataset()
    next(iter(stream))
    assert [row["x"] for row in fl.Loader(fl.items(stream), lanes=2)] == list(range(6))
