"""Looking at each file of a listing when an indexed pipe is built."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from feedline.core.errors import DataError
from feedline.core.skips import SkipPolicy, skip_all
from feedline.io.formats.file_index import FileIndex, RandomFile
from feedline.io.formats.format import Format
from feedline.io.indexing.files import FileCaches, OpenFiles, StoredFile, sample_of
from feedline.io.indexing.lookup import threads_for
from feedline.io.indexing.records import IndexedRead
from feedline.io.indexing.scanning import FormatScanner, ParsedSpans, Spans, faults_in
from feedline.io.indexing.table import RecordTable
from feedline.io.listing import Listing
from feedline.io.reading.opening import Storage

T = TypeVar("T")


def examine(
    listing: Listing, storage: Storage, look: Callable[[RandomFile, str], T]
) -> tuple[list[StoredFile], list[T]]:
    """Sample each file, and call `look` with it and its path. URLs are examined many at a time."""

    def one(path: str, size: int | None) -> tuple[StoredFile, T]:
        stored = StoredFile.at(path, size)
        file = files.open(stored)
        found = look(file, path)
        return stored._replace(sample=sample_of(file.read, file.size)), found

    with closing(FileCaches(max_open_files=8)) as caches, closing(OpenFiles(storage, caches)) as files:
        if (threads := threads_for(listing.paths, storage)) == 1:
            results = list(map(one, listing.paths, listing.sizes))
        else:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(threads, "feedline-indexing") as pool, closing(files):
                results = list(pool.map(one, listing.paths, listing.sizes))
    return [stored for stored, _ in results], [found for _, found in results]


class _LeftOut(FileIndex):
    """Stands for a file whose own table cannot be read."""

    records = 0


def indexed_read(
    title: str,
    listing: Listing,
    format: Format,
    storage: Storage,
    policy: SkipPolicy | None,
) -> IndexedRead:
    """The stage that reads a format by the files' own tables, or if they have none, by scanning them."""

    def look(file: RandomFile, path: str) -> FileIndex | DataError | None:
        try:
            return format.index(file)
        except DataError as error:
            if policy is None:
                raise
            return error

    format = format.for_listings([listing])
    files, found = examine(listing, storage, look)
    indexes: list[FileIndex]
    if None in found:
        spans = Spans(files, FormatScanner(format), storage)
        indexes = [ParsedSpans(spans, number, format) for number in range(len(files))]
        damaged = (file for file, entry in zip(files, spans.entries, strict=True) if entry.damaged)
        skipped = skip_all((error for file in damaged for error in faults_in(file, format, storage)), policy, title)
        # Offsets may have moved anywhere in a file that was written again, so its sample cannot vouch for it.
        files = [file._replace(strict=True) for file in files]
    else:
        indexes = [each if isinstance(each, FileIndex) else _LeftOut() for each in found]
        skipped = skip_all((each for each in found if isinstance(each, DataError)), policy, title)
    records = RecordTable(str(listing), files, indexes, storage)
    return IndexedRead(title, listing, records, format.shape(), skipped)
