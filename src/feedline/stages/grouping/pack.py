"""`pack`: which sequences, or parts of them, go into which row."""

from __future__ import annotations

import sys
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

from feedline.core.backlog import MAX_AGE, Backlog, ShortBacklog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.lineage import Segments
from feedline.core.stage import ENDLESS, Length, Share, Trait, Unary
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import MODULUS, Summed, blame, locate

if TYPE_CHECKING:
    from feedline.stages.grouping.rows import Rows, Tokens

_TOKENS_BETWEEN_POSITIONS = 1 << 18
"""Bounds what a restore reads to reach a sequence that was cut, where sequences are long."""


@dataclass(frozen=True, eq=False, repr=False)
class Pack(Unary):
    row_length: int
    cuts: bool
    end_token: Any
    pad: Any
    too_long: Literal["raise", "truncate", "drop"]
    buffer: BufferSpec
    keep: tuple[str, ...] = ()
    joins: bool = True
    """Otherwise it gives `Unjoined` rows, which `stacked_rows.py` makes into batches."""

    name = "pack"
    per_lane = True

    @property
    def traits(self) -> Trait:
        return (
            Trait.GROUPS_BY_CONTENT
            | Trait.CHECKSUMS
            | Trait.PORTABLE
            | Trait.REREADS.when(not self.cuts and self.buffer == BufferSpec(None))
        )

    @property
    def label(self) -> str:
        return f"pack({self.row_length}{'' if self.cuts else ', split=False'})"

    def shape(self) -> dict[str, Any]:
        shape = {"length": self.row_length, "split": self.cuts, "end_token": self.end_token is not None}
        return shape if self.cuts else shape | limits(self.buffer) | {"too_long": self.too_long}

    def length(self, share: Share) -> Length:
        return ENDLESS if self.source.length(share) == ENDLESS else None

    def open(self, ctx: Context, mark: Any) -> Cursor:
        from feedline.stages.grouping.rows import Rows  # It loads NumPy.

        rows = Rows(self.row_length, self.end_token, self.pad, self.keep)
        return (_Cutter if self.cuts else _Fitter)(self, rows, ctx, mark).cursor()

    def tokens(self, rows: Rows, item: Any, stream: Stream) -> Tokens:
        """Check the item that was last read from `stream`, and make it ready for rows."""
        try:
            return rows.tokens(item)
        except Exception as error:
            raise blame(error, self.label, locate(stream.trace(), item))  # noqa: B904 - `blame` has chained it


def _saved_checksum(mark: Any) -> int:
    """It stands for where every row so far has ended. After a change, or from a state of format 1, it starts afresh."""
    return 0 if mark is None else int(mark.get("rows", 0))


class _Cutter:
    """Lays the sequences end to end, and holds only the one that a row's end has cut."""

    def __init__(self, stage: Pack, rows: Rows, ctx: Context, mark: Any) -> None:
        self._stage, self._rows = stage, rows
        self._backlog = ShortBacklog(ctx, stage.source, None if mark is None else mark["backlog"])
        self._used = 0 if mark is None else int(mark["used"])
        """How many tokens of the sequence that has been cut are in rows already."""
        self._cut: Tokens = ()
        """That sequence."""
        self._saved = mark
        """The mark that it opened at, until that has been restored."""
        self._row_start = 0
        """The index of the first sequence in the row that is being filled."""
        self._lineage = Segments(self._backlog.input, lambda: self._row_start)
        self._checksum = _saved_checksum(mark)
        if mark is not None:
            ctx.on_restore(lambda: self._restore(mark, bool(ctx.run.shared.get("strict replay"))))

    def cursor(self) -> Cursor:
        return Cursor(self._items(), self._mark, trace=self._trace, lineage=self._lineage)

    def _trace(self) -> Summed:
        return Summed(self._backlog.trace(), self._checksum)

    def _mark(self) -> dict[str, Any]:
        if self._saved is not None:
            return {**self._saved, "backlog": self._backlog.mark(holding=self._used > 0)}
        mark = {"backlog": self._backlog.mark(holding=self._used > 0), "used": self._used, "rows": self._checksum}
        if self._used:
            mark["cut_length"], mark["cut_check"] = len(self._cut), self._rows.check(self._cut, self._used)
        return mark

    def _restore(self, mark: Any, strict: bool) -> None:
        """`strict` is for finding out whether the maps have changed. An ordinary restore lets them be random."""
        stream, used = self._backlog.input, self._used
        for item in self._backlog.restored:
            self._cut = self._stage.tokens(self._rows, item, stream)
        length, problem = len(self._cut), None
        if used and (length <= used or length != mark.get("cut_length", length)):
            problem = "is now longer" if length > mark.get("cut_length", length) else "is now shorter"
        elif used and strict and mark.get("cut_check") not in (None, self._rows.check(self._cut, used)):
            problem = "now has other tokens"
        if problem:
            raise stream.ctx.diverged(f"a sequence that {self._stage.label} had cut {problem}")
        self._saved = None

    def _items(self) -> Iterator[Any]:
        from numpy import concatenate, ndarray

        stage, rows, backlog, log = self._stage, self._rows, self._backlog, self._lineage.append
        stream, row_length = backlog.input, stage.row_length
        make_row = rows.row if stage.joins else rows.unjoined
        restored = [self._cut] if backlog.restored else []
        backlog.note()
        rows_between_positions = rows_left = max(1, _TOKENS_BETWEEN_POSITIONS // row_length)
        segments: list[Tokens] = []
        indices: list[int] = []
        lengths: list[int] = []
        room = row_length
        # `first_token` is where the row's first segment starts in its sequence, and `start` where the next one will.
        start = first_token = self._used
        read = stream.count()
        for index, tokens in enumerate(chain(restored, () if backlog.ended else stream.items), read - len(restored)):
            if index < read:
                pass  # The restore has made it ready.
            elif type(tokens) is not ndarray or tokens.dtype is not rows.plain_dtype or tokens.ndim != 1:
                tokens = stage.tokens(rows, tokens, stream)
            elif rows.plain_end is not None:
                tokens = concatenate((tokens, rows.plain_end))
            left = len(tokens) - start
            if room == row_length and not left % room and not stage.joins:
                # Joined rows would take all of it before the next is read, so its maker may be reusing the array.
                tokens = tokens.copy()
            while left >= room:
                segments.append(tokens[start : start + room])
                indices.append(index)
                lengths.append(room)
                left -= room
                self._used = start = start + room if left else 0
                self._cut, self._row_start = tokens, index
                self._checksum = (self._checksum * 31 + index * 65_537 + start * 257 + left) % MODULUS
                log((indices[0], first_token, *indices, *lengths))
                yield make_row(segments, lengths, 0)
                segments, indices, lengths, room, first_token = [], [], [], row_length, start
                if not (rows_left := rows_left - 1) or index >= backlog.due:
                    backlog.note()
                    rows_left = rows_between_positions
            if left:
                segments.append(tokens[start:] if start else tokens)
                indices.append(index)
                lengths.append(left)
                room, start = room - left, 0
        self._used, backlog.ended = 0, True
        if segments:
            log((indices[0], first_token, *indices, *lengths))
            yield make_row(segments, lengths, room)


class _Fitter:
    """Takes the oldest sequences while they fit, and then the longest that does.

    Always taking the best fit would leave the awkward lengths to pile up, and make a restore reach back without bound.
    """

    def __init__(self, stage: Pack, rows: Rows, ctx: Context, mark: Any) -> None:
        self._stage, self._rows = stage, rows
        self._backlog = Backlog(ctx, stage.source, stage.buffer, None if mark is None else mark["backlog"])
        self._sequences: dict[int, Tokens] = {}
        self._by_length: dict[int, deque[int]] = {}
        self._lengths: list[int] = []
        """The keys of `_by_length`, sorted. There are never more than a row has tokens, however long the buffer is."""
        self._row_start = 0
        """No sequence in the row that is being filled, or in the buffer, has a lower index."""
        self._lineage = Segments(self._backlog.input, lambda: self._row_start)
        self._checksum = _saved_checksum(mark)

    def cursor(self) -> Cursor:
        return Cursor(self._items(), self._mark, trace=self._trace, lineage=self._lineage)

    def _trace(self) -> Summed:
        return Summed(self._backlog.trace(), self._checksum)

    def _mark(self) -> dict[str, Any]:
        return {"backlog": self._backlog.mark(), "used": 0, "rows": self._checksum}

    def _admit(self, index: int) -> None:
        stage, backlog = self._stage, self._backlog
        tokens = stage.tokens(self._rows, backlog.held[index], backlog.input)
        if (length := len(tokens)) > stage.row_length:
            if stage.too_long == "raise":
                counted = " with its end token" if stage.end_token is not None else ""
                raise DataError(
                    f"{stage.label} cannot fit {locate(backlog.input.trace(), backlog.held[index])}, of {length:,} "
                    f"tokens{counted}, into a row.\n"
                    'Pass too_long="truncate" or "drop", or split=True to cut it across rows.'
                )
            tokens, length = (self._rows.truncated(tokens), stage.row_length) if stage.too_long != "drop" else ((), 0)
        if not length:
            backlog.release(index)
            return
        self._sequences[index] = tokens
        if (waiting := self._by_length.get(length)) is None:
            waiting = self._by_length[length] = deque()
            insort(self._lengths, length)
        waiting.append(index)

    def _items(self) -> Iterator[Any]:
        backlog, row_length, admit = self._backlog, self._stage.row_length, self._admit
        sequences, by_length, all_lengths, incoming = self._sequences, self._by_length, self._lengths, backlog.incoming
        max_age = MAX_AGE * (self._stage.buffer.buffer_size or sys.maxsize)
        for held in list(backlog.held):
            admit(held)
        oldest, make_row = backlog.oldest, self._rows.row if self._stage.joins else self._rows.unjoined
        while True:
            segments: list[Tokens] = []
            indices: list[int] = []
            lengths: list[int] = []
            room, self._row_start = row_length, oldest
            while room:
                while True:
                    while oldest not in sequences and oldest < backlog.read:
                        oldest += 1
                    if backlog.full or backlog.read - oldest >= max_age or (index := next(incoming, None)) is None:
                        break
                    admit(index)
                if not all_lengths or all_lengths[0] > room:
                    break
                if (length := len(sequences[oldest])) > room:
                    length = all_lengths[bisect_right(all_lengths, room) - 1]
                index = by_length[length].popleft()
                if not by_length[length]:
                    del by_length[length], all_lengths[bisect_left(all_lengths, length)]
                backlog.release(index)
                segments.append(sequences.pop(index))
                indices.append(index)
                lengths.append(length)
                room -= length
            if not segments:
                return
            self._lineage.append((min(indices), 0, *indices, *lengths))
            self._checksum = (self._checksum * 31 + sum(indices) * 257 + len(indices)) % MODULUS
            yield make_row(segments, lengths, room)
