"""Where a reader's outputs lay in their files. It is logged once for each block of records, and not for each record."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import chain, islice
from typing import Any

from feedline.core.errors import DataError
from feedline.core.lineage import Runs
from feedline.core.origins import Origin, unknown
from feedline.core.traces import FilePlace, FilePlaces, Traces
from feedline.io.formats.format import BEGINNING, Block, FilePosition, Format
from feedline.io.reading.opening import Place, Storage
from feedline.io.remote import redact


class _File:
    """A file that was read from `start` on."""

    def __init__(self, format: Format, storage: Storage, path: str, size: int | None, start: FilePosition) -> None:
        self._format, self._storage, self._path, self._size, self._start = format, storage, path, size, start
        self.name = redact(path)

    @contextmanager
    def records(self, start: FilePosition, stop: int | None = None) -> Iterator[Iterator[Any]]:
        with self._storage.open(self._path, self._size, whole=False) as file:
            source = self._format.open(file, self.name, seekable=file.seekable())
            with closing(block.items for block in self._format.blocks(source, start, stop)) as blocks:
                yield chain.from_iterable(blocks)

    def _count(self, start: FilePosition, stop: int | None = None) -> int:
        with self.records(start, stop) as records:
            return sum(1 for _ in records)

    @cached_property
    def records_before(self) -> int:
        """The number of records before `start`."""
        if not self._start[0]:
            return 0
        if type(self._format).boundary is Format.boundary:
            # A format that is never divided among lanes need not be able to stop at an offset.
            return self._count(BEGINNING) - self._count(self._start)
        return self._count(BEGINNING, self._start[0])


class LoggedBlock:
    """What is kept of a block once its records are gone. They are known by their index in it."""

    def __init__(self, file: _File, place: Place, block: Block, earlier: int) -> None:
        self.file, self.unit, self.offsets = file, block.unit, _offsets(block)
        self._place, self._numbers = place, block.numbers
        self._earlier = earlier
        """The number of records from where reading began in the file up to this block."""

    @classmethod
    def first(
        cls, format: Format, storage: Storage, path: str, size: int | None, place: Place, block: Block
    ) -> LoggedBlock:
        return cls(_File(format, storage, path, size, place[:2]), place, block, 0)

    def next(self, place: Place, block: Block) -> LoggedBlock:
        return LoggedBlock(self.file, place, block, self._earlier + len(self.offsets))

    def path(self, key: int) -> str:
        return self.file.name

    def index(self, key: int) -> int:
        return self.file.records_before + self._earlier + key if self._numbers is None else self._numbers[key]

    def place(self, key: int) -> str:
        return str(FilePlace(self.file.name, self.unit, self.offsets[key]))

    def read(self, key: int) -> Any:
        passed = key if self._numbers is None else self._numbers[key] - self._place[2]
        with self.file.records(self._place[:2]) as records:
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


class ReadLineage(Runs[list[tuple[Any, int]]]):
    """An entry lists the blocks that take turns to give a record, each with the index of its next one."""

    recalls = True

    def origins(self, output: int) -> list[Origin]:
        firsts, entries = self._log
        if (at := bisect_right(firsts, output) - 1) < 0:
            return unknown()
        turns = entries[at]
        rounds, turn = divmod(output - firsts[at], len(turns))
        block, index = turns[turn]
        return [Origin(block, index + rounds)]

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
