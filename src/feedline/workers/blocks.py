"""Shared memory that a worker fills while it makes a large batch, and not afterwards.

Stacking 32 images at the end would read each back from main memory. Moved to its place in the batch as soon as it is
made, an image is still in the processor's cache, and the next one reuses its memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

_WORTH_IT, _LEAST_ROW = 2 << 20, 32 << 10


class Blocks:
    """The blocks of the task in hand. A worker that shares memory with its caller sets `reserve`."""

    def __init__(self) -> None:
        self.reserve: Callable[[int], memoryview | None] | None = None
        """Gives memory that the caller gets with the task's result, or `None` if there is none to be had."""
        self.arrays: list[Any] = []

    def new(self, rows: int, like: Any) -> Any:
        """An array for `rows` arrays like this one, or `None` if that is not worth it or not possible."""
        import numpy as np

        plain = type(like) is np.ndarray and like.dtype.kind in "biufc" and like.dtype.isnative
        if self.reserve is None or not plain or like.nbytes < _LEAST_ROW or rows * like.nbytes < _WORTH_IT:
            return None
        if (memory := self.reserve(rows * like.nbytes)) is None:
            return None
        self.arrays.append(np.ndarray((rows, *like.shape), like.dtype, memory))
        return self.arrays[-1]

    def index_of(self, rows: Sequence[Any]) -> int | None:
        """The block that consists of just these rows, in this order."""
        for index, block in enumerate(self.arrays):
            if len(block) == len(rows) and all(
                row.__array_interface__ == own.__array_interface__ for row, own in zip(rows, block, strict=True)
            ):
                return index
        return None


blocks = Blocks()


class BatchFiller:
    """Moves the large arrays of each member of a batch into blocks. The first member says which fields those are."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._blocks: dict[Any, Any] | None = None

    def moved(self, member: Any, row: int) -> Any:
        """The member, or a copy of it in which rows of the blocks stand for its large arrays."""
        kind = type(member)
        fields = dict(member if kind is dict else enumerate(member if kind is tuple else [member]))
        if self._blocks is None:
            made = {name: blocks.new(self._size, value) for name, value in fields.items()}
            self._blocks = {name: block for name, block in made.items() if block is not None}
        if not self._blocks:
            return member
        for name, block in self._blocks.items():
            value: Any = fields.get(name)
            if type(value) is type(block) and (value.shape, value.dtype) == (block.shape[1:], block.dtype):
                block[row], fields[name] = value, block[row]
        return fields if kind is dict else tuple(fields.values()) if kind is tuple else fields[0]
