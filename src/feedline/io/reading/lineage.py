"""Where a reader's outputs lay in their files. It is logged once for each block of records, and not for each record."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, TypeAlias

from feedline.core.errors import DataError
from feedline.core.lineage import SpanLog
from feedline.core.origins import UNKNOWN, MadeOf
from feedline.core.traces import FilePlace, FilePlaces, Traces
from feedline.io.formats.format import BEGINNING, Block, FilePosition, Format
from feedline.io.reading.opening import Place
from feedline.io.reading.settings import ReadSettings
from feedline.io.remote import redact


class _File:
    """A file that was read from `start` on."""

    def __init__(self, reader: ReadSettings, path: str, size: int | None, start: FilePosition) -> None:
        self._reader, self._path, self._size, self._start = reader, path, size, start
        self.name = redact(path)

    @contextmanager
    def records(self, start: FilePosition, stop: int | None = None) -> Iterator[Iterator[Any]]:
        format = self._reader.format
        with self._reader.storage.open(self._path, self._size, whole=False) as file:
            source = format.open(file, self.name, seekable=file.seekable())
            with closing(block.items for block in format.blocks(source, start, stop)) as blocks:
                yield chain.from_iterable(blocks)

    def _count(self, start: FilePosition, stop: int | None = None) -> int:
        with self.records(start, stop) as records:
            return sum(1 for _ in records)

    @cached_property
    def records_before(self) -> int:
        """The number of records before `start`."""
        if not self._start[0]:
            return 0
        if type(self._reader.format).boundary is Format.boundary:
            # A format that is never divided among lanes need not be able to stop at an offset.
            return self._count(BEGINNING) - self._count(self._start)
        return self._count(BEGINNING, self._start[0])


class LoggedBlock(NamedTuple):
    """What is kept of a block once its records are gone. They are known by their index in it."""

    file: _File
    start: Place
    unit: str
    offsets: Sequence[int]
    numbers: Sequence[int] | None
    earlier: int
    """The number of records from where reading began in the file up to this block."""

    @classmethod
    def first(cls, reader: ReadSettings, path: str, size: int | None, place: Place, block: Block) -> LoggedBlock:
        return cls(_File(reader, path, size, place[:2]), place, block.unit, _offsets(block), block.numbers, 0)

    def next(self, place: Place, block: Block) -> LoggedBlock:
        earlier = self.earlier + len(self.offsets)
        return LoggedBlock(self.file, place, block.unit, _offsets(block), block.numbers, earlier)

    def path(self, key: int) -> str:
        return self.file.name

    def index(self, key: int) -> int:  # type: ignore[override]
        return self.file.records_before + self.earlier + key if self.numbers is None else self.numbers[key]

    def place(self, key: int) -> str:
        return str(FilePlace(self.file.name, self.unit, self.offsets[key]))

    def read(self, key: int) -> Any:
        passed = key if self.numbers is None else self.numbers[key] - self.start[2]
        with self.file.records(self.start[:2]) as records:
            for record in islice(records, passed, None):
                if isinstance(record, DataError):
                    raise record
                return record
        raise DataError(f"{self.place(key)} is no longer there.\nPut the file back as it was when it was read.")


def _offsets(block: Block) -> Sequence[int]:
    """All that `block.locate` gives. The function itself may refer to the block's data, which must not be kept."""
    count, locate = len(block.items), block.locate
    if isinstance(listed := getattr(locate, "__self__", None), list | range):
        return listed[:count]
    if count and block.unit != "byte":
        span = range(locate(0), locate(count - 1) + 1)
        if len(span) == count and span[count // 2] == locate(count // 2):
            return span
    return list(map(locate, range(count)))


_Turns: TypeAlias = list[tuple[Any, int]]
"""The blocks that take turns to give a record, each with the index of its next one."""


class _Outputs:
    """Some of a reader's outputs as records. Most are never looked at, so each is found in the log only when it is."""

    def __init__(self, firsts: list[int], entries: list[_Turns], outputs: Sequence[int]) -> None:
        self._firsts, self._entries, self._outputs = firsts, entries, outputs

    def _find(self, output: int) -> tuple[LoggedBlock, int]:
        at = bisect_right(self._firsts, output) - 1
        rounds, turn = divmod(output - self._firsts[at], len(self._entries[at]))
        block, index = self._entries[at][turn]
        return block, index + rounds

    def path(self, key: int) -> str:
        return LoggedBlock.path(*self._find(key))

    def index(self, key: int) -> int:
        return LoggedBlock.index(*self._find(key))

    def place(self, key: int) -> str:
        return LoggedBlock.place(*self._find(key))

    def read(self, key: int) -> Any:
        return LoggedBlock.read(*self._find(key))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has only the entries that its outputs need."""
        after = sorted(set(map(bisect_right, repeat(self._firsts), self._outputs)))
        return _Outputs, ([self._firsts[at - 1] for at in after], [self._entries[at - 1] for at in after], ())


class ReadLineage(SpanLog[_Turns]):
    recalls = True

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        firsts, entries = self._log
        logged_from = firsts[0] if firsts else sys.maxsize
        if min(outputs, default=logged_from) >= logged_from:
            return [*zip(repeat(_Outputs(firsts, entries, outputs)), outputs)]
        return [UNKNOWN if output < logged_from else self.made_of([output])[0] for output in outputs]

    def traces(self, start: int, stop: int) -> Traces:
        files: list[str] = []
        units: list[str] = []
        offsets: list[int] = []
        firsts, entries = self._log
        at, output = self.find(start), start
        while output < stop:
            turns, first = entries[at], firsts[at]
            at += 1
            end = min(stop, firsts[at]) if at < len(firsts) else stop
            if len(turns) == 1:
                block, index = turns[0]
                files += [block.file.name] * (end - output)
                units += [block.unit] * (end - output)
                offsets += block.offsets[index + output - first : index + end - first]
            else:
                for step in range(output - first, end - first):
                    block, index = turns[step % len(turns)]
                    files.append(block.file.name)
                    units.append(block.unit)
                    offsets.append(block.offsets[index + step // len(turns)])
            output = end
        return Traces(range(start, stop), FilePlaces(files, units, offsets), self)
