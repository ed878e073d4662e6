"""The rows of a Zarr array, as a sequence."""

from __future__ import annotations

import math
import sys
from typing import Any

_MOST_KEPT_BYTES = 64 << 20


def is_zarr_array(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("zarr"), "Array", ()))


class ZarrRows:
    """Reading one row unpacks its whole chunk, so the rows of the last chunk are kept for the reads that follow."""

    def __init__(self, array: Any) -> None:
        if not array.shape:
            raise TypeError("A Zarr array with no axes has no rows.\nPass [array[()]] for its one value.")
        self._array = array
        chunk_rows = array.chunks[0]
        fits = chunk_rows * math.prod(array.shape[1:]) * array.dtype.itemsize <= _MOST_KEPT_BYTES
        self._rows_per_read: int = chunk_rows if fits else 1
        self._kept: tuple[int, Any] = (-1, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return ZarrRows, (self._array,)

    def __len__(self) -> int:
        return int(self._array.shape[0])

    def __getitem__(self, index: int) -> Any:
        first = index - index % self._rows_per_read
        kept_first, rows = self._kept
        if kept_first != first:
            rows = self._array[first : first + self._rows_per_read]
            self._kept = first, rows
        row = rows[index - first]
        return row.copy() if hasattr(row, "copy") else row
