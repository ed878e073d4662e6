"""A reader's input of paths, as one lane reads it."""

import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from feedline.core.context import Context
from feedline.core.marks import Position
from feedline.core.stage import Trait
from feedline.io.fingerprints import base_name
from feedline.io.listing import as_path
from feedline.io.reading.settings import ReadSettings

# Taking a position costs more than taking a path, and a restore passes over at most this many paths for it.
_POSITION_SPACING = 16
_END = object()


class PathInput:
    """Reads paths by their index, forwards only, and knows the position before the one that it has moved to."""

    def __init__(self, ctx: Context, stage: ReadSettings, position: Any) -> None:
        self._ctx = ctx
        paths = stage.source.inputs[0] if stage.dealt else stage.source
        self.reads_from_start = (
            position is not None
            and Trait.REREADS in paths.traits
            and position["mark"] is None
            and position["skip"] == position["count"]
        )
        """A restore has to run the input from its start, so the paths on the way can be checked at no cost."""
        self._stream = ctx.open(stage.source, None if self.reads_from_start else position)
        self._recent: Position | None = None
        self._put_back: list[str] = []

    def position_before(self, index: int) -> Position:
        """`index` must not lie before the last `move_to`."""
        return (self._recent or self._stream.position()).at(index)

    @property
    def next_index(self) -> int:
        return self._stream.count() - len(self._put_back)

    def move_to(self, index: int) -> None:
        if index < self.next_index:
            raise self._ctx.diverged("the saved position of its paths lies past a file that it was reading")
        if index > self.next_index:
            self._put_back.clear()
            if (missing := index - self._stream.count()) > self._stream.skip(missing):
                raise self._ended_early()
        if not self._put_back:
            self._note_position()

    def take(self) -> str | None:
        """Return the next path, or None at the end."""
        if self._put_back:
            return self._put_back.pop()
        self._note_position()
        if (item := next(self._stream.items, _END)) is _END:
            return None
        try:
            return as_path(item)
        except TypeError as error:
            error.add_note(f"{self._ctx.stage.label} reads a pipe of paths.")
            raise

    def pin(self, position: Position) -> None:
        """Go back to an earlier position for `position_before`, when no more is going to be read."""
        self._recent = position

    def put_back(self, path: str) -> None:
        self._put_back.append(path)

    def take_again(self, end: int) -> Iterator[str]:
        """Yield the paths up to the index `end`, which were there before the checkpoint."""
        for _ in range(self.next_index, end):
            if (path := self.take()) is None:
                raise self._ended_early()
            yield path

    def _note_position(self) -> None:
        if self._recent is None or self._stream.count() - self._recent.count >= _POSITION_SPACING:
            self._recent = self._stream.position()

    def _ended_early(self) -> Exception:
        return self._ctx.diverged(f"its paths end after {self._stream.count():,}, where there had been more")


def names_check(paths: Iterable[str], first: int) -> int:
    """A checksum of the base names of paths and of their indices. Those of two runs of paths add up to that of both."""
    return sum(zlib.crc32(os.fsencode(base_name(path)), n % 2**32) * (n + 1) for n, path in enumerate(paths, first))
