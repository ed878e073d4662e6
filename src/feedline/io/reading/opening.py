"""Opening a file for a format, and reading one lane's part of it."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

from feedline.io.formats.format import BEGINNING, Block, Format
from feedline.io.local import locate, open_local, working_directory
from feedline.io.reading.dealing import Part
from feedline.io.remote import is_url, open_remote, redact, stop_ahead_at
from feedline.io.source import Source

_GOLDEN_RATIO = 0.6180339887498949
_STAMP_BYTES = 1024

Place = tuple[int, int, int]
"""A format's position, and the number of records before it where a part is chosen by their numbers."""


@dataclass(frozen=True)
class Storage:
    """How to reach files."""

    options: Mapping[str, Any] | None = field(default=None, repr=False)
    cache_dir: str | None = None
    cache_bytes: int | None = None
    concurrency: int | None = None
    """The number of URLs, or ranges of them, to fetch at once. `None` leaves it to the reader."""
    folder: str | None = None
    """Where relative paths start from. `None` is the working directory of the moment."""

    def locate(self, path: str) -> str:
        """The name by which this process reaches a local path."""
        return path if self.folder is None else locate(path, self.folder)

    def __getstate__(self) -> dict[str, Any]:
        """A worker may have another working directory, so a copy for it says which is meant."""
        return vars(replace(self, folder=self.folder or working_directory()))

    def open(self, path: str, size: int | None, *, whole: bool = True) -> BinaryIO:
        """Open a file. A URL starts loading in the background, gingerly unless the `whole` of it is wanted."""
        if is_url(path):
            return open_remote(path, self.options, self.cache_dir, self.cache_bytes, size=size, probing=not whole)
        return open_local(self.locate(path), size)


def stamp(file: BinaryIO, path: str, size: int | None) -> int:
    """A checksum of the file's base name, size and first bytes, by which a restore knows that it is the same file."""
    if not file.seekable():
        return 0
    if not is_url(path):
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
    head = file.read(_STAMP_BYTES)
    file.seek(0)
    return zlib.crc32(os.fsencode(f"{os.path.basename(redact(path))} {size} ") + head)


def read_part(
    format: Format, source: Source, part: Part, counted: bool, at: Place | None
) -> Iterator[tuple[Place, Block]]:
    """Yield the blocks of a part from the place `at` on. With `counted`, the part is measured in records."""
    if not part.is_whole and (counted or not format.can_divide(source)):
        yield from _by_number(format, source, part, 1 if counted else _spreading_step(part.whole), at)
        return
    stop = None if part.stop == part.whole else format.boundary(source, part.stop, part.whole)
    if at is not None:
        start = at[:2]
    else:
        start = (format.boundary(source, part.start, part.whole), 0) if part.start else BEGINNING
    if stop is not None and format.offsets_are_bytes:
        stop_ahead_at(source.stream, stop)
    if start[0] != stop:
        for block in format.blocks(source, start, stop):
            yield (*block.start, 0), block


def _by_number(
    format: Format, source: Source, part: Part, step: int, at: Place | None
) -> Iterator[tuple[Place, Block]]:
    """Read all of the file, and keep record `k` if `k * step`, modulo the whole, falls into the part."""
    offset, line, number = at or (*BEGINNING, 0)
    _, start, stop, whole = part
    for block in format.blocks(source, (offset, line), None):
        kept = [index for index in range(len(block.items)) if start <= (number + index) * step % whole < stop]
        yield (*block.start, number), block.only(kept)._replace(numbers=[number + index for index in kept])
        number += len(block.items)


def _spreading_step(whole: int) -> int:
    """With this step, any run of records falls into the parts in proportion, however many the file has."""
    step = int(whole * _GOLDEN_RATIO)
    while math.gcd(step, whole) != 1:
        step += 1
    return step
