from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.core import seeds
from feedline.testing import check_pipe
from tests.resuming import cut, rest
from tests.stages.reads import Reads


def plain(rows):
    return [{name: array.tolist() for name, array in row.items()} for row in rows]


def segments(row):
    """The sequences in a row, after checking its ids and positions."""
    runs = [(id, len(list(run))) for id, run in groupby(row["segment_ids"].tolist())]
    sizes = [size for id, size in runs if id]
    assert [id for id, _ in runs] in (list(range(1, len(sizes) + 1)), [*range(1, len(sizes) + 1), 0])
    assert row["positions"][: sum(sizes)].tolist() == [at for size in sizes for at in range(size)]
    return [part.tolist() for part in np.split(row["tokens"], np.cumsum(sizes))[:-1]]


def numbered(lengths):
    return [[100 * n + at + 1 for at in range(length)] for n, length in enumerate(lengths)]


def tokens(row):
    return row["tokens"][row["segment_ids"] > 0].tolist()


@settings(max_examples=60)
@given(st.lists(st.integers(0, 20), max_size=12), st.integers(1, 8), st.sampled_from([None, -1]), st.integers(0, 9))
def test_by_default_rows_are_the_sequences_end_to_end(lengths, length, end, after):
    sequences = numbered(lengths)
    pipe = fl.items(sequences).pack(length, end_token=end, pad=-7)
    stream = [token for sequence in sequences for token in sequence + [end] * (end is not None)]
    rows = list(pipe)
    assert [token for row in rows for token in row["tokens"]] == stream + [-7] * (-len(stream) % length)
    assert [token for row in rows for part in segments(row) for token in part] == stream
    before, state = cut(pipe, min(after, len(rows)))
    assert plain(before + rest(pipe, state)) == plain(rows)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 10), max_size=40), st.sampled_from([1, 2, 5, None]), st.integers(0, 9))
def test_without_split_each_sequence_is_whole_in_one_row(lengths, buffer_size, after):
    pipe = fl.items(numbered(lengths)).pack(10, split=False, buffer_size=buffer_size)
    rows = list(pipe)
    assert sorted(part for row in rows for part in segments(row)) == [each for each in numbered(lengths) if each]
    assert all(array.shape == (10,) for row in rows for array in row.values())
    before, state = cut(pipe, min(after, len(rows)))
    assert plain(before + rest(pipe, state)) == plain(rows)


@pytest.mark.parametrize("split", [True, False])
def test_packing_resumes_and_splits_into_lanes(split):
    pipe = fl.items(numbered([3, 7, 1, 0, 8, 2, 2, 5, 6, 4])).pack(8, split=split, buffer_size=3)
    check_pipe(pipe.shuffle(2), workers=0, lanes=2, records=tokens)


def test_each_field_keeps_its_type_and_has_its_own_end_and_pad():
    items = [{"ids": np.array([5, 6], np.uint16), "labels": [5, 6], "weights": np.full((2, 1), 0.5, np.float32)}]
    [row] = fl.items(items).pack(4, end_token={"ids": 9, "labels": 9, "weights": 1}, pad={"labels": -100})
    assert plain([row]) == [
        {
            "ids": [5, 6, 9, 0],
            "labels": [5, 6, 9, -100],
            "weights": [[0.5], [0.5], [1], [0]],
            "segment_ids": [1, 1, 1, 0],
            "positions": [0, 1, 2, 0],
        }
    ]
    assert [array.dtype for array in row.values()] == [np.uint16, np.int64, np.float32, np.int32, np.int32]


def test_a_sequence_longer_than_a_row_is_an_error_unless_it_may_be_truncated_or_dropped():
    def packed(**options):
        return [tokens(row) for row in fl.items([[1], [2, 3, 4]]).pack(3, split=False, end_token=9, **options)]

    with pytest.raises(fl.DataError, match="cannot fit item 1, of 4 tokens with its end token"):
        packed()
    assert packed(too_long="truncate") == [[1, 9], [2, 3, 9]]
    assert packed(too_long="drop") == [[1, 9]]


@pytest.mark.parametrize(
    ("items", "options", "text"),
    [
        (["text"], {}, "Tokenize text first"),
        ([{"ids": [1], "id": 7}], {}, "'id' is 7"),
        ([{"ids": [1], "labels": [1, 2]}], {}, "must have one length"),
        ([{"ids": [1]}, {"labels": [1]}], {}, "the same fields"),
        ([{"positions": [1]}], {}, "which the item has already"),
        ([{"ids": [1], "labels": [1]}], {"end_token": {"ids": 0}}, "end_token names the fields"),
        ([{"ids": [1]}], {"pad": {"lables": 0}}, "pad names the fields"),
        ([np.ones(9, np.uint16)], {"pad": -100}, "pad=-100 does not fit 'tokens', which is uint16"),
        ([b"bytes"], {"end_token": 256}, "end_token=256 does not fit"),
        ([], {"pad": None}, "pad must be a number"),
        ([], {"too_long": "drop"}, "Pass split=False"),
    ],
)
def test_what_cannot_be_packed_is_an_error_by_the_first_row(items, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        next(iter(fl.items(items).pack(4, **options)))


def test_whole_sequences_waste_under_two_percent_and_a_restore_stays_short():
    source, ones = Reads(), np.ones(1024, np.int8)
    pipe = fl.items(range(12_000)).filter(source).map(lambda n: ones[: seeds.draw(0, n) % 1024 + 1])
    pipe = pipe.pack(2048, split=False, buffer_size=1000)
    rows, state = cut(pipe, 2600)
    assert np.mean([row["tokens"].mean() for row in rows]) >= 0.98
    with fl.Loader(pipe) as loader:
        loader.load_state_dict(state)
        source.reads = 0
        next(iter(loader))
    assert source.reads <= 4500


def test_one_end_token_and_one_pad_go_only_where_a_token_belongs():
    item = {"input_ids": [5, 6], "attention_mask": [1, 1], "labels": [-100, 6]}
    [row] = plain(fl.items([item]).pack(4, end_token=99, pad=7))
    assert (row["input_ids"], row["attention_mask"], row["labels"]) == ([5, 6, 99, 7], [1, 1, 1, 0], [-100, 6, 99, 7])
    [row] = plain(fl.items([{"x": [5], "y": [6], "loss_mask": [1]}]).pack(2, pad=-1))
    assert (row["x"], row["y"], row["loss_mask"]) == ([5, -1], [6, -1], [1, 0])


def test_one_end_token_is_refused_for_a_field_of_unknown_meaning():
    with pytest.raises(ValueError, match=r"field 'weights'.\n.*end_token=\{'input_ids': 99, 'weights': \.\.\.\}"):
        list(fl.items([{"input_ids": [5, 6], "weights": [0.5, 1.0]}]).pack(4, end_token=99))


DOCUMENTS = [{"ids": [1, 2, 3], "url": "a", "score": 1}, {"ids": [4, 5], "url": "b", "score": 2}]


def test_kept_fields_have_one_value_for_each_segment():
    rows = fl.items(DOCUMENTS).pack(4, keep=["url", "score"])
    assert [(row["url"], row["score"]) for row in rows] == [(["a", "b"], [1, 2]), (["b"], [2])]
    for batch in *rows.batch(2).collate(), *rows.batch(2).collate(pad=0):
        assert (batch["url"], batch["score"]) == ([["a", "b"], ["b"]], [[1, 2], [2]])
    whole = fl.items(DOCUMENTS).pack(2, split=False, too_long="truncate", keep=["url", "score"])
    assert [(row["ids"].tolist(), row["url"]) for row in whole] == [([1, 2], ["a"]), ([4, 5], ["b"])]


def test_a_field_that_is_not_kept_or_not_there_is_named():
    with pytest.raises(TypeError, match=r"keep=\['score'\]"):
        list(fl.items(DOCUMENTS).pack(4, keep="url"))
    with pytest.raises(KeyError, match="keep names the field 'uri'"):
        list(fl.items(DOCUMENTS).pack(4, keep="uri"))


@pytest.mark.parametrize("options", [{}, {"end_token": 9, "pad": 8}, {"split": False, "too_long": "drop"}])
@pytest.mark.parametrize("collating", [{}, {"dtype": "int64"}])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.arange(n % 11, dtype=np.uint16),
        lambda n: np.arange(n % 11, dtype=np.int32 if n == 20 else np.int16),
        lambda n: np.full((n % 11, 2), n, np.float32),
        lambda n: np.arange(2 * (n % 11))[:: 2 if n % 5 else -2],
        lambda n: np.arange(2 * (n % 11)).reshape(2, -1).T,
        lambda n: np.arange(n % 11, dtype=">i4"),
        lambda n: {"input_ids": [n] * (n % 11), "attention_mask": np.ones(n % 11, bool)},
    ],
)
def test_batches_that_are_joined_at_once_equal_stacked_rows(make, collating, options):
    batches = fl.items(range(40)).map(make).pack(8, **options).batch(3)
    at_once, stacked = list(batches.collate(**collating)), list(batches.map(list).collate(**collating))
    assert plain(at_once) == plain(stacked)
    for one, other in zip(at_once, stacked, strict=True):
        assert [(name, array.dtype) for name, array in one.items()] == [(name, a.dtype) for name, a in other.items()]


def test_a_source_may_reuse_an_array_that_fills_whole_rows():
    def reusing():
        array = np.zeros(4, int)
        for n in range(3):
            array[:] = n
            yield array

    [batch] = fl.items(reusing).pack(2).batch(6).collate()
    assert batch["tokens"][:, 0].tolist() == [0, 0, 1, 1, 2, 2]
