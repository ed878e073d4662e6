"""Comparing items, for which `==` is ambiguous on arrays, false on NaN, and blind to dtypes."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Hashable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

_SCALARS = frozenset({str, bytes, int, type(None)})


def fingerprint(item: Any) -> Hashable:
    """A frozen value that two items share just when they have the same types, shapes and contents."""
    kind = type(item)
    if kind in _SCALARS:
        return item  # type: ignore[no-any-return]
    return kind.__qualname__, _contents(item)


def _contents(item: Any) -> Hashable:
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if isinstance(item, list | tuple | deque):
        return tuple(map(fingerprint, item))
    if isinstance(item, Mapping):
        return frozenset((fingerprint(key), fingerprint(value)) for key, value in item.items())
    if isinstance(item, set | frozenset):
        return frozenset(map(fingerprint, item))
    if isinstance(item, bool | float | complex):
        return repr(item)
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    if isinstance(item, type | FunctionType | BuiltinFunctionType):
        return item.__qualname__
    if numpy and isinstance(item, numpy.ndarray | numpy.generic):
        return str(item.dtype), item.shape, fingerprint(item.tolist()) if item.dtype.hasobject else item.tobytes()
    if torch and isinstance(item, torch.Tensor):
        flat = item.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return str(item.dtype), tuple(item.shape), flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    if dataclasses.is_dataclass(item):
        return tuple(fingerprint(getattr(item, field.name)) for field in dataclasses.fields(item))
    if _has_plain_equality(item):
        return _Equal(copy.deepcopy(item))
    try:
        recipe = item.__reduce_ex__(4)
    except TypeError as error:
        raise TypeError(
            f"check_pipe cannot compare items that hold a {type(item).__qualname__}.\nMap them to their contents first."
        ) from error
    return recipe if isinstance(recipe, str) else fingerprint(recipe[1:3])


def _has_plain_equality(item: Any) -> bool:
    try:
        return (copy.deepcopy(item) == item) is True
    except Exception:  # whatever stops the comparison, the item's state can still be compared
        return False


class _Equal:
    """Makes any object with `==` hashable."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Equal) and bool(self.value == other.value)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return repr(self.value)
