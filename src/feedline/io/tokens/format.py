"""Token files as a format, and the ways to cut one into records: windows of one length, or documents."""

from __future__ import annotations

import os
import re
import warnings
import zlib
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from feedline.core.errors import DataError
from feedline.io.formats.file_index import FileIndex, RandomFile, ScannedIndex
from feedline.io.formats.file_list import FileList
from feedline.io.formats.format import Format
from feedline.io.tokens.layout import TokenLayout, layout_of
from feedline.io.tokens.megatron import Idx

if TYPE_CHECKING:
    import numpy as np

_PAGE_DOCUMENTS = 512
_PAGE_BYTES = 9 * _PAGE_DOCUMENTS
_SCAN_TOKENS = 1 << 20
_LONGEST_PLAUSIBLE_DOCUMENT = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Tokens(Format):
    """The fields are the options of `read_tokens`. It has no `parse`, since it is always read by index."""

    length: int | None = None
    overlap: int = 0
    dtype: np.dtype[Any] | None = None
    offset: int = 0
    end_token: int | None = None
    idx_files: Mapping[str, tuple[str, int]] = field(default_factory=dict, repr=False)
    """The path and size of the `.idx` of each data file that has one, by that file's name."""

    def shape(self) -> dict[str, Any]:
        return {"window": self.length, "overlap": self.overlap, "end_token": self.end_token}

    def compression(self, head: bytes) -> None:
        """Bare tokens may start like gzip by chance, so `layout_of` goes by the name too."""

    def select(self, files: FileList) -> tuple[list[str], Self]:
        """Keep the data files, whichever file of a Megatron pair was named, and find the `.idx` of each."""
        data: list[str] = []
        for path in files.paths:
            if (named := _with_extension(path, "idx", "bin")) is None:
                data.append(path)
            elif named not in files.sizes:
                data.append(named)
        idx_of = {path: idx for path in data if (idx := _with_extension(path, "bin", "idx")) is not None}
        # A server is asked about each .idx only if the options leave something for it to say.
        needed = self.dtype is None or (self.length is None and self.end_token is None)
        files.look_for([*data, *(idx for idx in idx_of.values() if needed or not files.is_url(idx))])
        for path in data:
            if path not in files.sizes:
                idx, name = files.name(idx_of[path]), files.name(path)
                raise FileNotFoundError(f"{idx} has no {name} beside it.\nCopy both files.")
        found = {
            files.name(path): (idx if files.is_url(idx) else os.path.abspath(idx), files.sizes[idx] or 0)
            for path, idx in idx_of.items()
            if idx in files.sizes
        }
        return data, replace(self, idx_files=found)

    def index(self, file: RandomFile) -> FileIndex:
        layout = layout_of(file, self.idx_files.get(file.name), self.dtype, self.offset)
        if self.length is not None:
            return _Windows(layout, self.length, self.overlap)
        if self.end_token is not None:
            return _CutDocuments(file, layout, self.end_token)
        if layout.idx is not None:
            return _IdxDocuments(file, layout.idx, self.max_record_bytes)
        if layout.row:
            return _Windows(layout, layout.row, 0)
        raise ValueError(
            f"{file.name} has no .idx, so nothing says where its documents end.\n"
            "Pass end_token= to cut them at a token, or length= for windows."
        )


def _with_extension(path: str, old: str, new: str) -> str | None:
    end = r"(?=\?|$)" if FileList.is_url(path) else "$"
    swapped, found = re.subn(rf"\.{old}{end}", f".{new}", path, count=1)
    return swapped if found else None


class _Windows(FileIndex):
    parses = False

    def __init__(self, layout: TokenLayout, length: int, overlap: int) -> None:
        self._dtype, self._offset, self._length = layout.dtype, layout.offset, length
        self._stride = (length - overlap) * layout.dtype.itemsize
        self.records = max(0, (layout.tokens - overlap) // (length - overlap))
        self.checksum = zlib.crc32(f"{layout.dtype.str} {layout.offset}".encode())

    def record(self, file: RandomFile, number: int) -> Any:
        return file.array(self._offset + number * self._stride, self._length, self._dtype)


class _IdxDocuments(FileIndex):
    """Reads the `.idx` a page at a time, so that neither starting nor memory grows with the number of documents."""

    parses = False

    def __init__(self, file: RandomFile, idx: Idx, max_record_bytes: int) -> None:
        self._idx, self._dtype, self._limit = idx, idx.dtype, max_record_bytes
        self._width, self.records = idx.dtype.itemsize, idx.documents
        self.checksum = zlib.crc32(idx.offsets(file, 0, min(idx.documents, 64)).astype("<i8").tobytes())

    def record(self, file: RandomFile, number: int) -> Any:
        first = number - (at := number % _PAGE_DOCUMENTS)
        offsets = file.remembered(first, self._page, _PAGE_BYTES, file, first)
        start = offsets[at]
        if (size := offsets[at + 1] - start) > self._limit:
            raise DataError(
                f"{file.name}, byte {start:,}: the document has {size:,} bytes, more than "
                f"max_record_bytes={self._limit:,}.\nRaise that if it is sound, or read windows with length=."
            )
        return file.array(start, size // self._width, self._dtype)

    def _page(self, file: RandomFile, start: int) -> array[int]:
        return array("q", self._idx.offsets(file, start, min(start + _PAGE_DOCUMENTS, self.records)).tobytes())


class _CutDocuments(ScannedIndex):
    """Ends a document after each `token`, and at the end of the file."""

    parses = False

    def __init__(self, file: RandomFile, layout: TokenLayout, token: int) -> None:
        import numpy as np

        if layout.dtype.kind in "iu" and not np.iinfo(layout.dtype).min <= token <= np.iinfo(layout.dtype).max:
            raise ValueError(f"end_token={token} cannot occur in {file.name}, which holds {layout.dtype}.\nCheck both.")
        self._layout, self._dtype, self._token = layout, layout.dtype, token

    def scan(self, stream: BinaryIO) -> Iterator[Any]:
        import numpy as np

        layout, width = self._layout, self._dtype.itemsize
        stream.seek(start := layout.offset)
        for first in range(0, layout.tokens, _SCAN_TOKENS):
            is_last = np.frombuffer(stream.read(_SCAN_TOKENS * width), self._dtype) == self._token
            is_last[-1] |= first + _SCAN_TOKENS >= layout.tokens
            ends = layout.offset + (first + 1 + np.flatnonzero(is_last)) * width
            if len(ends):
                yield np.stack([np.append(start, ends[:-1]), ends], axis=1)
                start = int(ends[-1])

    def record(self, file: RandomFile, number: int) -> Any:
        start, end = self.span(number)
        if self.records == 1 and self._layout.tokens > _LONGEST_PLAUSIBLE_DOCUMENT:
            warnings.warn(
                f"end_token={self._token} ends no document in {file.name!r}. Check it, and dtype.", stacklevel=1
            )
        return file.array(start, (end - start) // self._dtype.itemsize, self._dtype)
