"""Sending a lane's marks from its host to the trainer, at a cost that does not grow with the lane's buffers.

Most marks are never saved, so they stay pickled until one is. And a shuffle's marks share lists of indices that are as
long as its buffer, and are only ever appended to. Of such a list, each reply carries just the new end.
"""

from __future__ import annotations

import io
import itertools
import pickle
from functools import cached_property
from typing import Any

from feedline.core.marks import CheckedPosition, LazyMark, Position, SharedNumbers
from feedline.run.hosting.messages import PackedMarks, Piece

_Sent = dict[int, tuple[SharedNumbers, int, int]]
"""By `id`, the shared lists in a reply: each with its key and the length that it had."""

_keys = itertools.count()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, earlier: _Sent) -> None:
        super().__init__(file, protocol=5)
        self._earlier = earlier
        self.sent: _Sent = {}
        self.growth: dict[int, bytes] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not SharedNumbers:
            return NotImplemented
        _, key, length = self._earlier.get(id(value)) or (value, next(_keys), 0)
        self.sent[id(value)], self.growth[key] = (value, key, len(value)), value[length:].tobytes()
        return SharedNumbers, (key,)


class _Unpickler(pickle.Unpickler):
    lists: dict[int, SharedNumbers]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.lists.__getitem__ if found is SharedNumbers else found


class MarkSender:
    def __init__(self) -> None:
        self._sent: _Sent = {}

    def pack(self, marks: list[Any]) -> PackedMarks:
        pickler = _Pickler(file := io.BytesIO(), self._sent)
        pickler.dump(marks)
        self._sent = pickler.sent
        return PackedMarks(file.getvalue(), pickler.growth)


class ReceivedMarks:
    """The marks of one reply. `earlier` are those of the reply before it from the same opening."""

    def __init__(self, packed: PackedMarks, earlier: ReceivedMarks | None) -> None:
        self._pickled = packed.pickled
        self._parts: dict[int, list[bytes]] = {}
        for key, more in packed.growth.items():
            # The list of parts is shared with earlier replies, as the list of numbers was with earlier marks.
            self._parts[key] = parts = [] if earlier is None else earlier._parts.get(key, [])
            parts.append(more)

    def position(self, piece: Piece, index: int) -> Position:
        position = Position(piece.outputs, piece.skip, LazyMark(self._mark, index))
        return CheckedPosition(position, piece.traces[-1]) if piece.skip and piece.traces else position

    def _mark(self, skip: int, index: int) -> Any:
        mark = self._unpickled[index]
        return mark.compute(skip, *mark.arguments) if isinstance(mark, LazyMark) else mark

    @cached_property
    def _unpickled(self) -> list[Any]:
        unpickler = _Unpickler(io.BytesIO(self._pickled))
        unpickler.lists = {key: SharedNumbers(b"".join(parts[:])) for key, parts in self._parts.items()}
        marks: list[Any] = unpickler.load()
        return marks
