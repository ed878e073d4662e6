import json
import random

import numpy as np
import pytest

from feedline.core.portable import pack, unpack


def through_json(value):
    return unpack(json.loads(json.dumps(pack(value), allow_nan=False)))


@pytest.mark.parametrize(
    "value",
    [(1, [2, (3,)]), {1: "a", (2, 3): b"\xff"}, {"__feedline__": 1}, {4, 5}, float("inf"), 2**80, random.getstate()],
    ids=["tuples", "keys", "tag", "set", "infinity", "big", "generator"],
)
def test_a_value_comes_back_from_json_as_it_went_in(value):
    assert through_json(value) == value


def test_arrays_keep_their_type_and_shape():
    array, scalar = through_json([np.arange(6, dtype=np.int16).reshape(2, 3).T, np.float32(0.5)])
    assert (array.dtype, array.tolist(), array.flags.writeable) == (np.int16, [[0, 3], [1, 4], [2, 5]], True)
    assert (type(scalar), scalar) == (np.float32, 0.5)
