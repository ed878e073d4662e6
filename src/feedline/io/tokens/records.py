"""The ways to cut a file of tokens into records: windows of one length, or documents."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from feedline.core.errors import DataError
from feedline.io.formats.file_index import FileIndex, RandomFile
from feedline.io.indexing.scanning import ScannedIndex, Spans
from feedline.io.tokens.layout import TokenLayout
from feedline.io.tokens.megatron import Idx

_PAGE_DOCUMENTS = 512
_SCAN_TOKENS = 1 << 20


class Windows(FileIndex):
    parses = False

    def __init__(self, layout: TokenLayout, length: int, overlap: int) -> None:
        self._dtype, self._offset, self._length = layout.dtype, layout.offset, length
        self._stride = (length - overlap) * layout.dtype.itemsize
        self.records = max(0, (layout.tokens - overlap) // (length - overlap))
        self.checksum = zlib.crc32(f"{layout.dtype.str} {layout.offset}".encode())

    def record(self, file: RandomFile, number: int) -> Any:
        return file.array(self._offset + number * self._stride, self._length, self._dtype)


class IdxDocuments(FileIndex):
    """Reads the `.idx` a page at a time, so that neither starting nor memory grows with the number of documents."""

    parses = False

    def __init__(self, file: RandomFile, idx: Idx, max_record_bytes: int) -> None:
        self._idx, self._dtype, self._limit = idx, idx.dtype, max_record_bytes
        self.records = idx.documents
        self.checksum = zlib.crc32(idx.offsets(file, 0, min(idx.documents, 64)).astype("<i8").tobytes())

    def record(self, file: RandomFile, number: int) -> Any:
        page, number = divmod(number, _PAGE_DOCUMENTS)
        offsets = file.remembered(page, lambda: self._page(file, page * _PAGE_DOCUMENTS), 9 * _PAGE_DOCUMENTS)
        start = offsets[number]
        if (size := offsets[number + 1] - start) > self._limit:
            raise _too_large(file, start, size, self._limit)
        return file.array(start, size // self._dtype.itemsize, self._dtype)

    def _page(self, file: RandomFile, start: int) -> array[int]:
        return array("q", self._idx.offsets(file, start, min(start + _PAGE_DOCUMENTS, self.records)).tobytes())


class CutDocuments(ScannedIndex):
    parses = False

    def __init__(self, spans: Spans, file: int, layout: TokenLayout, max_record_bytes: int) -> None:
        super().__init__(spans, file)
        self._dtype, self._limit = layout.dtype, max_record_bytes

    def record(self, file: RandomFile, number: int) -> Any:
        start, end = self.span(number)
        if end - start > self._limit:
            raise _too_large(file, start, end - start, self._limit)
        return file.array(start, (end - start) // self._dtype.itemsize, self._dtype)


@dataclass(frozen=True, repr=False)
class EndTokenScanner:
    """Ends a document after each `token`, and at the end of the file."""

    token: int
    layouts: Mapping[str, TokenLayout]
    """By the name of the file."""

    outdates_version_1 = False

    def __repr__(self) -> str:
        return f"documents up to {self.token} in {[(each.dtype.str, each.offset) for each in self.layouts.values()]}"

    def scan(self, file: BinaryIO, name: str, write: Callable[[bytes], object]) -> tuple[int, bool]:
        import numpy as np

        layout = self.layouts[name]
        width = layout.dtype.itemsize
        file.seek(layout.offset)
        documents, start = 0, layout.offset
        for first in range(0, layout.tokens, _SCAN_TOKENS):
            is_last = np.frombuffer(file.read(_SCAN_TOKENS * width), layout.dtype) == self.token
            is_last[-1] |= first + _SCAN_TOKENS >= layout.tokens
            ends = layout.offset + (first + 1 + np.flatnonzero(is_last)) * width
            if len(ends):
                write(np.stack([np.append(start, ends[:-1]), ends], axis=1).astype("<u8").tobytes())
                documents, start = documents + len(ends), int(ends[-1])
        return documents, False


def _too_large(file: RandomFile, start: int, size: int, limit: int) -> DataError:
    return DataError(
        f"{file.name}, byte {start:,}: the document has {size:,} bytes, more than max_record_bytes={limit:,}.\n"
        "Raise max_record_bytes if it is sound, or read windows with length=."
    )
