"""Token sequences as arrays, and rows of fixed length made of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Fields: TypeAlias = dict[str, Any]
"""Arrays of one length, by name."""

_ADDED = ("segment_ids", "positions")


class Rows:
    def __init__(self, length: int, end_token: Any, pad: Any) -> None:
        self._length, self._end_token, self._pad = length, end_token, pad
        self._layout: dict[str, tuple[int, ...]] | None = None
        self._cast: dict[tuple[str, str, Any], Any] = {}
        self._counting = np.arange(length, dtype=np.int32)

    def fields(self, item: Any) -> tuple[Fields, int]:
        """An item as checked arrays, with the end token, and their length."""
        parts = item.items() if isinstance(item, Mapping) else [("tokens", item)]
        fields = {name: _array(name, value) for name, value in parts}
        if len(lengths := {len(array) for array in fields.values()}) != 1:
            found = {name: len(array) for name, array in fields.items()}
            raise ValueError(f"The fields of an item must have one length, and these have {found}.")
        if (layout := {name: array.shape[1:] for name, array in fields.items()}) != self._layout:
            self._adopt(layout)
        (length,) = lengths
        if self._end_token is None:
            return fields, length
        ends = {name: self._filler("end_token", self._end_token, name, array) for name, array in fields.items()}
        return {name: np.concatenate((array, ends[name])) for name, array in fields.items()}, length + 1

    def _adopt(self, layout: dict[str, tuple[int, ...]]) -> None:
        if self._layout is not None:
            raise ValueError(f"All items must have the same fields and shapes, but {layout} follows {self._layout}.")
        if taken := [name for name in _ADDED if name in layout]:
            raise ValueError(f"pack adds the field {taken[0]!r}, which the item has already.\nRename it or drop it.")
        for argument, values in (("end_token", self._end_token), ("pad", self._pad)):
            if isinstance(values, Mapping):
                missing = argument == "end_token" and set(layout) - set(values)
                if missing or set(values) - set(layout):
                    raise ValueError(f"{argument} names the fields {list(values)}, and the items have {list(layout)}.")
        self._layout = layout

    def _filler(self, argument: str, values: Any, name: str, like: Any) -> Any:
        """One token of `like`'s type and shape, holding the field's value in `values`."""
        if (filler := self._cast.get((argument, name, like.dtype))) is None:
            value = values.get(name, 0) if isinstance(values, Mapping) else values
            filler = np.full((1, *like.shape[1:]), np.asarray(value).astype(like.dtype))
            if like.dtype.kind in "biu" and (filler != value).any():
                raise ValueError(f"{argument}={value} does not fit {name!r}, which is {like.dtype}.\nUse a wider type.")
            self._cast[argument, name, like.dtype] = filler
        return filler

    def truncated(self, fields: Fields) -> Fields:
        """The start of a sequence that is longer than a row. It keeps its end token."""
        if self._end_token is None:
            return {name: array[: self._length].copy() for name, array in fields.items()}
        return {name: np.concatenate((array[: self._length - 1], array[-1:])) for name, array in fields.items()}

    def row(self, segments: Sequence[Fields], lengths: list[int]) -> Fields:
        row, spare = {}, self._length - sum(lengths)
        for name, first in segments[0].items():
            parts = [segment[name] for segment in segments]
            # Cast for every row, so that a pad that does not fit is an error at the first row and not at the last.
            pad = self._filler("pad", self._pad, name, first)
            row[name] = np.concatenate([*parts, pad.repeat(spare, axis=0)] if spare else parts)
        row["segment_ids"] = ids = np.zeros(self._length, np.int32)
        row["positions"] = positions = np.zeros(self._length, np.int32)
        start = 0
        for number, length in enumerate(lengths, 1):
            span = slice(start, start := start + length)
            ids[span], positions[span] = number, self._counting[:length]
        return row


def _array(name: str, value: Any) -> Any:
    array = np.frombuffer(value, dtype=np.uint8) if isinstance(value, bytes | bytearray) else np.asarray(value)
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise TypeError(
            f"pack takes sequences of numbers, or dicts of them, but {name!r} is {value!r:.60}.\n"
            "Tokenize text first, and drop the fields that do not have a value for each token."
        )
    # NumPy takes an empty list for floats, and they would spread to the whole row.
    return array.astype(np.int64) if not len(array) and isinstance(value, list | tuple) else array
