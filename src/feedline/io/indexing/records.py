"""Records by their number, as a stage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from feedline.core.indices import Indices
from feedline.core.stage import Length, Share, Stage
from feedline.io.indexing.lookup import lookup
from feedline.io.indexing.table import RecordTable
from feedline.io.listing import Listing


@dataclass(frozen=True, eq=False, repr=False)
class IndexedRead(Stage):
    title: str
    listing: Listing
    records: RecordTable
    options: Mapping[str, Any] = field(default_factory=dict)
    """The reader's arguments that decide which records there are."""
    skipped: int = 0
    """The errors that were left out of the index. A loader counts them once."""
    optional: bool = True
    """Whether the reader can also stream, so that the user has passed `indexed=True`."""

    name = "indexed read"

    @property
    def label(self) -> str:
        return f"{self.title}({self.listing}{', indexed=True' * self.optional})"

    @property
    def indexed(self) -> bool:
        return True

    def shape(self) -> dict[str, Any]:
        files = {"files": len(self.listing.paths), "names and sizes": self.listing.digest}
        found = {"length": len(self.records), "fingerprint": self.records.fingerprint}
        return {"reader": self.title, **self.options, **files, **found}

    def length(self, share: Share) -> Length:
        return len(self.records)

    def take(self, indices: Indices) -> Stage:
        return replace(lookup(indices, self.records), title=self.title, node=self.node, made_at=self.made_at)

    def block_sizes(self) -> list[int]:
        """The number of records in each block. A file whose records can be read alone counts as one block."""
        return [size for index in self.records.indexes for size in index.blocks or [index.records] if size]

    def between_files(self, start: int, stop: int) -> Self:
        """The same stage over some of its files."""
        listing = self.listing.between(start, stop)
        old = self.records
        records = RecordTable(str(listing), old.files[start:stop], old.indexes[start:stop], old.storage)
        return replace(self, listing=listing, records=records)
