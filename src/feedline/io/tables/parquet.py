"""Parquet's rows by their number. A row group is a block."""

from __future__ import annotations

import io
import zlib
from array import array
from dataclasses import dataclass
from typing import Any

from feedline.io.formats.file_index import FileIndex, RandomFile
from feedline.io.formats.format import MAX_MEMBER_BYTES
from feedline.io.formats.parquet import OpenParquet, Parquet
from feedline.io.source import Source, raise_unless_damage
from feedline.io.tables.row_block import RowBlock, block_too_large

_MAGIC = b"PAR1"
_MAX_FOOTER_BYTES = 1 << 28
_PARSED_FOOTER_FACTOR = 8
"""About how much larger a footer is in memory than in its file."""


@dataclass(frozen=True, kw_only=True)
class IndexedParquet(Parquet):
    def index(self, file: RandomFile) -> FileIndex:
        return _RowGroups(self, file)


class _RowGroups(FileIndex):
    def __init__(self, format: Parquet, file: RandomFile) -> None:
        footer = _footer(file)
        groups = _open(format, file, _parse(footer)).groups()
        self._format, self._footer_bytes = format, len(footer)
        self._groups = array("q", [number for number, _ in groups])
        self.blocks = [count for _, count in groups]
        self.records, self.checksum = sum(self.blocks), zlib.crc32(footer)

    def block(self, file: RandomFile, number: int) -> RowBlock:
        group, limit = self._groups[number], max(self._format.max_record_bytes, MAX_MEMBER_BYTES)
        weight = _PARSED_FOOTER_FACTOR * self._footer_bytes
        metadata = file.remembered("footer", lambda: _parse(_footer(file)), weight)
        if file.local_path is None:
            ranges = _column_ranges(_open(self._format, file, metadata).file, group, self._format.columns)
            file = _Fetched(file, ranges, limit)
        batches, size = [], 0
        for batch in _open(self._format, file, metadata).batches(group):
            batches.append(batch)
            if (size := size + batch.nbytes) > limit:
                raise block_too_large(file.name, f"row group {group}", limit)
        return RowBlock(batches, file.name, sum((self.blocks or ())[:number]), self._format.max_record_bytes)


def _open(format: Parquet, file: RandomFile, metadata: Any) -> OpenParquet:
    stream = file.stream()
    return OpenParquet(format, Source(stream, file.name, seekable=True), stream, metadata)


def _footer(file: RandomFile) -> bytes:
    """The footer with its length and magic number, or nothing if there is none. PyArrow would fetch 64 KiB or more."""
    end = file.read(max(0, file.size - 8), min(8, file.size))
    size = int.from_bytes(end[:4], "little") + 8
    return file.read(file.size - size, size) if end[4:] == _MAGIC and size <= min(file.size, _MAX_FOOTER_BYTES) else b""


def _parse(footer: bytes) -> Any:
    """`None` leaves it to `OpenParquet` to try, and to say what is wrong."""
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_metadata(io.BytesIO(_MAGIC + footer))
    except Exception as error:
        raise_unless_damage(error)
        return None


def _column_ranges(file: Any, number: int, columns: tuple[str, ...] | None) -> list[tuple[int, int]]:
    """Where the chosen columns of a row group lie in a `ParquetFile`. Neighbours are joined."""
    prefixes = ("",) if columns is None else tuple(f"{name}." for name in columns)
    chosen = [index for index, column in enumerate(file.schema) if f"{column.path}.".startswith(prefixes)]
    try:
        # `column` below aborts the process on metadata that is encrypted or unsound. Reading no rows raises instead.
        next(file.reader.iter_batches(0, [number], chosen, use_threads=False), None)
    except Exception as error:
        raise_unless_damage(error)
        return []
    ranges: list[tuple[int, int]] = []
    for chunk in map(file.metadata.row_group(number).column, chosen):
        start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
        end = start + chunk.total_compressed_size
        # Some writers leave a copy of a column's metadata between it and the next.
        joins = ranges and 0 <= start - ranges[-1][1] <= 1024
        ranges.append((ranges.pop()[0] if joins else start, end))
    return ranges


class _Fetched(RandomFile):
    """A URL of which some ranges have been fetched, each with one request, where PyArrow would send many."""

    def __init__(self, file: RandomFile, ranges: list[tuple[int, int]], limit: int) -> None:
        self.name, self.size, self._file = file.name, file.size, file
        fit = sum(end - start for start, end in ranges) <= limit
        self._pieces = [(start, file.read(start, end - start)) for start, end in ranges if fit]

    def read(self, offset: int, size: int) -> bytes:
        for start, data in self._pieces:
            if start <= offset and offset + size <= start + len(data):
                return data[offset - start : offset - start + size]
        return self._file.read(offset, size)
