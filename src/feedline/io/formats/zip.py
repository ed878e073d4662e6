"""Zip archives."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from feedline.io.formats.format import Block, FilePosition, Format, in_blocks
from feedline.io.formats.tar import member_path
from feedline.io.source import CHUNK_BYTES, Source, raise_unless_damage

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

_ENTRY_BYTES = 256


@dataclass(frozen=True, kw_only=True)
class Zip(Format):
    """Each file as `(path, bytes)`, in the archive's order. An offset is the number of a file."""

    unit = "member"

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        with _opened(source) as (archive, entries):
            records = (
                (number, entries[number].file_size + _ENTRY_BYTES, self._read(source, archive, entries[number]))
                for number in range(len(entries))[start[0] : stop]
            )
            yield from in_blocks(records, self.unit)

    def boundary(self, source: Source, part: int, whole: int) -> int:
        with _opened(source) as (_, entries):
            return len(entries) * part // whole

    def _read(self, source: Source, archive: "ZipFile", entry: "ZipInfo") -> Any:
        place = f"member {entry.filename} at byte {entry.header_offset:,}"
        if entry.file_size > self.max_record_bytes:
            return source.too_large(place, self.max_record_bytes)
        try:
            with archive.open(entry) as member:
                # In pieces, since one large read unpacks everything before it holds the result against the stated size.
                data = b"".join(iter(partial(member.read, CHUNK_BYTES), b""))
        except _damage() as error:
            raise_unless_damage(error)
            return source.fault(place, f"it cannot be unpacked ({str(error) or 'it is cut'})")
        return member_path(source.name, entry.filename), data


@contextmanager
def _opened(source: Source) -> "Iterator[tuple[ZipFile, list[ZipInfo]]]":
    import zipfile

    with source.random_access() as file:
        try:
            archive = zipfile.ZipFile(file)
        except _damage() as error:
            raise_unless_damage(error)
            raise source.broken(
                f"is cut, damaged or not a zip archive: its directory is unreadable ({error})"
            ) from None
        with archive:
            # macOS keeps file attributes in members of its own.
            yield (
                archive,
                [e for e in archive.infolist() if not (e.filename[-1:] == "/" or e.filename[:9] == "__MACOSX/")],
            )


def _damage() -> tuple[type[Exception], ...]:
    """What `zipfile` and the libraries below it raise on bad data."""
    import lzma
    import struct
    import zipfile

    return zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, RuntimeError, ValueError, OSError
