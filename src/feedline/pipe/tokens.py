"""`read_tokens`."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any, Unpack

from feedline.core import checks
from feedline.io.tokens.format import Tokens
from feedline.pipe import Pipe
from feedline.pipe.reading import Paths, ReadOptions, read_files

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
    **options: Unpack[ReadOptions],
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
    length = None if length is None else checks.positive("length", length)
    overlap, offset = checks.non_negative("overlap", overlap), checks.non_negative("offset", offset)
    end_token = None if end_token is None else checks.integer("end_token", end_token)
    if overlap and (length is None or overlap >= length):
        raise ValueError(f"overlap={overlap:,} needs a length that is larger, and length is {length}.")
    if length is not None and end_token is not None:
        raise ValueError("length gives windows, and end_token gives documents.\nPass one of them.")
    format = Tokens(length=length, overlap=overlap, dtype=_token_type(dtype), offset=offset, end_token=end_token)
    pipe = read_files("read_tokens", _completed(paths), format, options)
    if length is not None and not len(pipe):
        warnings.warn(f"read_tokens is empty: no file has length={length:,} tokens.", stacklevel=2)
    return pipe


def _completed(pattern: Any) -> Any:
    """Megatron names a pair by what comes before `.bin` and `.idx`."""
    if isinstance(pattern, list | tuple):
        return [_completed(each) for each in pattern]
    if isinstance(pattern, str | os.PathLike):
        path = os.path.expanduser(os.fsdecode(pattern))
        if not os.path.exists(path) and os.path.exists(f"{path}.idx"):
            return f"{path}.idx"
    return pattern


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
