"""From Arrow record batches to rows of Python values. A value that Python cannot hold costs its own row only."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from feedline.core.errors import DataError
from feedline.io.formats.arrow_sizes import growth
from feedline.io.formats.format import MAX_MEMBER_BYTES
from feedline.io.source import NEXT_RECORD, Source

Reshape = Callable[[Any], Any]


def rows(batch: Any, source: Source, first_row: int, limit: int) -> list[dict[str, Any] | DataError]:
    """Return each row as a dict, or the error that stands for it. The batch starts at `first_row`, counted from 0."""
    large = oversized_rows(batch, limit)
    if not large:
        try:
            return _to_python(batch)
        except MemoryError:
            raise
        except Exception:
            pass
    return [
        source.too_large(f"row {first_row + index + 1:,}", limit)
        if index in large
        else _one_row(batch.slice(index, 1), source, first_row + index)
        for index in range(batch.num_rows)
    ]


def oversized_rows(batch: Any, limit: int, *, in_python: bool = True) -> set[int]:
    """The rows that are over the limit as Arrow holds them, or that would grow to far more as Python values."""

    def grows(part: Any) -> bool:
        return in_python and growth(part) > max(limit, MAX_MEMBER_BYTES)

    if batch.get_total_buffer_size() <= limit and not grows(batch):
        return set()
    each = (batch.slice(index, 1) for index in range(batch.num_rows))
    return {index for index, row in enumerate(each) if row.nbytes > limit or grows(row)}


def _to_python(batch: Any) -> list[Any]:
    records: list[Any] = batch.to_pylist()
    for field in batch.schema:
        if (reshape := _reshaper(field.type)) is not None:
            for record in records:
                record[field.name] = reshape(record[field.name])
    return records


def _one_row(row: Any, source: Source, number: int) -> Any:
    record: dict[str, Any] = {}
    for index, field in enumerate(row.schema):
        try:
            record |= _to_python(row.select([index]))[0]
        except MemoryError:
            raise
        except Exception as error:
            fault = source.fault(
                f"row {number + 1:,}",
                f"the {field.type} value in column {field.name!r} cannot be made a Python value ({_cause(error)})",
                f"Leave the column out with columns=, or read Arrow batches with batch_size=. {NEXT_RECORD}",
            )
            fault.__cause__ = error
            return fault
    return record


def _cause(error: Exception) -> str:
    if isinstance(error, OverflowError):
        return f"Python's dates reach from the year 1 to 9999: {error}"
    if "pandas" in str(error):
        return "it has nanoseconds, which need pandas to be installed"
    return str(error).strip()[:200]


def _reshaper(kind: Any) -> Reshape | None:
    """PyArrow gives a tensor as one flat list. Return what nests the tensors in a value of this type, if it has any."""
    if not (kind.num_fields or hasattr(kind, "extension_name")):
        return None
    reshape: Reshape | None
    if getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor":
        reshape = _nesting(tuple(kind.shape), tuple(kind.permutation or ()))
    else:
        reshape = _reshaper_of_parts(kind)
    return reshape and (lambda value: None if value is None else reshape(value))


def _reshaper_of_parts(kind: Any) -> Reshape | None:
    import pyarrow

    if pyarrow.types.is_struct(kind):
        parts = {field.name: reshape for field in kind if (reshape := _reshaper(field.type))}
        return (lambda value: value | {name: fn(value[name]) for name, fn in parts.items()}) if parts else None
    if pyarrow.types.is_map(kind):
        of_item = _reshaper(kind.item_type)
        return of_item and (lambda pairs: [(key, of_item(item)) for key, item in pairs])
    # An extension type may mean something else by that name, as the arrays of Hugging Face's datasets do.
    of_value = _reshaper(kind.value_type) if isinstance(getattr(kind, "value_type", None), pyarrow.DataType) else None
    return of_value and (lambda values: list(map(of_value, values)))


@lru_cache(maxsize=64)
def _nesting(shape: tuple[int, ...], permutation: tuple[int, ...]) -> Reshape:
    import numpy as np

    def nest(flat: list[Any]) -> Any:
        return np.fromiter(flat, object, math.prod(shape)).reshape(shape).transpose(permutation or None).tolist()

    return nest
