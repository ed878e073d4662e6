"""The stored index of files that have no table of their own: where each sound record starts and ends.

An index file is `MAGIC`, which holds the format's version; a pair of little-endian 64-bit offsets for each record; a
JSON list with an `Entry` for each file; and the length of that list's text, in 64 bits. Version 1 had no checksums.
"""

import hashlib
import io
import json
import mmap
import os
import struct
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple
from weakref import WeakSet

from feedline.core.errors import DataError
from feedline.core.progress import progress_bar
from feedline.core.terminal import printable
from feedline.io.cache.atomic import atomic_write
from feedline.io.formats.file_index import ScannedIndex
from feedline.io.formats.format import Format
from feedline.io.indexing.files import StoredFile
from feedline.io.reading.opening import Storage
from feedline.io.remote import identity, is_url
from feedline.io.source import CHUNK_BYTES

MAGIC = b"feedline index 2"
SPAN = struct.Struct("<QQ")
_READABLE = MAGIC, b"feedline index 1"
_LENGTH = struct.Struct("<Q")
_mappings: WeakSet[Any] = WeakSet()


class Entry(NamedTuple):
    stamp: list[int]
    """A local file's size, and the times of its last write and last change. For a URL, its size and its sample."""
    records: int
    damaged: bool
    """Reading it gives an error or a warning, which each new pipe has to give again."""
    checksum: int | None = None
    """Of the whole file."""


class Index:
    """An index file, mapped into memory. A file that is cut, or of an unknown version, raises `ValueError`."""

    def __init__(self, path: str) -> None:
        data: bytes | mmap.mmap
        with open(path, "rb") as file:
            # A mapping holds a descriptor, and a mix may have more sources than the process may have open files.
            if len(_mappings) < os.sysconf("SC_OPEN_MAX") // 4:
                _mappings.add(data := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            else:
                data = file.read()
        self._map = data
        table_end = len(data) - _LENGTH.size
        if table_end < len(MAGIC) or data[: len(MAGIC)] not in _READABLE:
            raise ValueError(f"{path} is not an index of this version.")
        table_start = table_end - _LENGTH.unpack_from(data, table_end)[0]
        self.entries = [Entry(*entry) for entry in json.loads(data[max(0, table_start) : table_end])]
        self.firsts = list(accumulate((entry.records for entry in self.entries), initial=0))
        """The number of each file's first record, and last the number of records."""
        if table_start != len(MAGIC) + SPAN.size * self.firsts[-1]:
            raise ValueError(f"{path} is damaged.")

    def span(self, record: int) -> tuple[int, int]:
        return SPAN.unpack_from(self._map, len(MAGIC) + SPAN.size * record)

    def copy_spans(self, file: int, target: BinaryIO) -> None:
        start, end = (len(MAGIC) + SPAN.size * first for first in self.firsts[file : file + 2])
        for offset in range(start, end, 1 << 20):
            target.write(self._map[offset : min(end, offset + (1 << 20))])

    def fits(self, stamps: list[list[int]]) -> bool:
        return [entry.stamp for entry in self.entries if entry.checksum is not None] == stamps


def open_index(
    files: Sequence[StoredFile], scanners: Sequence[ScannedIndex], format: Format, storage: Storage
) -> Index:
    """Map the index of these files, after reading those that are new or have changed."""
    from filelock import FileLock

    paths = [identity(file.path) if is_url(file.path) else os.path.realpath(file.path) for file in files]
    key = json.dumps([repr(format), paths, *scanners[0].stored_as])
    location = os.path.join(index_folder(), hashlib.blake2b(key.encode(), digest_size=16).hexdigest())
    stamps = list(map(_stamp, files))
    if (index := _load(location)) and index.fits(stamps):
        return index
    os.makedirs(index_folder(), exist_ok=True)
    # Of many ranks that start together, one reads the files and the others wait for its result.
    with FileLock(f"{location}.lock"):
        if not (index := _load(location)) or not index.fits(stamps):
            _build(location, files, stamps, scanners, format, storage, index)
        return Index(location)


def index_folder() -> str:
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform) or "~/.cache"
    return os.path.join(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual), "feedline", "indexes")


def _stamp(file: StoredFile) -> list[int]:
    if is_url(file.path):
        return [file.size, file.sample or 0]
    status = os.stat(file.path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _load(location: str) -> Index | None:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return Index(location)
    return None


def _build(
    location: str,
    files: Sequence[StoredFile],
    stamps: list[list[int]],
    scanners: Sequence[ScannedIndex],
    format: Format,
    storage: Storage,
    old: Index | None,
) -> None:
    entries: list[Entry] = []
    *starts, total = accumulate((file.size for file in files), initial=0)
    with atomic_write(location) as target, progress_bar("Indexing", total, in_bytes=True) as show:
        target.write(MAGIC)
        for number, (file, stamp, start) in enumerate(zip(files, stamps, starts, strict=True)):
            entry = None
            if old and len(old.entries) == len(files) and old.entries[number].stamp == stamp:
                entry = old.entries[number]
                if entry.checksum is None and format.has_side_files:  # Version 1 counted those as records.
                    entry = None
                else:
                    old.copy_spans(number, target)
            if entry is None or entry.checksum is None:
                with storage.open(file.path, file.size) as stream:
                    summed = _Checksummed(stream, show, start)
                    if entry is None:
                        buffered = io.BufferedReader(summed, CHUNK_BYTES)
                        entry = Entry(stamp, *_write_spans(scanners[number], buffered, file.name, target))
                    entry = entry._replace(checksum=summed.finish())
            entries.append(entry)
        show(total)
        table = json.dumps(entries).encode()
        target.write(table + _LENGTH.pack(len(table)))


def _write_spans(scanner: ScannedIndex, stream: BinaryIO, name: str, target: BinaryIO) -> tuple[int, bool]:
    """Return the number of records, and whether the file is damaged."""
    import numpy as np

    records, damaged = 0, False
    for found in scan(scanner, stream, name):
        if isinstance(found, DataError):
            damaged = True
        elif (spans := np.asarray(found, "<u8")).size:
            if spans.shape[1:] != (2,):
                raise TypeError(f"{type(scanner).__name__}.scan must yield lists of (start, end), not {found!r:.60}.")
            target.write(spans.tobytes())
            records += len(spans)
    return records, damaged or scanner.damaged


def scan(scanner: ScannedIndex, stream: BinaryIO, name: str) -> Iterator[Any]:
    """What a scan yields, and last a `DataError` that it raises. Every error names the file."""

    def named(error: Exception) -> Exception:
        if name not in str(error):
            error.add_note(printable(f"In scanning {name}."))
        return error

    try:
        for found in scanner.scan(stream):
            yield named(found) if isinstance(found, DataError) else found
    except DataError as error:
        yield named(error)
    except Exception as error:
        raise named(error)  # noqa: B904 - it is the same error


class _Checksummed(io.RawIOBase):
    """A file that takes its own checksum while it is scanned, so that it is read once. It also moves the bar."""

    def __init__(self, file: BinaryIO, show: Callable[[int], None], shown_before: int) -> None:
        self._file, self._show, self._shown_before = file, show, shown_before
        self._summed = self._checksum = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._file.tell()
        count: int = self._file.readinto(buffer)  # type: ignore[attr-defined]
        if start <= self._summed < start + count:
            self._checksum = zlib.crc32(memoryview(buffer)[self._summed - start : count], self._checksum)
            self._summed = start + count
        self._show(self._shown_before + start + count)
        return count

    def finish(self) -> int:
        """Read what the scan has left out, and return the checksum."""
        self._file.seek(self._summed)
        buffer = bytearray(CHUNK_BYTES)
        while self.readinto(buffer):
            pass
        return self._checksum
