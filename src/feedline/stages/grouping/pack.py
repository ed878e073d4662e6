"""`pack`: which sequences, or parts of them, go into which row."""

from __future__ import annotations

import sys
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from feedline.core.backlog import MAX_AGE, Backlog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.stage import ENDLESS, Length, Share, Trait, Unary
from feedline.core.stream import Cursor
from feedline.core.traces import blame, locate


@dataclass(frozen=True, eq=False, repr=False)
class Pack(Unary):
    row_length: int
    cuts: bool
    end_token: Any
    pad: Any
    too_long: Literal["raise", "truncate", "drop"]
    buffer: BufferSpec

    name = "pack"
    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.PORTABLE | Trait.REREADS.when(not self.cuts and self.buffer == BufferSpec(None))

    @property
    def label(self) -> str:
        return f"pack({self.row_length}{'' if self.cuts else ', split=False'})"

    def shape(self) -> dict[str, Any]:
        shape = {"length": self.row_length, "split": self.cuts, "end_token": self.end_token is not None}
        return shape if self.cuts else shape | limits(self.buffer) | {"too_long": self.too_long}

    def length(self, share: Share) -> Length:
        return ENDLESS if self.source.length(share) == ENDLESS else None

    def open(self, ctx: Context, mark: Any) -> Cursor:
        spec = BufferSpec(1) if self.cuts else self.buffer
        backlog = Backlog(ctx, self.source, spec, None if mark is None else mark["backlog"])
        packer = (_Cutter if self.cuts else _Fitter)(self, backlog, 0 if mark is None else int(mark["used"]))
        return Cursor(packer.items(), lambda: {"backlog": backlog.mark(), "used": packer.used}, trace=backlog.trace)


class _Packer:
    def __init__(self, stage: Pack, backlog: Backlog, used: int) -> None:
        from feedline.stages.grouping.rows import Rows

        self._stage, self._backlog = stage, backlog
        self._rows = Rows(stage.row_length, stage.end_token, stage.pad)
        self.used = used
        """How many tokens of a sequence that has been cut are in rows already."""

    def _place(self, index: int) -> str:
        return locate(self._backlog.input.trace(), self._backlog.held[index])

    def _fields(self, index: int) -> tuple[dict[str, Any], int]:
        try:
            return self._rows.fields(self._backlog.held[index])
        except Exception as error:
            raise blame(error, self._stage.label, self._place(index))  # noqa: B904 - it is chained

    def items(self) -> Iterator[dict[str, Any]]:
        raise NotImplementedError


class _Cutter(_Packer):
    """Lays the sequences end to end, and holds only the one that a row's end has cut."""

    def items(self) -> Iterator[dict[str, Any]]:
        backlog, row_length = self._backlog, self._stage.row_length
        segments: list[dict[str, Any]] = []
        lengths: list[int] = []
        room = row_length
        while (index := backlog.oldest if backlog.held else backlog.pull()) is not None:
            fields, length = self._fields(index)
            if length <= self.used:
                if self.used:
                    raise backlog.input.ctx.diverged(f"a sequence that {self._stage.label} had cut is now shorter")
                backlog.release(index)
            while backlog.held:
                start, taken = self.used, min(room, length - self.used)
                whole = taken == length
                segments.append(
                    fields if whole else {name: part[start : start + taken] for name, part in fields.items()}
                )
                lengths.append(taken)
                room, self.used = room - taken, start + taken
                if self.used == length:
                    self.used = 0
                    backlog.release(index)
                if not room:
                    yield self._rows.row(segments, lengths)
                    segments, lengths, room = [], [], row_length
        if segments:
            yield self._rows.row(segments, lengths)


class _Fitter(_Packer):
    """Takes the oldest sequences while they fit, and then the longest that does.

    Always taking the best fit would leave the awkward lengths to pile up, and make a restore reach back without bound.
    """

    def __init__(self, stage: Pack, backlog: Backlog, used: int) -> None:
        super().__init__(stage, backlog, used)
        self._sequences: dict[int, tuple[dict[str, Any], int]] = {}
        self._by_length: dict[int, deque[int]] = {}
        self._lengths: list[int] = []
        """The keys of `_by_length`, sorted. There are never more than a row has tokens, however long the buffer is."""

    def _admit(self, index: int) -> None:
        stage = self._stage
        fields, length = self._fields(index)
        if length > stage.row_length:
            if stage.too_long == "raise":
                counted = " with its end token" if stage.end_token is not None else ""
                raise DataError(
                    f"{stage.label} cannot fit {self._place(index)}, of {length:,} tokens{counted}, into a row.\n"
                    'Pass too_long="truncate" or "drop", or split=True to cut it across rows.'
                )
            fields, length = (self._rows.truncated(fields), stage.row_length) if stage.too_long != "drop" else ({}, 0)
        if not length:
            self._backlog.release(index)
            return
        self._sequences[index] = fields, length
        if length not in self._by_length:
            self._by_length[length] = deque()
            insort(self._lengths, length)
        self._by_length[length].append(index)

    def _take(self, length: int) -> dict[str, Any]:
        """The oldest sequence of a length."""
        waiting = self._by_length[length]
        index = waiting.popleft()
        if not waiting:
            del self._by_length[length], self._lengths[bisect_left(self._lengths, length)]
        self._backlog.release(index)
        return self._sequences.pop(index)[0]

    def items(self) -> Iterator[dict[str, Any]]:
        backlog, row_length = self._backlog, self._stage.row_length
        max_age = MAX_AGE * (self._stage.buffer.buffer_size or sys.maxsize)
        for held in list(backlog.held):
            self._admit(held)
        while True:
            segments: list[dict[str, Any]] = []
            lengths: list[int] = []
            room = row_length
            while room:
                while not backlog.full and backlog.read - backlog.oldest < max_age:
                    if (index := backlog.pull()) is None:
                        break
                    self._admit(index)
                if not (fitting := bisect_right(self._lengths, room)):
                    break
                if (length := self._sequences[backlog.oldest][1]) > room:
                    length = self._lengths[fitting - 1]
                segments.append(self._take(length))
                lengths.append(length)
                room -= length
            if not segments:
                return
            yield self._rows.row(segments, lengths)
