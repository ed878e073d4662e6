"""Batches that are stacked straight into shared memory, which saves a worker one copy of each."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

#: A smaller array is cheaper to copy than to map.
LARGE_ARRAY = 32 * 1024


class _Thread(threading.local):
    deferring = False


_thread = _Thread()


class Stack:
    """Rows of one shape and type, which arrive in the caller as one array, or with `as_tensor` as one tensor."""

    def __init__(self, rows: Sequence[Any], as_tensor: bool = False) -> None:
        self.rows = rows
        self.as_tensor = as_tensor
        self.dtype = rows[0].dtype
        self.shape = (len(rows), *rows[0].shape)
        self.nbytes = len(rows) * rows[0].nbytes

    def stack_into(self, target: memoryview) -> None:
        np = sys.modules["numpy"]
        np.concatenate(self.rows, out=np.frombuffer(target, self.dtype).reshape(-1, *self.shape[2:]))


def deferring(collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Let `collate` leave a `Stack` in its result. Only for a result that is pickled before anything looks at it."""
    return partial(_collate_deferring, collate)


def _collate_deferring(collate: Callable[[Any], Any], batch: Any) -> Any:
    _thread.deferring = True
    try:
        return collate(batch)
    finally:
        _thread.deferring = False


def deferred_stack(rows: Sequence[Any], as_tensor: bool) -> Stack | None:
    """A `Stack` of arrays or tensors of one shape, or `None` if they have to be stacked now."""
    if not _thread.deferring:
        return None
    import numpy as np

    try:
        if len(rows) * rows[0].nbytes < LARGE_ARRAY or not rows[0].ndim:
            return None
        rows = [row if type(row) is np.ndarray else row.numpy() for row in rows]
    except (AttributeError, TypeError, RuntimeError):  # a tensor that NumPy has no view of
        return None
    dtype = rows[0].dtype
    plain = dtype.kind in "biufc" and dtype.isnative and all(row.dtype == dtype for row in rows)
    return Stack(rows, as_tensor) if plain else None
