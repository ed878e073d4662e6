"""`collate`: a list of like items as one item of arrays."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, Literal

from feedline.core.extras import require
from feedline.workers.stacks import deferred_stack


@dataclass(frozen=True)
class Collate:
    to: Literal["numpy", "torch"] | None = None
    pad: Any = None
    lengths: bool = False

    __name__ = ""

    def __call__(self, batch: Sequence[Any]) -> Any:
        if not isinstance(batch, list | tuple) or not batch:
            raise TypeError(f"collate takes lists of items, not {batch!r:.60}.\nCall batch(n) before it.")
        as_tensors = self.to == "torch" or (self.to is None and _holds_tensor(batch[0]))
        torch = require("torch", "torch", 'collate(to="torch")') if as_tensors else None
        collated, lengths = _collate(list(batch), self.pad, "item", torch)
        return (collated, lengths) if self.lengths else collated


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_array_like(value: Any) -> bool:
    """Whether a value is a number, an array, or lists of numbers. An empty list counts."""
    if isinstance(value, list):
        return not value or (isinstance(value[0], list | Number) and all(map(_is_array_like, (value[0], value[-1]))))
    if isinstance(value, str | bytes):
        return False
    return isinstance(value, int | float | complex) or hasattr(value, "__array_interface__") or _is_tensor(value)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, list) and not _is_array_like(value) and not all(isinstance(v, str | bytes) for v in value):
        return dict(enumerate(value))
    return None


def _holds_tensor(value: Any) -> bool:
    fields = _fields(value)
    return _is_tensor(value) if fields is None else any(map(_holds_tensor, fields.values()))


def _rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, Mapping):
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


def _collate(values: list[Any], pad: Any, path: str, torch: Any) -> tuple[Any, Any]:
    """The collated values, and the lengths of those that were padded."""
    fields = _fields(values[0])
    if fields is None:
        return _leaf(values, pad, path, torch)
    rows = [_fields(value) for value in values]
    for index, row in enumerate(rows):
        if row is None or row.keys() != fields.keys():
            found = f"is a {type(values[index]).__name__}" if row is None else f"has {list(row)}"
            raise ValueError(
                f"collate: {path} has the fields {list(fields)} in the first item, but {found} in item {index}.\n"
                "Give every item the same fields."
            )
    pads = dict(zip(fields, pad, strict=False)) if isinstance(pad, list | tuple) else pad
    if isinstance(pads, Mapping) and (unknown := [name for name in pads if name not in fields]):
        raise ValueError(f"collate: pad names {unknown}, but {path} has the fields {list(fields)}.")
    collated, lengths = {}, {}
    for name in fields:
        own = pads.get(name) if isinstance(pads, Mapping) else pads
        collated[name], length = _collate([row[name] for row in rows if row], own, f"{path}[{name!r}]", torch)
        if length is not None:
            lengths[name] = length
    return _rebuild(values[0], collated), lengths or None


def _leaf(values: list[Any], pad: Any, path: str, torch: Any) -> tuple[Any, Any]:
    import numpy as np

    kinds = {_is_array_like(value) for value in values if not (isinstance(value, list) and not value)}
    if kinds == {False}:
        return values, None
    if len(kinds) == 2:
        types = sorted({type(value).__name__ for value in values})
        raise ValueError(f"collate: {path} mixes {' and '.join(types)}.\nFill in or filter out the odd values first.")
    if isinstance(pad, Mapping | list | tuple):
        raise ValueError(f"collate: {path} has no fields, so its pad must be one value, not {pad!r}.")
    if torch is not None and _is_tensor(values[0]):
        arrays, library = [torch.as_tensor(value) for value in values], torch
    elif all(type(value) is int for value in values):
        if not all(-(2**63) <= value < 2**63 for value in values):
            return values, None  # NumPy would round them to floats.
        return _convert(np.array(values, dtype=np.int64), torch), None
    else:
        arrays, library = [np.asarray(value) for value in values], np
    shapes = [tuple(array.shape) for array in arrays]
    if pad is not None and all(len(shape) == len(shapes[0]) for shape in shapes) and shapes[0]:
        lengths = np.array([shape[0] for shape in shapes], dtype=np.int64)
        return _convert(_padded(arrays, pad, library, path), torch), _convert(lengths, torch)
    if len(set(shapes)) > 1:
        other = next(shape for shape in shapes if shape != shapes[0])
        raise ValueError(
            f"collate: {path} has the shapes {shapes[0]} and {other} in one batch.\n"
            "Bring them to one size, or pass pad= with a value for this field."
        )
    if (stack := deferred_stack(arrays, as_tensor=torch is not None)) is not None:
        return stack, None
    return _convert(library.stack(arrays), torch), None


def _padded(arrays: list[Any], pad: Any, library: Any, path: str) -> Any:
    filled = [array for array in arrays if 0 not in array.shape]
    # An empty list has no type of its own, and NumPy's guess would turn the whole batch into floats.
    dtypes = [array.dtype for array in filled] or [library.asarray(pad).dtype]
    dtype = functools.reduce(library.promote_types, dtypes)
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    padded = library.empty((len(arrays), *shape), dtype=dtype)
    try:
        filler = library.asarray(pad, dtype=dtype)
        fits = "float" in str(dtype) or filler.item() == pad
    except (OverflowError, RuntimeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"collate: pad={pad!r} does not fit {path}, which is {dtype}.\nConvert the field first.")
    padded[...] = filler
    for row, array in zip(padded, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return padded


def _convert(array: Any, torch: Any) -> Any:
    if torch is None or _is_tensor(array) or array.dtype.kind not in "biufc":
        return array
    return torch.from_numpy(array)
