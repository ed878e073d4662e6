"""The values that one field has in a batch, as one array: cast, padded and stacked.

Stacking never changes a value. Values that no one array can hold exactly stay in a list.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Mapping
from numbers import Integral
from operator import attrgetter
from typing import Any, NamedTuple

from feedline.workers.stacks import deferred_stack

_EXACT_IN_FLOATS = 2**53
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


class Column(NamedTuple):
    """A field of the items, with the options of `collate` that apply to it."""

    path: tuple[Any, ...]
    pad: Any
    pad_axis: Any
    dtype: Any
    dtype_is_own: bool
    """The type was given for this very field, and not for all."""
    measured: bool
    """The user gets its lengths."""
    torch: Any
    """The module, if the result is to be a tensor."""

    def __str__(self) -> str:
        return "item" + "".join(f"[{name!r}]" for name in self.path)


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_torch_dtype(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))


def is_array(value: Any) -> bool:
    """Whether a value is an array, a tensor, an image or a NumPy number."""
    return not isinstance(value, str | bytes) and (hasattr(value, "__array_interface__") or is_tensor(value))


def stack(values: list[Any], column: Column) -> tuple[Any, Any]:
    """The stacked values, and their lengths if they were padded."""
    import numpy as np

    types = set(map(type, values))
    if types <= {int, float, bool}:
        numbers = _from_list(values, column)
        fits = numbers is not None and numbers.dtype != np.uint64
        return finish(numbers, column) if fits else values, None
    arrays = values if types == {np.ndarray} else _arrays(values, column)
    if arrays is None or (len(dtypes := set(map(_dtype, arrays))) > 1 and _would_change(arrays)):
        return values, None
    for argument in ("pad", "pad_axis", "dtype"):
        if (option := getattr(column, argument)) is not None and isinstance(option, Mapping | list | tuple):
            raise ValueError(f"collate: {column} has no fields, so its {argument} must be one value, not {option!r}.")
    shapes = set(map(_shape, arrays))
    if column.pad is not None and arrays[0].ndim and len(set(map(len, shapes))) == 1:
        axis = _padded_axis(shapes, column)
        lengths = np.array([array.shape[axis] for array in arrays], dtype=np.int64)
        padded = _padded(arrays if column.dtype is None else [_cast(array, column) for array in arrays], column)
        return _as_asked(padded, column), _as_asked(lengths, column)
    if len(shapes) > 1:
        first = tuple(arrays[0].shape)
        other = next(tuple(array.shape) for array in arrays if array.shape != first)
        raise ValueError(
            f"collate: {column} has the shapes {first} and {other} in one batch.\n"
            "Bring them to one size, or pass pad= with a value for this field, or name it in as_lists=."
        )
    if column.dtype is None and (later := deferred_stack(arrays, as_tensor=column.torch is not None)) is not None:
        return later, None
    if is_tensor(arrays[0]):
        return finish(column.torch.stack(arrays), column), None
    # For small rows np.array takes a third of the time.
    plain = len(dtypes) == 1 and arrays[0].dtype.kind in "biufc" and arrays[0].dtype.isnative
    return finish(np.array(arrays) if plain else np.stack(arrays), column), None


def _arrays(values: list[Any], column: Column) -> list[Any] | None:
    """Each value as an array, or `None` if they are to stay in a list."""
    import numpy as np

    lists = {at: _from_list(value, column) for at, value in enumerate(values) if isinstance(value, list)}
    others = [value for value in values if not isinstance(value, list)]
    numeric = {isinstance(value, int | float | complex) or is_array(value) for value in others}
    if any(array is None for array in lists.values()):
        return None
    if False in numeric:
        if True in numeric or any(array.size for array in lists.values()):
            types = sorted({type(value).__name__ for value in values})
            raise ValueError(
                f"collate: {column} mixes {' and '.join(types)}.\nFill in or filter out the odd values first."
            )
        return None
    if any(type(value).__name__ == "MaskedArray" and value.mask.any() for value in values):
        return None
    arrays = [lists.get(at, value) for at, value in enumerate(values)]
    return list(map(column.torch.as_tensor if column.torch and is_tensor(values[0]) else np.asarray, arrays))


def _from_list(value: list[Any], column: Column) -> Any:
    """Numbers, or lists of them, as an array. `None` if there is anything else, or if an integer would be rounded."""
    import numpy as np

    if value and isinstance(value[0], str | bytes | dict | tuple):
        return None
    try:
        array = np.array(value)
    except ValueError:
        if not _only_numbers(value):
            return None
        raise ValueError(
            f"collate: {column} holds lists of different lengths within one item.\n"
            "Bring them to one length, or name the field in as_lists=."
        ) from None
    kind = array.dtype.kind
    if kind in "fc" and array.size and (large := abs(array) >= _EXACT_IN_FLOATS).any():
        return None if any(isinstance(each, Integral) for each in np.array(value, dtype=object)[large]) else array
    return array if kind in "biufc" else None


def _only_numbers(value: Any) -> bool:
    return all(map(_only_numbers, value)) if isinstance(value, list) else isinstance(value, int | float)


def _kind(dtype: Any) -> str:
    """NumPy's letter for a type of either library, with "i" for unsigned integers too."""
    if not is_torch_dtype(dtype):
        return str(dtype.kind).replace("u", "i")
    return "f" if dtype.is_floating_point else "c" if dtype.is_complex else "b" if str(dtype) == "torch.bool" else "i"


def _library(array: Any) -> Any:
    return sys.modules["torch" if is_tensor(array) else "numpy"]


def _as_type(array: Any, dtype: Any) -> Any:
    return array.to(dtype) if is_tensor(array) else array.astype(dtype, copy=False)


def _would_change(arrays: list[Any]) -> bool:
    """Whether bringing arrays to one type would round an integer, or turn a number into text."""
    filled = [array for array in arrays if 0 not in array.shape]
    if len(kinds := {_kind(array.dtype) for array in filled}) > 1 and not kinds <= set("bifc"):
        return True
    if "i" not in kinds:
        return False
    common = functools.reduce(_library(filled[0]).promote_types, map(_dtype, filled))
    integers = [array for array in filled if _kind(array.dtype) == "i"]
    return _kind(common) == "f" and any(_as_type(array, common).tolist() != array.tolist() for array in integers)


def _cast(array: Any, column: Column) -> Any:
    if column.dtype is None or (kind := _kind(array.dtype)) not in "bifc":
        return array
    import numpy as np

    dtype = column.dtype if is_torch_dtype(column.dtype) else np.dtype(column.dtype)
    to_integers = _kind(dtype) in "bi"
    if not column.dtype_is_own and (kind == "b" or (to_integers and kind != "i")) and 0 not in array.shape:
        return array
    if is_tensor(array):
        dtype = dtype if is_torch_dtype(dtype) else getattr(column.torch, dtype.name)
    elif is_torch_dtype(dtype):
        try:
            dtype = column.torch.empty(0, dtype=dtype).numpy().dtype
        except TypeError:  # NumPy has no such type, as for bfloat16.
            array = column.torch.tensor(array)
    with np.errstate(invalid="ignore"):
        cast = _as_type(array, dtype)
    safe = not is_tensor(array) and np.can_cast(array.dtype, dtype)
    if to_integers and not safe and not np.array_equal(*(_as_numpy(each) for each in (array, cast))):
        raise ValueError(f"collate: {column} has values that dtype={column.dtype} cannot hold.\nPass a wider type.")
    return cast


def _as_numpy(array: Any) -> Any:
    if not is_tensor(array):
        return array
    return (array.double() if array.is_floating_point() else array).numpy(force=True)


def _padded_axis(shapes: set[Any], column: Column) -> int:
    """The axis along which a field's lengths are measured."""
    sizes = list(zip(*shapes, strict=True))
    varying = [axis for axis, found in enumerate(sizes) if len(set(found)) > 1]
    if len(sizes) == 1 and (column.pad_axis is None or column.pad_axis in (0, -1) or not varying):
        return 0
    if column.pad_axis is not None:
        if not -len(sizes) <= column.pad_axis < len(sizes) or set(varying) - {column.pad_axis % len(sizes)}:
            raise ValueError(
                f"collate: {column} has shapes such as {sorted(map(tuple, shapes))[:3]}, which padding along "
                f"pad_axis={column.pad_axis} does not make equal.\nPass a dict with the right axis for each field."
            )
        return int(column.pad_axis)
    if len(varying) != 1 and column.measured:
        warnings.warn(
            f"collate cannot tell from this batch which axis of {column} its lengths are for, and measures the first. "
            "Pass pad_axis= to say which.",
            stacklevel=1,
        )
    return varying[0] if len(varying) == 1 else 0


def _padded(arrays: list[Any], column: Column) -> Any:
    library, pad = _library(arrays[0]), column.pad
    # An empty list has no type of its own, and NumPy's guess would turn the whole batch into floats.
    typed = [array for array in arrays if 0 not in array.shape] or (arrays if column.dtype is not None else [])
    dtype = functools.reduce(library.promote_types, [*map(_dtype, typed)] or [library.asarray(pad).dtype])
    try:
        filler = library.asarray(pad, dtype=dtype)
        fits = "float" in str(dtype) or filler.item() == pad
    except (OverflowError, RuntimeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"collate: pad={pad!r} does not fit {column}, which is {dtype}.\nPass a wider dtype=.")
    shape = [max(sizes) for sizes in zip(*map(_shape, arrays), strict=True)]
    padded = library.empty((len(arrays), *shape), dtype=dtype)
    padded[...] = filler
    for row, array in enumerate(arrays):
        padded[(row, *map(slice, array.shape))] = array
    return padded


def finish(array: Any, column: Column) -> Any:
    """A stacked field with its type, and as a tensor if it is to be one."""
    return _as_asked(_cast(array, column), column)


def _as_asked(array: Any, column: Column) -> Any:
    if column.torch is None or is_tensor(array) or array.dtype.kind not in "biufc":
        return array
    return column.torch.from_numpy(array)
