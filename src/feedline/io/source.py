"""An open file as a parser sees it: unpacked, with a name for messages, and seekable at least forwards."""

import errno
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

from feedline.core.errors import DataError, FeedlineError
from feedline.core.terminal import log
from feedline.io.compression import BrokenStream, decompress

CHUNK_BYTES = 1 << 16
LONG_READ_BYTES = 1 << 25
NEXT_FILE = 'Pass on_error="skip" to go on with the next file.'
RAISE_LIMIT = 'Raise max_record_bytes if it is sound, or pass on_error="skip" to leave it out.'
NEXT_RECORD = 'Pass on_error="skip" to leave out such records.'


class _Chunks(io.RawIOBase):
    """An iterator of bytes as a stream.

    A broken stream ends early and notes why, where raising would lose the sound records in the reader's buffer.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._pending = memoryview(b"")
        self._offset = 0
        self.damage: str | None = None

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if not self._pending:
            self._pending = memoryview(self._pull())
        count = min(len(buffer), len(self._pending))
        buffer[:count] = self._pending[:count]
        self._pending = self._pending[count:]
        self._offset += count
        return count

    def head(self, count: int) -> bytes:
        gathered = bytearray(self._pending)
        while len(gathered) < count and (more := self._pull()):
            gathered += more
        self._pending = memoryview(gathered)
        return bytes(self._pending[:count])

    def _pull(self) -> bytes:
        try:
            return next(filter(None, self._chunks), b"")
        except BrokenStream as error:
            self.damage = str(error)
            return b""


class Source:
    """The content of one file. Offsets count bytes of `stream`, so unpacked bytes where the file is compressed.

    It does not own `file`: whoever opened that closes it.
    """

    def __init__(self, file: BinaryIO, name: str, *, seekable: bool) -> None:
        self.name = name
        self.stream = file
        self.seekable = True
        # For text: the encoding of `stream`, and the one that the file has, which `convert` may have left behind.
        self.encoding = self.stored_encoding = "utf-8"
        self.warned = False
        self._layers: list[_Chunks] = []
        if not seekable:
            self.convert(lambda chunks: chunks)

    def convert(self, conversion: Callable[[Iterator[bytes]], Iterator[bytes]]) -> None:
        """Pass the content, of which nothing was read yet, through `conversion`."""
        self._layers.append(_Chunks(conversion(iter(partial(self.stream.read, CHUNK_BYTES), b""))))
        self.stream = io.BufferedReader(self._layers[-1], CHUNK_BYTES)
        self.seekable = False

    def unpack(self, compression: str) -> None:
        self.convert(lambda chunks: decompress(chunks, compression))

    def head(self, count: int) -> bytes:
        """Return the first bytes without using them up. Call it before reading."""
        if not self.seekable:
            return self._layers[-1].head(count)
        self.stream.seek(0)
        data = self.stream.read(count)
        self.stream.seek(0)
        return data

    def read_exactly(self, count: int) -> bytes:
        """Read `count` bytes, or raise `DataError` if the file ends before them."""
        offset = self.stream.tell()
        if len(data := self.read_long(count)) < count:
            self.check_end()
            raise self.broken(f"is cut or damaged: it does not hold the {count:,} bytes expected at byte {offset:,}")
        return data

    def read_long(self, count: int) -> bytes:
        """Read up to `count` bytes. Unlike `stream.read`, it reserves no memory for bytes that are not there."""
        if count <= LONG_READ_BYTES:
            return self.stream.read(max(0, count))
        data = io.BytesIO()
        while piece := self.stream.read(min(count - data.tell(), LONG_READ_BYTES)):
            data.write(piece)
        return data.getvalue()

    def peek(self, count: int) -> bytes:
        """Return some of the next bytes, `count` at most, without using them up. Only the end gives none."""
        if hasattr(self.stream, "peek"):
            return bytes(self.stream.peek(1)[:count])
        data = self.stream.read(count)
        self.stream.seek(-len(data), io.SEEK_CUR)
        return data

    def glance(self, offset: int) -> bytes:
        """Return a few bytes from `offset` on if that costs next to nothing, as in a local file, and else none."""
        raw = getattr(self.stream, "raw", None)
        is_cheap = self.seekable and isinstance(raw, io.FileIO) and hasattr(os, "pread")
        return os.pread(self.stream.fileno(), 4096, offset) if is_cheap else b""

    @contextmanager
    def random_access(self) -> Iterator[BinaryIO]:
        """Give a file that seeks both ways, for formats with a table at their end: a temporary copy, if need be."""
        if self.seekable:
            yield self.stream
            return
        import shutil
        import tempfile

        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(self.stream, copy)
            self.check_end()
            yield copy

    def size(self) -> int:
        """The number of bytes of a seekable source."""
        offset = self.stream.tell()
        size = self.stream.seek(0, io.SEEK_END)
        self.stream.seek(offset)
        return size

    def move_to(self, offset: int) -> None:
        """Seek, or read on up to `offset` or the end."""
        if self.seekable:
            # A damaged length can lead past the largest offset that the file system takes.
            self.stream.seek(offset if offset < 1 << 32 else min(offset, self.size()))
            return
        while (missing := offset - self.stream.tell()) > 0 and self.stream.read(min(missing, CHUNK_BYTES)):
            pass

    def check_end(self) -> None:
        """Raise if the content ended because its compressed data did. Call it when a read came back short."""
        for layer in self._layers:
            if layer.damage:
                raise DataError(f"{self.name} {layer.damage}, at byte {layer.tell():,} of its content.\n{NEXT_FILE}")

    def broken(self, what: str, advice: str = NEXT_FILE) -> DataError:
        """Describe a fault after which the file cannot be read on."""
        return DataError(f"{self.name} {what}.\n{advice}")

    def fault(self, place: str, what: str, advice: str = NEXT_RECORD) -> DataError:
        """Describe a fault of one record."""
        return DataError(f"{self.name}, {place}: {what}.\n{advice}")

    def warn(self, what: str) -> None:
        """Log that the records may not be what the file's author meant."""
        self.warned = True
        log.warning("%s: %s", self.name, what)

    def too_large(self, place: str, limit: int) -> DataError:
        return self.fault(place, f"the record is larger than max_record_bytes={limit:,}", RAISE_LIMIT)


def raise_unless_damage(error: Exception) -> None:
    """Raise what came through a parsing library from a failing disk, network or memory, which must never be skipped."""
    # A damaged offset makes for a seek before the start of the file, which is EINVAL.
    if isinstance(error, FeedlineError | MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
        raise error
