"""Zip archives."""

import copy
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from feedline.io.compression import BrokenStream, decompress
from feedline.io.formats.format import Block, FilePosition, Format, in_blocks
from feedline.io.formats.member_names import member_path, with_side_files
from feedline.io.source import CHUNK_BYTES, Source, raise_unless_damage

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

_ENTRY_BYTES = 256
_STORED, _BZIP2, _LZMA = 0, 12, 14
_LZMA_PIECE_BYTES = 4096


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
            for block in in_blocks(records, self.unit):
                yield with_side_files(source, block)

    def boundary(self, source: Source, part: int, whole: int) -> int:
        with _opened(source) as (_, entries):
            return len(entries) * part // whole

    def _read(self, source: Source, archive: "ZipFile", entry: "ZipInfo") -> Any:
        place = f"member {entry.filename} at byte {entry.header_offset:,}"
        if entry.file_size > self.max_record_bytes:
            return source.too_large(place, self.max_record_bytes)
        if entry.flag_bits & 1:
            return source.fault(place, "it is encrypted", "feedline takes no passwords: unpack the archive first.")
        try:
            data = _unpack(archive, entry)
        except _damage() as error:
            raise_unless_damage(error)
            return source.fault(place, f"it cannot be unpacked ({str(error) or 'it is cut'})")
        return member_path(source.name, entry.filename), data


def _unpack(archive: "ZipFile", entry: "ZipInfo") -> bytes:
    """Unpack a member, in little more memory than its entry states, however much it really holds."""
    if entry.compress_type != _BZIP2:
        # `zipfile` unpacks all that one read takes in before it holds the result against the stated size.
        piece = _LZMA_PIECE_BYTES if entry.compress_type == _LZMA else CHUNK_BYTES
        with archive.open(entry) as member:
            return b"".join(iter(partial(member.read, piece), b""))
    # Its smallest read of bzip2 data can unpack to gigabytes, so that is taken as it is stored.
    stored: Any = copy.copy(entry)
    stored.compress_type, stored.file_size, stored.CRC = _STORED, entry.compress_size, None
    data = bytearray()
    with archive.open(stored) as member:
        for more in decompress(iter(partial(member.read, CHUNK_BYTES), b""), "bzip2"):
            data += more
            if len(data) > entry.file_size:
                break
    if len(data) != entry.file_size or zlib.crc32(data) != entry.CRC:
        raise ValueError("its size or checksum is wrong")
    return bytes(data)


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

    return (
        BrokenStream,
        OverflowError,
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        struct.error,
        EOFError,
        RuntimeError,
        ValueError,
        OSError,
    )
