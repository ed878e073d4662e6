"""`collate`: a list of like items as one item of arrays.

This file finds the items' fields, however they are nested. `stacking` makes one array of the values of each.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from feedline.core import checks
from feedline.core.extras import require
from feedline.stages.stacking import Column, finish, is_array, is_tensor, is_torch_dtype, stack

_PER_FIELD = (Mapping, list, tuple)
_TOKENS = frozenset({"tokens", "input_ids", "token_ids", "ids", "labels", "decoder_input_ids"})
_ABOUT_TOKENS = ("mask", "token_type_ids", "segment_ids", "position_ids", "positions")
_PLAIN = frozenset({int, float, bool, str, bytes})


@dataclass(frozen=True)
class Collate:
    to: Literal["numpy", "torch"] | None = None
    pad: Any = None
    lengths: bool = False
    pad_axis: Any = None
    dtype: Any = None
    as_lists: frozenset[Any] = frozenset()

    __name__ = ""

    def __call__(self, batch: Sequence[Any]) -> Any:
        if not isinstance(batch, list | tuple) or not batch:
            raise TypeError(f"collate takes lists of items, not {batch!r:.60}.\nCall batch(n) before it.")
        as_tensors = self.to == "torch" or self.finds_tensors(batch[0])
        torch = require("torch", "torch", 'collate(to="torch")') if as_tensors else None
        whole = Column((), self.pad, self.pad_axis, self.dtype, True, self.lengths, torch)
        collated, lengths = self._collate(list(batch), whole)
        return (collated, lengths) if self.lengths else collated

    def finds_tensors(self, item: Any) -> bool:
        """Whether a batch becomes tensors for the reason that its first item holds one."""
        return self.to is None and "torch" in sys.modules and _holds(item, is_tensor)

    def finish(self, stacked: dict[str, Any]) -> dict[str, Any]:
        """Apply `to` and `dtype` to fields that are stacked already. Lists stay as they are."""
        if self.to != "torch" and self.dtype is None:
            return stacked
        torch = require("torch", "torch", 'collate(to="torch")') if self.to == "torch" else None
        fields = _columns(Column((), None, None, self.dtype, True, False, torch), list(stacked))
        return {
            name: stacked[name] if isinstance(stacked[name], list) else finish(stacked[name], at) for name, at in fields
        }

    def _collate(self, values: list[Any], column: Column) -> tuple[Any, Any]:
        """The collated values, and the lengths of those that were padded."""
        first = values[0]
        if (column.path and column.path[-1] in self.as_lists) or not getattr(type(first), "collates", True):
            return values, None
        if isinstance(first, list):
            if not any(_is_record(value, nested=bool(column.path)) for value in values):
                return stack(values, column)
            if column.path and all(isinstance(value, list) for value in values) and len(set(map(len, values))) > 1:
                warnings.warn(
                    f"collate leaves {column} as one list for each item, since the lists differ in length. In a batch "
                    f"where they do not, it stacks them place by place. Pass as_lists=[{column.path[-1]!r}].",
                    stacklevel=1,
                )
                return values, None
        elif _fields(first) is None:
            return stack(values, column)
        rows = _rows(values, column)
        collated, lengths = {}, {}
        for name, field in _columns(column, list(rows[0])):
            collated[name], length = self._collate([row[name] for row in rows], field)
            if length is not None:
                lengths[name] = length
        return _rebuild(first, collated), lengths or None


def check_options(to: Literal["numpy", "torch"] | None, pad_axis: Any, dtype: Any) -> Literal["numpy", "torch"] | None:
    """Check `pad_axis` and `dtype`, and return `to`, which a type of torch's settles."""
    for axis in _leaves(pad_axis):
        if axis is not None:
            checks.integer("pad_axis", axis)
    for kind in _leaves(dtype):
        if is_torch_dtype(kind):
            if to == "numpy":
                raise ValueError(f'dtype={kind} is a type of torch, and to="numpy".\nPass a NumPy type or its name.')
            to = "torch"
        elif kind is not None:
            import numpy as np

            if np.dtype(kind).kind not in "biufc":
                raise TypeError(f"dtype must be a type of numbers, not {kind!r}.")
    return to


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if type(value) is dict:
        return value
    if type(value) in _PLAIN or hasattr(type(value), "__array_interface__"):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _parts(value: Any) -> Iterator[Any] | None:
    """What a container holds. A list of plain values, such as thousands of token ids, gives one of each type."""
    if isinstance(value, list) and (types := set(map(type, value))) <= _PLAIN:
        return (kind() for kind in types)
    return None if (fields := _fields(value)) is None else iter(fields.values())


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from _leaves(part)
    elif (fields := _fields(value)) is None:
        yield value
    else:
        yield from _leaves(list(fields.values()))


def _holds(value: Any, test: Any) -> bool:
    return bool(test(value)) if (parts := _parts(value)) is None else any(_holds(part, test) for part in parts)


def _has_axes(value: Any) -> bool:
    return is_array(value) and (is_tensor(value) or getattr(value, "ndim", 1) > 0)


def _is_record(value: Any, nested: bool) -> bool:
    """Whether a list is a fixed set of fields, as a tuple is, and not one value of any length.

    Lists of arrays are, such as two views of an image. So is a whole item of unlike parts, such as `[3, "cat"]`.
    """
    if not isinstance(value, list):
        return False
    parts = list(_parts(value) or ())
    if any(map(_has_axes, parts)):
        return True
    if not nested and len({float if hasattr(part, "imag") else type(part) for part in parts}) > 1:
        return not all(isinstance(part, str | bytes) for part in parts)
    return _holds(parts, _has_axes) and not _holds(parts, lambda leaf: isinstance(leaf, str))


def _rows(values: list[Any], column: Column) -> list[Any]:
    """The fields of each value, which must be the same."""
    rows: list[Any] = values if set(map(type, values)) == {dict} else list(map(_fields, values))
    names = rows[0].keys()
    for index, row in enumerate(rows):
        if row is None or row.keys() != names:
            found = f"is a {type(values[index]).__name__}" if row is None else f"has {list(row)}"
            raise ValueError(
                f"collate: {column} has the fields {list(names)} in the first item, but {found} in item {index}.\n"
                "Give every item the same fields."
            )
    return rows


def _columns(parent: Column, names: list[Any]) -> Iterator[tuple[Any, Column]]:
    """Hand the options down to each field."""
    pads = _by_field("pad", parent.pad, names, parent)
    if parent.pad is not None and not isinstance(parent.pad, _PER_FIELD) and not _TOKENS.isdisjoint(names):
        # Beside tokens, one pad is a token's id. In a mask it would make the padding count.
        pads = [0 if str(name).endswith(_ABOUT_TOKENS) else parent.pad for name in names]
    axes = _by_field("pad_axis", parent.pad_axis, names, parent)
    dtypes = _by_field("dtype", parent.dtype, names, parent)
    asked = parent.dtype is not None and isinstance(parent.dtype, _PER_FIELD)
    for name, pad, axis, dtype in zip(names, pads, axes, dtypes, strict=True):
        yield name, Column((*parent.path, name), pad, axis, dtype, asked, parent.measured, parent.torch)


def _by_field(argument: str, option: Any, names: list[Any], column: Column) -> list[Any]:
    if option is None or not isinstance(option, _PER_FIELD):
        return [option] * len(names)
    named = option if isinstance(option, Mapping) else dict(zip(names, option, strict=False))
    if unknown := [name for name in named if name not in names]:
        raise ValueError(f"collate: {argument} names {unknown}, but {column} has the fields {names}.")
    return [named.get(name) for name in names]


def _rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, dict | Mapping):
        return fields
    if isinstance(like, list):
        return list(fields.values())
    if isinstance(like, tuple):
        return like._make(fields.values()) if hasattr(like, "_make") else tuple(fields.values())
    # The constructor would check single values, and the class may be frozen.
    rebuilt = copy.copy(like)
    for name, value in fields.items():
        object.__setattr__(rebuilt, name, value)
    return rebuilt
