"""Working out what type a file's tokens have, and where they start."""

from __future__ import annotations

import io
import math
import os
import re
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

from feedline.core.errors import DataError
from feedline.io.compression import compression_of
from feedline.io.formats.file_index import RandomFile
from feedline.io.tokens.megatron import Idx

if TYPE_CHECKING:
    import numpy as np

_HEAD_BYTES = 1024
_NPY_MAGIC = b"\x93NUMPY"
_MAX_NPY_HEADER = 10_000
# llm.c starts a file with 256 int32 values: a magic number, a version, and the number of tokens.
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_NOT_TOKENS = re.compile(r"\.(json|jsonl|csv|tsv|txt|md|ya?ml|log|py|parquet|arrow|npz|pt|index|metadata)(\.\w+)?$")


class TokenLayout(NamedTuple):
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    row: int = 0
    """The length of a row, in an array of two dimensions."""
    idx: Idx | None = None


def layout_of(file: RandomFile, idx: tuple[str, int] | None, dtype: np.dtype[Any] | None, offset: int) -> TokenLayout:
    """`idx` is the path and size of the file's `.idx`. `dtype` and `offset` must agree with what the file says."""
    if idx is not None:
        header = Idx.read(file, *idx)
        found: TokenLayout | None = TokenLayout(header.dtype, 0, file.size // header.dtype.itemsize, idx=header)
    else:
        head = file.read(0, min(file.size, _HEAD_BYTES))
        found = _npy(file) if head.startswith(_NPY_MAGIC) else _llmc(file, head)
        if found is None:
            return _flat(file, head, dtype, offset)
    assert found is not None
    if dtype is not None and dtype != found.dtype:
        raise ValueError(f"{file.name} says that it holds {found.dtype}, and dtype is {dtype}.\nLeave dtype out.")
    if offset not in (0, found.offset):
        raise ValueError(
            f"{file.name} says that its tokens start at byte {found.offset:,}, and offset is {offset:,}.\n"
            "Leave offset out."
        )
    return found


def _flat(file: RandomFile, head: bytes, dtype: np.dtype[Any] | None, offset: int) -> TokenLayout:
    name = os.path.basename(file.name).lower()
    if name.endswith((".gz", ".zst", ".zstd", ".bz2", ".xz")) and (compression := compression_of(head)):
        raise ValueError(f"{file.name} is compressed with {compression}, so it cannot be read in place.\nUnpack it.")
    if _NOT_TOKENS.search(name) and not name.endswith((".bin", ".npy")):
        raise ValueError(f'{file.name} does not look like a file of tokens.\nName only those, such as "folder/*.bin".')
    if dtype is None:
        lacks = "no NumPy header" if name.endswith(".npy") else "no .idx beside it"
        raise ValueError(
            f"{file.name} has {lacks}, so the type of its tokens is unknown.\n"
            'Pass dtype=, such as "uint16" for up to 65,536 ids, or "uint32".'
        )
    tokens, spare = divmod(file.size - offset, dtype.itemsize)
    if tokens < 0 or spare:
        after = f" after offset={offset:,}" if offset else ""
        raise DataError(
            f"{file.name} has {file.size:,} bytes, which{after} is not a whole number of {dtype} tokens.\n"
            "Check dtype and offset. If they are right, the file is cut."
        )
    return TokenLayout(dtype, offset, tokens)


def _npy(file: RandomFile) -> TokenLayout:
    import warnings

    from numpy.lib import format as npy

    stream = io.BytesIO(file.read(0, min(file.size, _MAX_NPY_HEADER + 12)))
    try:
        with warnings.catch_warnings(action="ignore"):
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, by_columns, dtype = read_header(stream)
    except Exception as error:  # NumPy evaluates the header as a literal, which can fail in many ways.
        raise DataError(f"{file.name} has a damaged NumPy header ({error!s:.100}).\nCopy or write it again.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0 or (by_columns and len(shape) == 2):
        raise DataError(
            f"{file.name} holds {dtype} of shape {shape}{' by columns' * by_columns}.\n"
            "Tokens are integers in one dimension, or in rows. For other arrays use fl.items(np.load(path, 'r'))."
        )
    layout = TokenLayout(dtype, stream.tell(), math.prod(shape), shape[1] if len(shape) == 2 else 0)
    return _sized(file, layout)


def _llmc(file: RandomFile, head: bytes) -> TokenLayout | None:
    import numpy as np

    if len(head) < _HEAD_BYTES or any(head[12:]):
        return None
    magic, _, tokens = struct.unpack_from("<III", head)
    return (
        _sized(file, TokenLayout(np.dtype(_LLMC_TYPES[magic]), _HEAD_BYTES, tokens)) if magic in _LLMC_TYPES else None
    )


def _sized(file: RandomFile, layout: TokenLayout) -> TokenLayout:
    if (needed := layout.offset + layout.tokens * layout.dtype.itemsize) != file.size:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, where the {layout.tokens:,} tokens that its header names need "
            f"{needed:,}.\nCopy or write it again."
        )
    return layout
