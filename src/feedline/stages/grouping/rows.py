"""Token sequences as arrays, and rows of fixed length made of them."""

from __future__ import annotations

import zlib
from array import array as typed_array
from collections.abc import Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

Tokens: TypeAlias = Any
"""A sequence that is ready to go into rows: a bare array, or `_Fields`. Both have a length and can be sliced."""

Unjoined: TypeAlias = tuple["Rows", list[Tokens], list[int], int]
"""A row that has yet to be joined: what will join it, and the arguments of its method `row`."""

_DTYPE = attrgetter("dtype")
_CHECKED_TOKENS = 16
_ADDED = ("segment_ids", "positions")
_TOKEN_FIELDS = frozenset({"tokens", "input_ids", "token_ids", "ids", "labels", "targets", "target_ids"})


class PerSegment(list[Any]):
    """A kept field in a row: one value for each segment. `collate` leaves such a list whole."""

    collates = False


class _Fields:
    """Arrays of one length by name, and the values that belong to the sequence as a whole."""

    __slots__ = ("arrays", "kept", "length")

    def __init__(self, arrays: dict[str, Any], kept: dict[str, Any], length: int) -> None:
        self.arrays, self.kept, self.length = arrays, kept, length

    def __len__(self) -> int:
        return self.length

    def copy(self) -> _Fields:
        return _Fields({name: array.copy() for name, array in self.arrays.items()}, self.kept, self.length)

    def __getitem__(self, span: slice) -> _Fields:
        arrays = {name: array[span] for name, array in self.arrays.items()}
        return _Fields(arrays, self.kept, len(range(self.length)[span]))


class Rows:
    def __init__(self, length: int, end_token: Any, pad: Any, keep: tuple[str, ...] = ()) -> None:
        self._length, self.keep = length, keep
        self._given = {"end_token": end_token, "pad": pad}
        self._ends = end_token is not None
        self._layout: dict[str, tuple[int, ...]] | None = None
        self._values: dict[str, Mapping[str, Any]] = {}
        """The end token and the pad of each field."""
        self._bare: str | None = None
        """The name of the only field, if the items have nothing else. Their arrays then need no wrapping."""
        self._fillers: dict[tuple[str, str, Any], Any] = {}
        self._counting, self._zeros = _counting_and_zeros(length)
        self.plain_dtype: Any = None
        """For an array of this type with one dimension, `tokens` would only append `plain_end`, if there is one."""
        self.plain_end: Any = None

    def tokens(self, item: Any) -> Tokens:
        """An item as checked arrays, with the end token."""
        if type(item) is np.ndarray and item.dtype is self.plain_dtype and item.ndim == 1:
            return item if self.plain_end is None else np.concatenate((item, self.plain_end))
        is_dict = type(item) is dict or (type(item) not in (np.ndarray, list) and isinstance(item, Mapping))
        if not is_dict and self._bare == "tokens":
            array = _array("tokens", item)
            if array.shape[1:] == self._layout["tokens"]:  # type: ignore[index]
                end = self._filler("end_token", "tokens", array) if self._ends else None
                self.plain_dtype, self.plain_end = array.dtype if array.ndim == 1 else None, end
                return array if end is None else np.concatenate((array, end))
        kept = self._kept(item) if self.keep else {}
        parts = item.items() if is_dict else [("tokens", item)]
        arrays = {name: _array(name, value) for name, value in parts if name not in kept}
        if len(lengths := set(map(len, arrays.values()))) != 1:
            found = {name: len(array) for name, array in arrays.items()}
            raise ValueError(f"The fields of an item must have one length, and these have {found}.")
        if (layout := {name: array.shape[1:] for name, array in arrays.items()}) != self._layout:
            self._adopt(layout)
        if self._ends:
            for name, array in arrays.items():
                arrays[name] = np.concatenate((array, self._filler("end_token", name, array)))
        return _Fields(arrays, kept, lengths.pop() + self._ends) if self._bare is None else arrays[self._bare]

    def _kept(self, item: Any) -> dict[str, Any]:
        if not isinstance(item, Mapping):
            raise TypeError(f"keep={list(self.keep)} needs items that are dicts, not {item!r:.60}.")
        if missing := [name for name in self.keep if name not in item]:
            raise KeyError(f"keep names the field {missing[0]!r}, and the item has {list(item)}.")
        return {name: item[name] for name in self.keep}

    def _adopt(self, layout: dict[str, tuple[int, ...]]) -> None:
        if self._layout is not None:
            raise ValueError(f"All items must have the same fields and shapes, but {layout} follows {self._layout}.")
        if taken := [name for name in _ADDED if name in layout or name in self.keep]:
            raise ValueError(f"pack adds the field {taken[0]!r}, which the item has already.\nRename it or drop it.")
        for argument, values in self._given.items():
            if isinstance(values, Mapping):
                missing = argument == "end_token" and set(layout) - set(values)
                if missing or set(values) - set(layout):
                    raise ValueError(f"{argument} names the fields {list(values)}, and the items have {list(layout)}.")
                self._values[argument] = values
            elif values is not None:
                self._values[argument] = (_end_tokens if argument == "end_token" else _pads)(values, list(layout))
        self._layout = layout
        self._bare = next(iter(layout)) if len(layout) == 1 and not self.keep else None

    def _filler(self, argument: str, name: str, like: Any) -> Any:
        """A field's end token or pad, as one token of `like`'s type and shape."""
        if (filler := self._fillers.get((argument, name, like.dtype))) is None:
            value = self._values[argument].get(name, 0)
            filler = np.full((1, *like.shape[1:]), np.asarray(value).astype(like.dtype))
            if like.dtype.kind in "biu" and (filler != value).any():
                raise ValueError(f"{argument}={value} does not fit {name!r}, which is {like.dtype}.\nUse a wider type.")
            self._fillers[argument, name, like.dtype] = filler
        return filler

    def truncated(self, tokens: Tokens) -> Tokens:
        """A copy of the start of a sequence that is longer than a row. It keeps its end token."""

        def cut(array: Any) -> Any:
            return np.concatenate((array[: self._length - self._ends], array[len(array) - self._ends :]))

        if self._bare is not None:
            return cut(tokens)
        return _Fields({name: cut(array) for name, array in tokens.arrays.items()}, tokens.kept, self._length)

    def unjoined(self, segments: list[Tokens], lengths: list[int], spare: int) -> Unjoined:
        return self, segments, lengths, spare

    def row(self, segments: list[Tokens], lengths: list[int], spare: int) -> dict[str, Any]:
        """Join segments, and fill the `spare` columns that they leave."""
        row: dict[str, Any] = {}
        for name in self._layout or ():
            row[name] = np.concatenate(self._parts(name, segments, spare))
        for name in self.keep:
            row[name] = PerSegment([segment.kept[name] for segment in segments])
        counting = self._counting
        ids, positions = counting[1 : len(lengths) + 1].repeat(lengths), [counting[:length] for length in lengths]
        if spare:
            ids = np.concatenate((ids, self._zeros[:spare]))
            positions.append(self._zeros[:spare])
        row["segment_ids"], row["positions"] = ids, np.concatenate(positions)
        return row

    def stacked(self, rows: list[Unjoined]) -> tuple[dict[str, Any], bytes] | None:
        """The items' own fields as stacking these rows would give them, and the table for `segment_fields`.

        `None` if a field has several types, which `collate` has to judge.
        """
        segments: list[Tokens] = []
        numbers: list[int] = []
        lengths: list[int] = []
        for _, own, own_lengths, spare in rows:
            segments += own
            numbers += range(1, len(own) + 1)
            lengths += own_lengths
            if spare:
                numbers.append(0)
                lengths.append(spare)
        padded, shape = len(lengths) > len(segments), (len(rows), self._length)
        batch: dict[str, Any] = {}
        for name, token_shape in (self._layout or {}).items():
            if padded:
                parts = [part for _, own, _, spare in rows for part in self._parts(name, own, spare)]
            else:
                parts = self._parts(name, segments, 0)
            if len(set(map(_DTYPE, parts))) > 1:
                return None
            batch[name] = _joined(parts, shape + token_shape)
        for name in self.keep:
            batch[name] = [PerSegment([segment.kept[name] for segment in row[1]]) for row in rows]
        return batch, typed_array("i", numbers + lengths).tobytes()

    def check(self, tokens: Tokens, cut: int) -> int:
        """A checksum of the tokens around a cut."""
        array = tokens if self._bare is not None else next(iter(tokens.arrays.values()))
        return zlib.crc32(array[max(0, cut - _CHECKED_TOKENS) : cut + _CHECKED_TOKENS].astype("<f8").tobytes())

    def _parts(self, name: str, segments: list[Tokens], spare: int) -> list[Any]:
        """One field of some segments, and its padding."""
        parts = segments if self._bare is not None else [segment.arrays[name] for segment in segments]
        # Made for every row, so that a pad that does not fit is an error at the first row and not at the last.
        pad = self._filler("pad", name, parts[0])
        return [*parts, pad.repeat(spare, axis=0)] if spare else parts


def _joined(parts: list[Any], shape: tuple[int, ...]) -> Any:
    """Arrays of one type, end to end. Joining their buffers takes half the time of `np.concatenate`."""
    if (dtype := parts[0].dtype).isnative:
        try:
            return np.ndarray(shape, dtype, bytearray().join(parts))
        except TypeError:  # One of them is not contiguous.
            pass
    return np.concatenate(parts).reshape(shape)


def segment_fields(table: bytes, row_length: int) -> dict[str, Any]:
    """The fields that `pack` adds, for a batch. `table` has each segment's id, 0 for padding, and then each length."""
    both = np.frombuffer(table, np.int32)
    numbers, lengths = both[: len(both) // 2], both[len(both) // 2 :]
    ids = numbers.repeat(lengths).reshape(-1, row_length)
    counting, zeros = [each.data for each in _counting_and_zeros(row_length)]  # Buffers are sliced faster than arrays.
    segments = zip(numbers.tolist(), lengths.tolist(), strict=True)
    positions = bytearray().join([(counting if number else zeros)[:length] for number, length in segments])
    return {"segment_ids": ids, "positions": np.ndarray(ids.shape, np.int32, positions)}


@lru_cache(maxsize=8)
def _counting_and_zeros(row_length: int) -> tuple[Any, Any]:
    return np.arange(row_length + 1, dtype=np.int32), np.zeros(row_length, np.int32)


def _end_tokens(token: Any, names: list[str]) -> dict[str, Any]:
    """What one end token means for each field. It is a token's id, so it would be wrong in a mask or a weight."""
    if len(names) == 1:
        return {names[0]: token}
    values = {name: token if name in _TOKEN_FIELDS else 1 if name == "attention_mask" else None for name in names}
    if open_names := [name for name in names if values[name] is None]:
        example = ", ".join(f"{name!r}: {'...' if value is None else value}" for name, value in values.items())
        raise ValueError(
            f"end_token={token} does not say what the end token has in the field {open_names[0]!r}.\n"
            f"Give a value for each field: end_token={{{example}}}."
        )
    return values


def _pads(pad: Any, names: list[str]) -> dict[str, Any]:
    """What one pad means for each field. Beside a field of tokens it is a token's id, and a mask always gets 0."""
    padded = [name for name in names if name in _TOKEN_FIELDS] or [
        name for name in names if len(names) == 1 or not str(name).endswith("mask")
    ]
    return dict.fromkeys(padded, pad)


def _array(name: str, value: Any) -> Any:
    array = np.frombuffer(value, dtype=np.uint8) if isinstance(value, (bytes, bytearray)) else np.asarray(value)
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise TypeError(
            f"pack takes sequences of numbers, or dicts of them, but {name!r} is {value!r:.60}.\n"
            f"Tokenize text first. Drop a field that has one value for the whole item, or pass keep=[{name!r}]."
        )
    # NumPy takes an empty list for floats, and they would spread to the whole row.
    return array.astype(np.int64) if not len(array) and isinstance(value, list | tuple) else array
