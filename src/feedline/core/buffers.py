"""The one rule for every stage that holds items."""

from __future__ import annotations

import dataclasses
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

# A union written inside `isinstance` is built again on every call.
_TEXT = (bytes, str, bytearray)
_NUMBERS = (int, float)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_ARRAY_TYPES: set[type] = set()
"""NumPy's array once one has been seen, which is then recognised first. Importing NumPy here would slow every start."""


def _limit(name: str, value: Any) -> int | None:
    if value is None:
        return None
    problem = f"{name} must be a positive integer, or None for no limit, not {value!r}."
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(problem)
    if value < 1:
        raise ValueError(problem)
    return int(value)


@dataclass(frozen=True)
class BufferSpec:
    """How much a stage may hold: a number of items, a number of bytes, or both. `None` sets no limit.

    A buffer is full once it reaches either limit, so it may pass `max_bytes` by one item.

    >>> BufferSpec(1000, max_bytes=2**20)
    BufferSpec(buffer_size=1000, max_bytes=1048576)
    """

    buffer_size: int | None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "buffer_size", _limit("buffer_size", self.buffer_size))
        object.__setattr__(self, "max_bytes", _limit("max_bytes", self.max_bytes))


DEFAULT_BUFFER = BufferSpec(10_000)
UNBOUNDED_BUFFER = BufferSpec(None)

BufferSize: TypeAlias = int | BufferSpec | None


def buffer_spec(value: BufferSize, name: str = "buffer_size") -> BufferSpec:
    """Check a `buffer_size` argument."""
    if isinstance(value, BufferSpec):
        return value
    return UNBOUNDED_BUFFER if value is None else BufferSpec(_limit(name, value))


def limits(spec: BufferSpec) -> dict[str, int | None]:
    """A buffer's limits for a stage's shape or label."""
    return {"buffer_size": spec.buffer_size} | ({"max_bytes": spec.max_bytes} if spec.max_bytes else {})


def size_of(item: Any, _depth: int = 0) -> int:
    """The bytes of data in an item.

    It decides the order of a shuffle with `max_bytes`, so it counts only what is the same in every process and Python
    release: the lengths of bytes and strings, the `nbytes` of arrays and tensors, and 8 for anything else.
    """
    if (kind := type(item)) in _ARRAY_TYPES and not item.dtype.hasobject and _depth <= 32:
        return item.nbytes  # type: ignore[no-any-return]
    if kind is dict and _depth <= 32:
        parts: Any = item.values()
    elif kind is tuple and _depth <= 32:
        parts = item
    elif isinstance(item, _TEXT):
        return len(item)
    elif isinstance(item, _NUMBERS) or item is None or _depth > 32:
        return 8
    elif isinstance(item, _COLLECTIONS):
        parts = item
    elif isinstance(item, dict) or (not hasattr(type(item), "nbytes") and isinstance(item, Mapping)):
        parts = item.values()
    elif isinstance(nbytes := getattr(item, "nbytes", None), int):
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            _ARRAY_TYPES.add(kind)
        if getattr(getattr(item, "dtype", None), "kind", None) != "O":
            return nbytes
        parts = item.flat
    elif dataclasses.is_dataclass(item):
        parts = [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    elif (images := sys.modules.get("PIL.Image")) and isinstance(item, images.Image):
        return int(item.width * item.height * len(item.getbands()))
    else:
        return 8
    total = 0
    for part in parts:
        total += size_of(part, _depth + 1)
    return total
