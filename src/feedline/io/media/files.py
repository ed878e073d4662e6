"""What a decoder is given: the bytes of a media file, its path, or an open file."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeAlias

from feedline.core.errors import DataError
from feedline.io.remote import is_url, redact

Media: TypeAlias = bytes | bytearray | memoryview | str | os.PathLike[str] | BinaryIO


@contextmanager
def opened(media: Media, decoder: str) -> Iterator[Any]:
    """Give a binary file at its start, and put its path into any `DataError`.

    Python opens the file, so a C library never sees a name that it could take for a URL or a list of files.
    """
    if isinstance(media, bytes | bytearray | memoryview):
        yield io.BytesIO(media)
    elif getattr(media, "ndim", None) == 1 and str(getattr(media, "dtype", "")) == "uint8":  # as HDF5 holds a file
        yield io.BytesIO(media.tobytes())  # type: ignore[union-attr]
    elif isinstance(media, str | os.PathLike):
        if is_url(path := os.fsdecode(media)):
            raise ValueError(
                f"{decoder} does not fetch {redact(path)}.\nRead it with read_bytes, or pass a file from fsspec.open."
            )
        try:
            with open(path, "rb", buffering=0) as file:
                yield file
        except DataError as error:
            error.args = (f"{path}: {error}",)
            raise
    elif hasattr(media, "read") and hasattr(media, "seek"):
        media.seek(0)
        yield media
    else:
        raise TypeError(
            f"{decoder} takes the bytes of a file, its path or an open file, not {type(media).__name__}.\n"
            'Give it the one field, before that is decoded. decode(decoders={"jpg": None}) keeps a field as bytes.'
        )


def read_at(file: Any, start: int, length: int) -> bytes:
    file.seek(start)
    data: bytes = file.read(length)
    return data


class NamelessFile:
    """A file as a C library gets it: with a position of its own, no name to go by, and no exception for a bad seek."""

    def __init__(self, file: Any) -> None:
        self._file, self._at = file, 0
        self._size: int = file.seek(0, io.SEEK_END)

    def read(self, length: int) -> bytes:
        data = read_at(self._file, self._at, length) if self._at < self._size else b""
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            return -1
        self._at = at
        return at

    def tell(self) -> int:
        return self._at
