"""The records of several files under one numbering."""

from __future__ import annotations

import hashlib
import json
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from itertools import accumulate
from typing import Any

from feedline.io.formats.file_index import FileIndex
from feedline.io.indexing.files import FileCaches, OpenFiles, StoredFile
from feedline.io.reading.opening import Storage


class RecordTable:
    """Reads the record with a given number. It keeps nothing open, so it can be sent to a worker."""

    def __init__(self, name: str, files: Sequence[StoredFile], indexes: Sequence[FileIndex], storage: Storage) -> None:
        self.__name__ = name
        self.files, self.indexes, self.storage = files, indexes, storage
        self.firsts = list(accumulate((index.records for index in indexes), initial=0))
        """The number of each file's first record, and last the number of records."""

    def __len__(self) -> int:
        return self.firsts[-1]

    def __call__(self, record: int) -> Any:
        at = bisect_right(self.firsts, record) - 1
        index, number = self.indexes[at], record - self.firsts[at]
        with closing(FileCaches()) as caches, closing(OpenFiles(self.storage, caches)) as files:
            file = files.open(self.files[at])
            if index.blocks is None:
                return index.record(file, number)
            starts = list(accumulate(index.blocks, initial=0))
            block = bisect_right(starts, number) - 1
            return index.block(file, block)[number - starts[block]]

    def place(self, record: int) -> tuple[str, int]:
        """The file that holds a record, and the record's number within it."""
        at = bisect_right(self.firsts, record) - 1
        return self.files[at].name, record - self.firsts[at]

    @cached_property
    def fingerprint(self) -> str:
        """Stands for the content of the files, wherever they are."""
        parts = [
            [index.records, index.checksum, file.sample] for file, index in zip(self.files, self.indexes, strict=True)
        ]
        return hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).hexdigest()
