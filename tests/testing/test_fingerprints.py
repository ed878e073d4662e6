import itertools
from collections import namedtuple
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
import torch

from feedline.testing.fingerprints import fingerprint

Point = namedtuple("Point", "x y")


@dataclass
class Sample:
    image: object


class Plain:
    def __init__(self, value):
        self.value = value


def all_different():
    return [
        *(1, 1.0, True, "1", b"1", bytearray(b"1"), None, float("nan"), Fraction(1, 2), Fraction(1, 3), abs, len),
        *([1, 2], [2, 1], (1, 2), Point(1, 2), {1, 2}, {1: 2}, {2: 1}, {"a": [np.zeros(2)]}, {"a": [np.ones(2)]}),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros(4, np.int64), np.array([np.nan]), np.float32(1), np.zeros(0)),
        *(np.array([[1], "a"], dtype=object), np.array([[2], "a"], dtype=object)),
        *(torch.zeros(4), torch.ones(4), torch.zeros(2, 2), torch.zeros(4, dtype=torch.bfloat16), torch.tensor(1)),
        *(torch.zeros(0), torch.arange(6).reshape(2, 3).T, torch.arange(6).reshape(3, 2), torch.tensor([True])),
        *(Sample(np.zeros(2)), Sample(np.ones(2)), Plain(np.zeros(2)), Plain(np.ones(2))),
    ]


def test_items_that_were_built_alike_are_equal():
    assert list(map(fingerprint, all_different())) == list(map(fingerprint, all_different()))


def test_items_that_differ_in_type_shape_or_content_are_not():
    assert [(a, b) for a, b in itertools.combinations(all_different(), 2) if fingerprint(a) == fingerprint(b)] == []


def test_a_fingerprint_does_not_follow_later_changes():
    item = {"a": np.zeros(2)}
    before = fingerprint(item)
    item["a"] += 1
    assert before == fingerprint({"a": np.zeros(2)})


def test_an_item_that_cannot_be_compared_is_refused():
    with pytest.raises(TypeError, match="cannot compare items that hold a generator"):
        fingerprint([(x for x in "a")])
