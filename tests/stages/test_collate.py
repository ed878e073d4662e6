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


def chat(turns, word="hi"):
    return [{"role": "user", "content": f"{word} {n}"} for n in range(turns)]


@pytest.mark.parametrize(
    "values",
    [
        [chat(2), chat(4)],
        [chat(2, "a"), chat(2, "b")],
        [[], chat(1)],
        [[{"box": [1, 2]}], [{"box": [3, 4]}]],
        [[("a", 1)], [("b", 2)]],
        [[["a"], ["b"]], [["c"], ["d"]]],
        [[1, "x", 3], [4, "y", 6]],
        [[1, None, 3], [4, 5, 6]],
        [[1, 2], ["a", "b"]],
        [[2**63, -1], [1, 2]],
        [[2**53 + 1, 0.5], [1, 2]],
        [2**53 + 1, 0.5],
    ],
)
@pytest.mark.parametrize("options", [{}, {"pad": 0}])
def test_values_that_no_array_can_hold_stay_one_for_each_row(values, options):
    rows = [{"field": value, "y": 1} for value in values]
    assert collated(rows, **options)["field"] == values
    assert list(fl.items(rows).batch(2).collate(**options).unbatch()) == rows


def test_conversations_that_are_whole_items_stay_apart():
    assert collated([chat(2, "a"), chat(2, "b")]) == [chat(2, "a"), chat(2, "b")]


@pytest.mark.parametrize("other", [np.array([-1]), np.array(["x"]), np.array([0.5])])
def test_arrays_are_not_brought_to_a_type_that_changes_them(other):
    large = np.array([2**63 + 1], np.uint64)
    assert [array.tolist() for array in collated([large, other])] == [[2**63 + 1], other.tolist()]


def test_lists_of_arrays_are_fields_unless_they_are_named_in_as_lists():
    views = collated([{"views": [np.full(3, n), np.full(3, -n)]} for n in (1, 2)])["views"]
    assert [view[:, 0].tolist() for view in views] == [[1, 2], [-1, -2]]
    ragged = [{"images": [np.ones(2)] * n} for n in (1, 2)]
    with pytest.warns(UserWarning, match=r"as_lists=\['images'\]"):
        assert list(map(len, collated(ragged)["images"])) == [1, 2]
    assert list(map(len, collated(ragged, as_lists=["images"])["images"])) == [1, 2]
    assert collated([list(np.arange(2))] * 3).shape == (3, 2)


def test_lengths_are_those_of_the_axis_that_varies_or_is_named():
    batch, lengths = collated([np.ones((80, 100)), np.ones((80, 250))], pad=0, lengths=True)
    assert (batch.shape, lengths.tolist()) == ((2, 80, 250), [100, 250])
    rows = [{"mel": np.ones((80, 100)), "ids": [1]}]
    _, lengths = collated(rows, pad=0, lengths=True, pad_axis=-1)
    assert (lengths["mel"].tolist(), lengths["ids"].tolist()) == ([100], [1])
    with pytest.warns(UserWarning, match=r"item\['mel'\].*pad_axis="):
        collated(rows, pad=0, lengths=True)
    with pytest.raises(ValueError, match="pad_axis=0 does not make equal"):
        collated([np.ones((80, 100)), np.ones((80, 250))], pad=0, pad_axis=0)


def test_dtype_casts_before_padding_and_never_changes_an_integer():
    import torch

    rows = [{"ids": np.arange(n, dtype=np.uint16), "weight": 0.5, "ok": True, "name": "a"} for n in (1, 2)]
    batch = collated(rows, pad=-100, dtype="int64")
    assert (batch["ids"].tolist(), batch["ids"].dtype) == ([[0, -100], [0, 1]], np.int64)
    assert (batch["weight"].tolist(), batch["ok"].dtype, batch["name"]) == ([0.5, 0.5], bool, ["a", "a"])
    batch = collated(rows, pad=0, dtype={"ids": torch.long, "weight": torch.bfloat16})
    assert (torch.nn.Embedding(2, 3)(batch["ids"]).shape, batch["weight"].dtype) == ((2, 2, 3), torch.bfloat16)
    assert collated([torch.ones(2, dtype=torch.uint8)], dtype="float32").dtype == torch.float32
    for items, dtype in [([[70_000]], "uint16"), ([torch.tensor([-1])], "uint8"), ([{"w": 0.5}], {"w": "int64"})]:
        with pytest.raises(ValueError, match="cannot hold"):
            collated(items, dtype=dtype)
    with pytest.raises(TypeError, match="type of numbers"):
        fl.items([]).collate(dtype=str)


def test_a_pad_token_does_not_go_into_the_mask_beside_it():
    rows = [{"input_ids": [5] * n, "attention_mask": [1] * n, "token_type_ids": [1] * n} for n in (2, 1)]
    (batch,) = fl.items(rows).batch(2).collate(pad=99)
    assert [field[1].tolist() for field in batch.values()] == [[5, 99], [1, 0], [1, 0]]
    (batch,) = fl.items([{"mask": [3] * n} for n in (2, 1)]).batch(2).collate(pad=255)
    assert batch["mask"].tolist() == [[3, 3], [3, 255]]
