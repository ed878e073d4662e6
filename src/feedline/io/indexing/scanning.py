"""Random access to files that have no table of their records, such as tar and JSON Lines, through a stored index."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from feedline.core.errors import DataError
from feedline.io.formats.file_index import FileIndex, RandomFile
from feedline.io.formats.format import BEGINNING, Format
from feedline.io.indexing.files import StoredFile, changed
from feedline.io.indexing.index import SPAN, Index, Scanner, open_index
from feedline.io.reading.opening import Storage

# Copies of a pipe in one process share a mapping, since each mapping holds a descriptor.
_mapped: WeakValueDictionary[bytes, Index] = WeakValueDictionary()


class Spans:
    """The stored index of some files. It pickles without the index, which a worker maps or builds for itself."""

    def __init__(self, files: Sequence[StoredFile], scanner: Scanner, storage: Storage) -> None:
        self._files, self._scanner, self._storage = files, scanner, storage
        self._key = os.urandom(16)
        index = _mapped[self._key] = open_index(files, scanner, storage)
        self._index: Index | None = index
        self.entries, self.firsts = index.entries, index.firsts

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_index": None}

    def span(self, record: int) -> tuple[int, int]:
        return (self._index or self._map()).span(record)

    def _map(self) -> Index:
        index = _mapped.get(self._key) or open_index(self._files, self._scanner, self._storage)
        for file, entry, expected in zip(self._files, index.entries, self.entries, strict=True):
            if entry[1:] != expected[1:]:
                raise changed(file.name)
        self._index = _mapped[self._key] = index
        return index


class ScannedIndex(FileIndex):
    """One file's part of a stored index."""

    def __init__(self, spans: Spans, file: int) -> None:
        self.records, self.checksum = spans.entries[file].records, spans.entries[file].checksum or 0
        self._spans, self._first = spans, spans.firsts[file]

    def span(self, number: int) -> tuple[int, int]:
        return self._spans.span(self._first + number)


class ParsedSpans(ScannedIndex):
    def __init__(self, spans: Spans, file: int, format: Format) -> None:
        super().__init__(spans, file)
        self._format = format

    def record(self, file: RandomFile, number: int) -> Any:
        start, end = self.span(number)
        file.verify()
        return self._format.first_record(file.read(start, end - start), file.stream(), file.name)


@dataclass(frozen=True, repr=False)
class FormatScanner:
    """Finds the records by parsing all of them."""

    format: Format

    def __repr__(self) -> str:
        return repr(self.format)

    @property
    def outdates_version_1(self) -> bool:
        return self.format.has_side_files

    def scan(self, file: BinaryIO, name: str, write: Callable[[bytes], object]) -> tuple[int, bool]:
        """A span reaches to the next record."""
        source = self.format.open(file, name, seekable=True)
        if not source.seekable:
            raise ValueError(
                f"{name} is compressed or in UTF-16, so its records cannot be reached by their offsets.\n"
                "Unpack it, rewrite it with write_shards, or leave out indexed=True."
            )
        records, damaged = 0, False
        start: int | None = None
        try:
            # With no line number to start from, blocks locate their items by offset.
            for block in self.format.blocks(source, (0, 0), None):
                for index, item in enumerate(block.items):
                    offset = block.locate(index)
                    if start is not None:
                        write(SPAN.pack(start, offset))
                    start = None if type(item) is DataError or index in block.side_files else offset
                    records += start is not None
                damaged |= block.damaged
        except DataError:
            damaged = True
        if start is not None:
            write(SPAN.pack(start, source.stream.tell()))
        return records, damaged or source.warned


def faults_in(file: StoredFile, format: Format, storage: Storage) -> Iterator[DataError]:
    """Yield the errors that reading the file meets."""
    with storage.open(file.path, file.size) as stream:
        try:
            for block in format.blocks(format.open(stream, file.name, seekable=True), BEGINNING, None):
                yield from (item for item in block.items if block.damaged and type(item) is DataError)
        except DataError as error:
            yield error
