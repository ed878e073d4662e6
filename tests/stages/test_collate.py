from dataclasses import dataclass

import numpy as np
import pytest

import feedline as fl


def collated(items, **options):
    (batch,) = fl.items(items).batch(len(items)).collate(**options)
    return batch


@dataclass(frozen=True)
class Sample:
    image: np.ndarray
    meta: dict


def test_nested_items_keep_their_structure():
    batch = collated(
        [(Sample(np.full((2, 3), n, np.uint8), {"name": f"n{n}", "w": n / 2, "ok": True}), n) for n in (1, 2)]
    )
    sample, labels = batch
    assert (type(batch), type(sample), sample.image.shape, sample.image.dtype) == (tuple, Sample, (2, 2, 3), np.uint8)
    assert (sample.meta["name"], sample.meta["w"].tolist(), sample.meta["ok"].dtype) == (["n1", "n2"], [0.5, 1], bool)
    assert (labels.tolist(), labels.dtype) == ([1, 2], np.int64)


def test_a_list_of_numbers_is_an_array_and_a_mixed_list_is_fields():
    assert collated([[1, 2], [3, 4]]).tolist() == [[1, 2], [3, 4]]
    numbers, names = collated([[1, "a"], [2, "b"]])
    assert (numbers.tolist(), names) == ([1, 2], ["a", "b"])


def test_each_field_is_padded_with_its_own_value_and_gives_its_lengths():
    rows = [{"ids": [5, 6, 7], "labels": [1, 1, 1], "y": 0}, {"ids": [], "labels": [2], "y": 1}]
    batch, lengths = collated(rows, pad={"ids": 0, "labels": -100}, lengths=True)
    assert (batch["ids"].tolist(), batch["ids"].dtype) == ([[5, 6, 7], [0, 0, 0]], np.int64)
    assert batch["labels"].tolist() == [[1, 1, 1], [2, -100, -100]]
    assert {name: value.tolist() for name, value in lengths.items()} == {"ids": [3, 0], "labels": [3, 1]}


def test_padding_fills_every_axis():
    (batch,) = collated([(np.ones((1, 2)),), (np.ones((2, 1)),)], pad=(9,))
    assert batch.tolist() == [[[1, 1], [9, 9]], [[1, 9], [1, 9]]]


def test_integers_past_64_bits_are_never_rounded():
    assert collated([2**63, -1]) == [2**63, -1]


def test_tensors_come_where_items_hold_them_or_on_request():
    import torch

    tensors, labels = collated([(torch.ones(n, dtype=torch.bfloat16), n) for n in (1, 2)], pad=0)
    assert (tensors.dtype, tensors.tolist(), labels.dtype) == (torch.bfloat16, [[1, 0], [1, 1]], torch.int64)
    assert torch.equal(collated([np.arange(2)] * 2, to="torch"), torch.tensor([[0, 1], [0, 1]]))
    assert type(collated([torch.ones(2)], to="numpy")) is np.ndarray


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([{"a": [1]}, {"a": [1, 2]}], {}, r"item\['a'\] has the shapes \(1,\) and \(2,\)"),
        ([{"a": 1}, {"a": 1, "b": 2}], {}, r"\['a', 'b'\] in item 1"),
        ([{"a": 1}, {"a": None}], {}, "mixes NoneType and int"),
        ([{"a": [1]}], {"pad": {"b": 0}}, r"pad names \['b'\]"),
        ([np.ones(1, np.uint8)], {"pad": -100}, "does not fit"),
    ],
)
def test_items_that_do_not_match_are_an_error_that_names_the_field(items, options, message):
    with pytest.raises(ValueError, match=message):
        collated(items, **options)


def test_collate_without_batch_says_so():
    with pytest.raises(TypeError, match="batch"):
        list(fl.items([{"a": 1}]).collate())
