from dataclasses import dataclass

import numpy as np
import pytest

import feedline as fl
from feedline.core.buffers import size_of


@pytest.mark.parametrize("bad", [0, -1, True, 2.0, "3"])
def test_a_bad_limit_is_refused_and_the_message_names_none(bad):
    with pytest.raises((TypeError, ValueError), match=r"buffer_size.*None"):
        fl.BufferSpec(bad)
    with pytest.raises((TypeError, ValueError), match=r"max_bytes.*None"):
        fl.BufferSpec(5, max_bytes=bad)


@dataclass
class Sample:
    image: np.ndarray
    name: str


def test_size_counts_the_data_inside_containers():
    item = {"raw": b"12345", "parts": [Sample(np.zeros(10, np.float32), "abc"), (1, None)]}
    assert size_of(item) == 5 + 40 + 3 + 8 + 8
