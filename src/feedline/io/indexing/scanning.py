"""Random access to files that have no table of their records, such as tar and JSON Lines, through a stored index."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from feedline.core.errors import DataError
from feedline.io.formats.file_index import RandomFile, ScannedIndex
from feedline.io.formats.format import BEGINNING, Format
from feedline.io.indexing.files import StoredFile, changed
from feedline.io.indexing.index import Index, open_index, scan
from feedline.io.reading.opening import Storage

# Copies of a pipe in one process share a mapping, since each mapping holds a descriptor.
_mapped: WeakValueDictionary[bytes, Index] = WeakValueDictionary()


def complete_by_scanning(
    files: Sequence[StoredFile], indexes: Sequence[ScannedIndex], format: Format, storage: Storage
) -> None:
    """Fill in the indexes from the stored index of their files, after scanning those that it does not know."""
    # Copies, since a circle of references would keep the mapping and its descriptor until the next collection.
    stored = _StoredIndex(files, list(map(copy, indexes)), format, storage)
    for file, index, entry, first in zip(files, indexes, stored.entries, stored.firsts, strict=False):
        index.records, index.checksum, index.damaged = entry.records, entry.checksum or 0, entry.damaged
        # Parsing checks the limit, and such a span also holds what lies between two records.
        limit = file.size if isinstance(index, ParsedIndex) else format.max_record_bytes
        index.span = partial(stored.span, file.name, limit, first)


class _StoredIndex:
    """Pickles without the index, which a worker maps or builds for itself. The arguments are those of `open_index`."""

    def __init__(self, files: Sequence[StoredFile], *arguments: Any) -> None:
        self._files, self._arguments = files, arguments
        self._key = os.urandom(16)
        index = _mapped[self._key] = open_index(files, *arguments)
        self._index: Index | None = index
        self.entries, self.firsts = index.entries, index.firsts

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_index": None}

    def span(self, name: str, limit: int, first: int, number: int) -> tuple[int, int]:
        start, end = span = (self._index or self._map()).span(first + number)
        if end - start > limit:
            raise DataError(
                f"{name}, byte {start:,}: the record has {end - start:,} bytes, more than max_record_bytes={limit:,}.\n"
                "Raise max_record_bytes if it is sound."
            )
        return span

    def _map(self) -> Index:
        index = _mapped.get(self._key) or open_index(self._files, *self._arguments)
        for file, entry, expected in zip(self._files, index.entries, self.entries, strict=True):
            if entry[1:] != expected[1:]:
                raise changed(file.name)
        self._index = _mapped[self._key] = index
        return index


class ParsedIndex(ScannedIndex):
    """Finds the records of a format that has no index of its own by parsing all of them."""

    counts_side_files = False
    """As the first release did. See `side_files.py`."""

    def __init__(self, format: Format, name: str) -> None:
        if type(format).first_record is Format.first_record:
            raise ValueError(f"{type(format).__name__} has no index for {name}.\nLeave out indexed=True, or write one.")
        self.format, self._name = format, name

    @property
    def stored_as(self) -> list[str]:
        return ["side files"] * self.counts_side_files  # Released indexes are stored under their format alone.

    def scan(self, stream: BinaryIO) -> Iterator[Any]:
        """A span reaches to the next record."""
        source = self.format.open(stream, self._name, seekable=True)
        if not source.seekable:
            raise ValueError(
                f"{self._name} is compressed or in UTF-16, so its records cannot be reached by their offsets.\n"
                "Unpack it, rewrite it with write_shards, or leave out indexed=True."
            )
        start: int | None = None
        try:
            # With no line number to start from, blocks locate their items by offset.
            for block in self.format.blocks(source, (0, 0), None):
                spans = []
                for index, item in enumerate(block.items):
                    offset = block.locate(index)
                    if start is not None:
                        spans.append((start, offset))
                    left_out = index in block.side_files and not self.counts_side_files
                    start = None if type(item) is DataError or left_out else offset
                self.damaged |= block.damaged
                yield spans
        except DataError:
            self.damaged = True
        self.damaged |= source.warned
        if start is not None:
            yield [(start, source.stream.tell())]

    def record(self, file: RandomFile, number: int) -> Any:
        start, end = self.span(number)
        file.verify()
        return self.format.first_record(file.read(start, end - start), file.stream(), file.name)


def faults_in(file: StoredFile, index: ScannedIndex, format: Format, storage: Storage) -> Iterator[DataError]:
    """Yield the errors that reading the file meets."""
    with storage.open(file.path, file.size) as stream:
        if not isinstance(index, ParsedIndex):
            yield from (found for found in scan(index, stream, file.name) if isinstance(found, DataError))
            return
        try:
            for block in format.blocks(format.open(stream, file.name, seekable=True), BEGINNING, None):
                yield from (item for item in block.items if block.damaged and type(item) is DataError)
        except DataError as error:
            yield error
