"""The files, or parts of files, that a reader has yet to read."""

from __future__ import annotations

import json
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO

from feedline.core.backlog import Backlog
from feedline.core.buffers import BufferSpec
from feedline.core.errors import DataError
from feedline.core.stage import ENDLESS, WHOLE
from feedline.io.formats.format import BEGINNING
from feedline.io.listing import as_path, sizes_of
from feedline.io.reading.dealing import Part, deal
from feedline.io.remote import is_url, redact

if TYPE_CHECKING:
    from feedline.core.context import Context
    from feedline.io.reading.stage import Read

_OPENED_AHEAD = 4
_FILES_IN_A_DEAL = 4096
# Up to here, counting the records takes no time, and sizes would say little about so few.
_COUNTED_BYTES = 1 << 20
_COUNTED_FILES = 256
_UNKNOWN_WEIGHT = 1 << 30


@dataclass(eq=False)
class FileTask:
    """A part of a file to read."""

    deal: int
    """The index in the input of the first path that was dealt together with this one."""
    number: int
    """Its place among the lane's tasks of that deal."""
    path: str
    size: int | None
    part: Part
    counted: bool
    file: BinaryIO | None = None


@dataclass
class _Deal:
    end: int
    turn: int
    check: int
    unfinished: int


class Feed:
    """Takes paths from the input, and makes tasks of them.

    With one lane, each path is a deal of its own. With more, every lane takes the same paths and works out the same
    deal. A path that comes again starts a new one, so that each pass of a cycled input is dealt by itself.
    The backlog holds a deal's paths until its last task is finished, so a restore can work the deal out again.
    """

    def __init__(self, ctx: Context, stage: Read, mark: Any) -> None:
        self._ctx = ctx
        self._stage = stage
        self._lane, self._lanes = ctx.share if stage.dealt else WHOLE
        self._paths = Backlog(ctx, stage.source, BufferSpec(1), None if mark is None else mark["paths"])
        self._waiting: deque[FileTask] = deque()
        self._deals: dict[int, _Deal] = {}
        self._undealt = self._turn = 0
        self._error: Exception | None = None
        self._mark = mark
        self.restored: dict[tuple[int, int], FileTask] = {}
        """The tasks that were being read at the checkpoint, by deal and number."""
        ctx.on_close(self._close)

    def restore(self, reading: set[tuple[int, int]]) -> None:
        mark = self._mark
        self._undealt, self._turn = mark["undealt"], mark["turn"]
        for first, end, turn, check in mark["deals"]:
            tasks = self._deal(first, end, turn)
            if self._deals[first].check != check:
                raise self._ctx.diverged("its files are not the ones, or not of the sizes, that they were")
            for task in tasks:
                if (first, task.number) in reading:
                    self.restored[first, task.number] = task
                elif mark["next"] is not None and [first, task.number] >= list(mark["next"]):
                    self._waiting.append(task)
                else:
                    self._deals[first].unfinished -= 1
        self._mark = None

    def take(self) -> FileTask | None:
        """Return the next task, or None at the end."""
        while not self._waiting:
            if self._error is not None:
                raise self._error
            if not self._deal_more():
                return None
        if is_url(self._waiting[0].path):
            self._open_ahead()
        self._mark = None
        return self._waiting.popleft()

    def finish(self, task: FileTask) -> None:
        self._deals[task.deal].unfinished -= 1
        self._release_if_finished(task.deal)

    def mark(self) -> Any:
        if self._mark is None:
            self._mark = {
                "paths": self._paths.mark(),
                "deals": [(first, deal.end, deal.turn, deal.check) for first, deal in self._deals.items()],
                "next": (self._waiting[0].deal, self._waiting[0].number) if self._waiting else None,
                "undealt": self._undealt,
                "turn": self._turn,
            }
        return self._mark

    def _open_ahead(self) -> None:
        """Start on the next URLs, so that the wait for a server's first byte passes while others are read."""
        at_once = self._stage.storage.concurrency or _OPENED_AHEAD + 1
        try:
            while len(self._waiting) < at_once and self._error is None and self._deal_more():
                pass
        except Exception as error:
            self._error = error
        for task in islice(self._waiting, at_once):
            if task.file is None and is_url(task.path):
                whole = task.part.is_whole and self._stage.format.offsets_are_bytes
                task.file = self._stage.storage.open(task.path, task.size, whole=whole)

    def _deal_more(self) -> bool:
        self._mark = None
        first = end = self._undealt
        seen: set[str] = set()
        most = self._most_in_a_deal()
        while end - first < most and (end in self._paths.held or self._paths.pull() is not None):
            if (path := self._path(end)) in seen:
                break
            seen.add(path)
            end += 1
        if end == first:
            return False
        self._waiting += self._deal(first, end, self._turn)
        # Moving the lanes on evens out what cannot be divided, so that no lane of an endless input goes without.
        self._undealt, self._turn = end, (self._turn + 1) % self._lanes
        self._release_if_finished(first)
        return True

    def _most_in_a_deal(self) -> float:
        if self._lanes == 1:
            return 1
        is_finite = self._stage.source.length(WHOLE) not in (None, ENDLESS)
        return ENDLESS if is_finite else max(_FILES_IN_A_DEAL, 16 * self._lanes)

    def _deal(self, first: int, end: int, turn: int) -> list[FileTask]:
        paths = [self._path(index) for index in range(first, end)]
        sizes = [self._stage.sizes.get(path) for path in paths]
        parts, counted, check = [Part(0)], False, 0
        if self._lanes > 1:
            weights, counted = self._weigh(paths, self._stage.sizes)
            parts = deal(weights, (self._lane - turn) % self._lanes, self._lanes)
            check = zlib.crc32(json.dumps(weights).encode())
        self._deals[first] = _Deal(end, turn, check, len(parts))
        return [FileTask(first, n, paths[part.file], sizes[part.file], part, counted) for n, part in enumerate(parts)]

    def _weigh(self, paths: list[str], listed: Mapping[str, int | None]) -> tuple[list[int], bool]:
        """Return what to balance, and whether it is the number of records, and not of bytes."""
        unlisted = [path for path in paths if path not in listed]
        looked_up = dict(zip(unlisted, sizes_of(unlisted, self._stage.storage.options), strict=True))
        sizes = [listed[path] if path in listed else looked_up[path] for path in paths]
        known = [size for size in sizes if size is not None]
        if len(known) == len(paths) <= _COUNTED_FILES and sum(known) <= _COUNTED_BYTES:
            counts = self._ctx.run.resources.get(("records in files", self._stage.node), dict[Any, int])
            for file in zip(paths, sizes, strict=True):
                if file not in counts:
                    counts[file] = sum(self._block_lengths(*file)) if file[1] else 0
            return [counts[file] for file in zip(paths, sizes, strict=True)], True
        usual = sum(known) // len(known) if known else _UNKNOWN_WEIGHT
        return [usual if size is None else size for size in sizes], False

    def _block_lengths(self, path: str, size: int | None) -> Iterator[int]:
        format = self._stage.format
        # The lanes that read the file report its damage.
        with self._stage.storage.open(path, size) as file, suppress(DataError):
            for block in format.blocks(format.open(file, redact(path), seekable=file.seekable()), BEGINNING, None):
                yield len(block.items)

    def _path(self, index: int) -> str:
        try:
            return as_path(self._paths.held[index])
        except TypeError as error:
            error.add_note(f"{self._stage.label} reads a pipe of paths.")
            raise

    def _release_if_finished(self, first: int) -> None:
        self._mark = None
        if not self._deals[first].unfinished:
            for index in range(first, self._deals.pop(first).end):
                self._paths.release(index)

    def _close(self) -> None:
        for task in self._waiting:
            if task.file is not None:
                task.file.close()
