"""Looking at each file of a listing when an indexed pipe is built."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

from feedline.core.errors import DataError
from feedline.core.skips import SkipPolicy, skip_all
from feedline.io.compression import MAGIC_BYTES
from feedline.io.formats.file_index import FileIndex, ScannedIndex
from feedline.io.formats.format import Format
from feedline.io.indexing.files import FileCaches, OpenFiles, StoredFile, sample_of
from feedline.io.indexing.lookup import threads_for
from feedline.io.indexing.records import IndexedRead
from feedline.io.indexing.scanning import ParsedIndex, complete_by_scanning, faults_in
from feedline.io.indexing.table import RecordTable
from feedline.io.listing import Listing
from feedline.io.reading.opening import Storage


class _LeftOut(FileIndex):
    """Stands for a file whose own table cannot be read."""

    records = 0

    def __init__(self, error: DataError) -> None:
        self.message = str(error)


def indexed_read(
    title: str, listing: Listing, format: Format, storage: Storage, policy: SkipPolicy | None
) -> IndexedRead:
    """The stage that reads a format by the files' own tables, or if they have none, by scanning them."""
    format = format.for_listings([listing])
    examined = _examine(listing, format, storage, skips=policy is not None)
    if scanned := [(file, index) for file, index in examined if isinstance(index, ScannedIndex)]:
        complete_by_scanning([file for file, _ in scanned], [index for _, index in scanned], format, storage)

    def faults() -> Iterator[DataError]:
        for file, index in examined:
            if isinstance(index, _LeftOut):
                yield DataError(index.message)
            elif isinstance(index, ScannedIndex) and index.damaged:
                yield from faults_in(file, index, format, storage)

    skipped = skip_all(faults(), policy, title)
    table = RecordTable(str(listing), [file for file, _ in examined], [index for _, index in examined], storage)
    return IndexedRead(title, listing, table, format.shape(), skipped, optional=format.can_stream)


def _examine(listing: Listing, format: Format, storage: Storage, *, skips: bool) -> list[tuple[StoredFile, FileIndex]]:
    """Sample each file, and ask the format for its index. URLs are examined many at a time."""

    def one(path: str, size: int | None) -> tuple[StoredFile, FileIndex]:
        stored = StoredFile.at(path, size)
        file = files.open(stored)
        try:
            index = format.index(file)
        except DataError as error:
            if not skips:
                raise
            index = _LeftOut(error)
        if isinstance(index, ScannedIndex) and format.compression(file.read(0, min(file.size, MAGIC_BYTES))):
            raise ValueError(f"{file.name} is compressed, so its records cannot be reached by offsets.\nUnpack it.")
        # The offsets of parsed records may have moved anywhere in a file that was written again, so its sample cannot
        # vouch for it.
        stored = stored._replace(sample=sample_of(file.read, file.size), strict=index is None)
        return stored, ParsedIndex(format, file.name) if index is None else index

    with closing(FileCaches(max_open_files=8)) as caches, closing(OpenFiles(storage, caches)) as files:
        if (threads := threads_for(listing.paths, storage)) == 1:
            return list(map(one, listing.paths, listing.sizes))
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(threads, "feedline-indexing") as pool, closing(files):
            return list(pool.map(one, listing.paths, listing.sizes))
