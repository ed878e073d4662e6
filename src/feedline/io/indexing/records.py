"""Records by their number, as a stage."""

from __future__ import annotations

import os
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from feedline.core.errors import DataError
from feedline.core.indices import Indices
from feedline.core.skips import SkipPolicy, log
from feedline.core.stage import Length, Share, Stage
from feedline.io.formats.format import Format
from feedline.io.indexing.index import Index, faults_in, open_index, stamp_of
from feedline.io.listing import Listing
from feedline.io.remote import is_url, redact
from feedline.stages.maps import Map

# Copies of a pipe in one process share a mapping, since each mapping holds a descriptor.
_mapped: WeakValueDictionary[bytes, Index] = WeakValueDictionary()


class Records:
    """Reads the record with a given number. It keeps no data file open, and pickles without the index."""

    def __init__(self, listing: Listing, format: Format) -> None:
        if urls := [path for path in listing.paths if is_url(path)]:
            raise ValueError(
                f"indexed=True needs local files, and {redact(urls[0])} is a URL.\nFetch it with fl.download first."
            )
        self.__name__ = str(listing)
        self._names = listing.paths
        self._paths = [os.path.abspath(path) for path in listing.paths]
        self._format = format
        self._key = os.urandom(16)
        index = _mapped[self._key] = open_index(self._paths, format)
        self._index: Index | None = index
        self._entries, self._firsts = index.entries, index.firsts

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_index": None}

    def __call__(self, record: int) -> Any:
        number = bisect_right(self._firsts, record) - 1
        name = self._names[number]
        start, end = (self._index or self._map()).span(record)
        with open(self._paths[number], "rb", 512) as file:
            if stamp_of(os.fstat(file.fileno()))[:2] != self._entries[number].stamp[:2]:
                raise _changed(name)
            file.seek(start)
            return self._format.first_record(file.read(end - start), file, name)

    def report_faults(self, title: str, policy: SkipPolicy | None) -> int:
        """Raise the first fault, or log those that the index leaves out, and return their number."""
        count = 0
        damaged = (name for name, entry in zip(self._names, self._entries, strict=True) if entry.damaged)
        for error in (error for name in damaged for error in faults_in(name, self._format)):
            if policy is None or (callable(policy.on_error) and policy.on_error(error) is False):
                raise error
            if policy.max_skips is not None and count >= policy.max_skips:
                error.add_note(f"{title} has already skipped max_skips={policy.max_skips:,} errors.")
                raise error
            log.warning("%s skipped an error. DataError: %s", title, str(error).partition("\n")[0])
            count += 1
        return count

    def _map(self) -> Index:
        index = _mapped.get(self._key) or open_index(self._paths, self._format)
        for name, entry, expected in zip(self._names, index.entries, self._entries, strict=True):
            if entry.records != expected.records:
                raise _changed(name)
        self._index = _mapped[self._key] = index
        return index


def _changed(name: str) -> DataError:
    return DataError(f"{name} has changed since it was indexed.\nBuild the pipe again, which renews the index.")


@dataclass(frozen=True, eq=False, repr=False)
class IndexedRead(Stage):
    title: str
    listing: Listing
    records: Records
    skipped: int
    """The errors that were left out of the index. A loader counts them once."""

    name = "indexed read"

    @property
    def label(self) -> str:
        return f"{self.title}({self.listing}, indexed=True)"

    @property
    def indexed(self) -> bool:
        return True

    def shape(self) -> dict[str, Any]:
        return {"reader": self.title, **self.listing.shape(), "length": len(self.records)}

    def length(self, share: Share) -> Length:
        return len(self.records)

    def take(self, indices: Indices) -> Stage:
        return Map(indices, self.records, title=self.title, node=self.node, made_at=self.made_at)
