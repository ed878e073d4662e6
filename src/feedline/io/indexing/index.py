"""The index of a listing: where each sound record starts and ends.

An index file is `MAGIC`, which holds the format's version; a pair of little-endian 64-bit offsets for each record; a
JSON list with an `Entry` for each file; and the length of that list's text, in 64 bits.
"""

import hashlib
import json
import mmap
import os
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import BinaryIO, NamedTuple

from feedline.core.errors import DataError
from feedline.core.progress import progress_bar
from feedline.io.cache.atomic import atomic_write
from feedline.io.formats.format import BEGINNING, Format
from feedline.io.source import CHUNK_BYTES, Source

MAGIC = b"feedline index 1"
_SPAN = struct.Struct("<QQ")
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    stamp: list[int]
    """The file's size, and the times of its last write and last change."""
    records: int
    damaged: bool


class Index:
    """An index file, mapped into memory. A file that is cut, or of another version, raises `ValueError`."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            self._map = data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        table_end = len(data) - _LENGTH.size
        if table_end < len(MAGIC) or data[: len(MAGIC)] != MAGIC:
            raise ValueError(f"{path} is not an index of this version.")
        table_start = table_end - _LENGTH.unpack_from(data, table_end)[0]
        self.entries = [Entry(*entry) for entry in json.loads(data[max(0, table_start) : table_end])]
        self.firsts = list(accumulate((entry.records for entry in self.entries), initial=0))
        """The number of each file's first record, and last the number of records."""
        if table_start != len(MAGIC) + _SPAN.size * self.firsts[-1]:
            raise ValueError(f"{path} is damaged.")

    def span(self, record: int) -> tuple[int, int]:
        return _SPAN.unpack_from(self._map, len(MAGIC) + _SPAN.size * record)

    def copy_spans(self, file: int, target: BinaryIO) -> None:
        start, end = (len(MAGIC) + _SPAN.size * first for first in self.firsts[file : file + 2])
        for offset in range(start, end, 1 << 20):
            target.write(self._map[offset : min(end, offset + (1 << 20))])


def open_index(paths: Sequence[str], format: Format) -> Index:
    """Map the index of these files, after reading those that are new or have changed."""
    from filelock import FileLock

    key = json.dumps([repr(format), [os.path.realpath(path) for path in paths]])
    location = os.path.join(index_folder(), hashlib.blake2b(key.encode(), digest_size=16).hexdigest())
    stamps = [stamp_of(os.stat(path)) for path in paths]
    if (index := _load(location)) and [entry.stamp for entry in index.entries] == stamps:
        return index
    os.makedirs(index_folder(), exist_ok=True)
    # Of many ranks that start together, one reads the files and the others wait for its result.
    with FileLock(f"{location}.lock"):
        if not (index := _load(location)) or [entry.stamp for entry in index.entries] != stamps:
            _build(location, paths, stamps, format, index)
        return Index(location)


def index_folder() -> str:
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform) or "~/.cache"
    return os.path.join(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual), "feedline", "indexes")


def stamp_of(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def faults_in(path: str, format: Format) -> Iterator[DataError]:
    """Yield the errors that reading the file meets."""
    with open(path, "rb", CHUNK_BYTES) as file:
        try:
            for block in format.blocks(format.open(file, path, seekable=True), BEGINNING, None):
                yield from (item for item in block.items if block.damaged and type(item) is DataError)
        except DataError as error:
            yield error


def _load(location: str) -> Index | None:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return Index(location)
    return None


def _build(location: str, paths: Sequence[str], stamps: list[list[int]], format: Format, old: Index | None) -> None:
    entries: list[Entry] = []
    *starts, total = accumulate((stamp[0] for stamp in stamps), initial=0)
    with atomic_write(location) as target, progress_bar("Indexing", total, in_bytes=True) as show:
        target.write(MAGIC)
        for number, (path, stamp, start) in enumerate(zip(paths, stamps, starts, strict=True)):
            if old and len(old.entries) == len(paths) and old.entries[number].stamp == stamp:
                old.copy_spans(number, target)
                entries.append(old.entries[number])
                continue
            with open(path, "rb", CHUNK_BYTES) as file:
                source = format.open(file, path, seekable=True)
                if not source.seekable:
                    raise ValueError(
                        f"{path} is compressed or in UTF-16, so its records cannot be reached by their offsets.\n"
                        "Unpack it, rewrite it with write_shards, or leave out indexed=True."
                    )
                found = _scan(source, format, target, lambda offset, start=start: show(start + offset))  # type: ignore[misc]
            entries.append(Entry(stamp, *found))
        show(total)
        table = json.dumps(entries).encode()
        target.write(table + _LENGTH.pack(len(table)))


def _scan(source: Source, format: Format, target: BinaryIO, show: Callable[[int], None]) -> tuple[int, bool]:
    """Write the span of each sound record, which reaches to the next record. Return their count, and if any is bad."""
    records, damaged = 0, False
    start: int | None = None
    try:
        # With no line number to start from, blocks locate their items by offset.
        for block in format.blocks(source, (0, 0), None):
            show(block.start[0])
            for index, item in enumerate(block.items):
                offset = block.locate(index)
                if start is not None:
                    target.write(_SPAN.pack(start, offset))
                start = None if type(item) is DataError else offset
                records += start is not None
            damaged |= block.damaged
    except DataError:
        damaged = True
    if start is not None:
        target.write(_SPAN.pack(start, source.stream.tell()))
    return records, damaged
