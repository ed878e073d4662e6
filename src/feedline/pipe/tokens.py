"""`read_tokens`."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, Unpack

from feedline.core import checks
from feedline.core.terminal import printable
from feedline.io.formats.file_index import FileIndex, RandomFile
from feedline.io.formats.format import MAX_MEMBER_BYTES
from feedline.io.indexing.building import examine
from feedline.io.indexing.records import IndexedRead
from feedline.io.indexing.scanning import Spans
from feedline.io.indexing.table import RecordTable
from feedline.io.tokens.layout import TokenLayout, layout_of
from feedline.io.tokens.listing import completed, paired
from feedline.io.tokens.records import CutDocuments, EndTokenScanner, IdxDocuments, Windows
from feedline.pipe import Pipe
from feedline.pipe.reading import Paths, StorageOptions, listed, refuse_unknown, storage_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import DTypeLike, NDArray


def read_tokens(
    paths: Paths,
    *,
    length: int | None = None,
    overlap: int = 0,
    dtype: DTypeLike | None = None,
    offset: int = 0,
    end_token: int | None = None,
    max_record_bytes: int = MAX_MEMBER_BYTES,
    **options: Unpack[StorageOptions],
) -> Pipe[NDArray[Any]]:
    """The documents in files of token ids, or with `length`, windows of them. Each is an array of the file's type.

    A file is Megatron's `.bin` with its `.idx` (named by either), a `.npy`, one of llm.c's, or bare values. The pipe
    is indexed, so it has a length, a whole shuffle and an instant resume, on URLs too.

    >>> import numpy as np
    >>> np.array([5, 6, 0, 7, 8, 9, 0], "uint16").tofile("a.bin")
    >>> [document.tolist() for document in fl.read_tokens("a.bin", dtype="uint16", end_token=0)]
    [[5, 6, 0], [7, 8, 9, 0]]
    >>> [window.tolist() for window in fl.read_tokens("a.bin", dtype="uint16", length=3, overlap=1)]
    [[5, 6, 0], [0, 7, 8], [8, 9, 0]]

    Args:
        length: Give whole windows of this many tokens. What is left at the end of each file is not read.
        overlap: The tokens that a window shares with the next. With 1, every token but the first is a target once.
        dtype: The type of bare values, such as `"uint16"`.
        offset: The bytes before the first of the bare values.
        end_token: End a document after each such token, whatever an `.idx` says. The files are scanned once for it.
    """
    refuse_unknown("read_tokens", options, StorageOptions.__optional_keys__)
    length = None if length is None else checks.positive("length", length)
    overlap, offset = checks.non_negative("overlap", overlap), checks.non_negative("offset", offset)
    end_token = None if end_token is None else checks.integer("end_token", end_token)
    limit, kind = checks.positive("max_record_bytes", max_record_bytes), _token_type(dtype)
    if overlap and (length is None or overlap >= length):
        raise ValueError(f"overlap={overlap:,} needs a length that is larger, and length is {length}.")
    if length is not None and end_token is not None:
        raise ValueError("length gives windows, and end_token gives documents.\nPass one of them.")

    listing, storage = listed("read_tokens", completed(paths), storage_of(options))
    needs_idx = kind is None or (length is None and end_token is None)
    listing, idx_of = paired(listing, storage.options, ask_servers=needs_idx)

    def look(file: RandomFile, path: str) -> tuple[TokenLayout, FileIndex | None]:
        layout = layout_of(file, idx_of.get(path), kind, offset)
        if end_token is not None:
            _check_fits(end_token, layout, file.name)
            return layout, None
        return layout, _documents(file, layout, limit) if length is None else Windows(layout, length, overlap)

    files, found = examine(listing, storage, look)
    layouts = [layout for layout, _ in found]
    indexes = [index for _, index in found if index is not None]
    if end_token is not None:
        scanner = EndTokenScanner(end_token, {file.name: layout for file, layout in zip(files, layouts, strict=True)})
        spans = Spans(files, scanner, storage)
        indexes = [CutDocuments(spans, number, layout, limit) for number, layout in enumerate(layouts)]
        if all(index.records <= 1 for index in indexes) and any(layout.tokens > 1 << 20 for layout in layouts):
            _warn(f"end_token={end_token} ends no document within {listing}. Check it, and dtype.")
    table = RecordTable(str(listing), files, indexes, storage)
    if length is not None and not len(table):
        _warn(f"read_tokens({listing}) is empty: no file has length={length:,} tokens.")
    shape = {"window": length, "overlap": overlap, "end_token": end_token}
    return Pipe(IndexedRead("read_tokens", listing, table, shape))


def _documents(file: RandomFile, layout: TokenLayout, max_record_bytes: int) -> FileIndex:
    if layout.idx is not None:
        return IdxDocuments(file, layout.idx, max_record_bytes)
    if not layout.row:
        raise ValueError(
            f"{file.name} has no .idx, so nothing says where its documents end.\n"
            "Pass end_token= to cut them at a token, or length= for windows."
        )
    return Windows(layout, layout.row, 0)


def _token_type(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    import numpy as np

    if dtype is None:
        return None
    try:
        kind = np.dtype(dtype)
    except (TypeError, ValueError):
        kind = None
    if kind is None or kind.kind not in "iu":
        raise TypeError(f'dtype must be an integer type of NumPy, such as "uint16", not {dtype!r}.')
    return kind


def _check_fits(token: int, layout: TokenLayout, name: str) -> None:
    import numpy as np

    if layout.dtype.kind in "iu" and not np.iinfo(layout.dtype).min <= token <= np.iinfo(layout.dtype).max:
        raise ValueError(f"end_token={token} cannot occur in {name}, which holds {layout.dtype}.\nCheck both.")


def _warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=3)
