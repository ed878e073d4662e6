"""Users' values in a checkpoint, in a form that comes back from JSON as it went in.

JSON alone would turn a tuple into a list and an integer key into a string, and would refuse bytes and arrays. Objects
of any other kind stay in the state as they are, and make it only as serialisable as they are.
"""

import base64
import copy
import math
import os
import sys
from typing import Any

_TAG = "__feedline__"
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}


def pack(value: Any) -> Any:
    """A copy of `value` that shares nothing mutable with it."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {_TAG: "float", "value": repr(value)}
    if kind is list:
        return [pack(part) for part in value]
    if kind is dict:
        if _TAG not in value and all(type(name) is str for name in value):
            return {name: pack(part) for name, part in value.items()}
        return {_TAG: "dict", "value": [[pack(name), pack(part)] for name, part in value.items()]}
    if kind in _SEQUENCES.values():
        return {_TAG: kind.__name__, "value": [pack(part) for part in value]}
    if kind is bytes:
        return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
    np = sys.modules.get("numpy")
    if np and (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        shape = list(value.shape) if kind is np.ndarray else None
        return {_TAG: "array", "value": [value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]}
    return copy.deepcopy(value)


def unpack(packed: Any) -> Any:
    if type(packed) is list:
        return [unpack(part) for part in packed]
    if type(packed) is not dict:
        return copy.deepcopy(packed)
    if _TAG not in packed:
        return {name: unpack(part) for name, part in packed.items()}
    kind, value = packed[_TAG], packed["value"]
    if kind == "float":
        return float(value)
    if kind == "dict":
        return dict(unpack(value))
    if kind == "bytes":
        return base64.b64decode(value)
    if kind == "array":
        import numpy as np

        dtype, shape, data = value
        flat = np.frombuffer(bytearray(base64.b64decode(data)), dtype=dtype)
        return flat[0] if shape is None else flat.reshape(shape)
    return _SEQUENCES[kind](unpack(value))


def stable_key(key: Any) -> Any:
    """A key in a form whose hash is the same in every process."""
    if isinstance(key, str):
        return key
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    if isinstance(key, tuple | list):
        return [stable_key(part) for part in key]
    if isinstance(key, os.PathLike):
        return stable_key(os.fspath(key))
    if hasattr(key, "__index__"):
        return int(key)
    raise TypeError(f"key_fn must give a string, bytes, an integer or a tuple of them, not {key!r:.60}.")
