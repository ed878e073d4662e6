"""What a format provides so that its records can be read by number, and what it is given to read them with."""

from __future__ import annotations

import errno
import io
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Protocol, TypeVar

from feedline.core.errors import DataError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")


class RandomFile:
    """A local file or a URL that is read at any offset, from any thread."""

    name: str
    """The path as messages show it."""
    size: int
    local_path: str | None = None

    def read(self, offset: int, size: int) -> bytes:
        """Return exactly these bytes. A range that reaches outside the file is a `DataError`."""
        raise NotImplementedError

    def array(self, offset: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return `count` values as a new array."""
        import numpy as np

        return np.frombuffer(bytearray(self.read(offset, count * dtype.itemsize)), dtype)

    def stream(self) -> BinaryIO:
        """The file as an unbuffered stream, for a library that wants one."""
        return _Stream(self)  # type: ignore[return-value]

    def companion(self, path: str, size: int) -> RandomFile:
        """Another file that belongs to this one, such as its table of offsets."""
        raise NotImplementedError

    def remembered(self, key: Hashable, make: Callable[..., T], nbytes: int, *arguments: Any) -> T:
        """Return `make(*arguments)`, or what an earlier call with this key made. All files share one bounded memory."""
        raise NotImplementedError

    def verify(self) -> None:
        """Raise if the file has changed since the pipe was built. Reads check this only now and then."""

    def outside(self, offset: int, size: int) -> DataError:
        return DataError(
            f"{self.name} has {self.size:,} bytes, and {size:,} are needed at byte {offset:,}: it is cut or damaged.\n"
            "Copy or write it again."
        )


class RecordBlock(Protocol):
    """Records that had to be read together. A bad one raises `DataError` when it is asked for."""

    @property
    def nbytes(self) -> int:
        """The memory that the block holds."""

    def __getitem__(self, number: int, /) -> Any: ...


class FileIndex:
    """Finds the records of one file. It is sent to workers, so it holds a few numbers and nothing that is open.

    Set `records` and write `record`. Where a record cannot be read alone, set `blocks` too and write `block` instead.
    """

    records: int
    blocks: Sequence[int] | None = None
    """The number of records in each block."""
    checksum: int = 0
    """Of content that was read anyway, such as a footer. With it a checkpoint notices more changes to the file."""

    parses: ClassVar[bool] = True
    """Whether `record` costs more than sending its result between processes, so that workers should call it."""

    def record(self, file: RandomFile, number: int) -> Any:
        raise NotImplementedError

    def block(self, file: RandomFile, number: int) -> RecordBlock:
        raise NotImplementedError


class ScannedIndex(FileIndex):
    """For a file that has to be read through to find its records. Write `scan`, and call `span` in `record`.

    What `scan` finds is stored in the user's cache folder, under the `repr` of the format, this class's name and its
    `version`. So it runs once for a file.
    """

    version: ClassVar[int] = 1
    """Raise it when `scan` comes to find other records, or the stored ones are used still."""
    span: Callable[[int], tuple[int, int]]
    """Gives the byte at which a record starts and the one before which it ends. The reader sets it, and `records`."""
    damaged = False
    """Whether the scan met errors or warnings. Each new pipe then reads the file, to report them."""

    def scan(self, stream: BinaryIO) -> Iterator[Any]:
        """Yield the `(start, end)` of all records in order, many at a time: as lists, or as arrays of two columns.

        Yield a `DataError` in place of a bad record, and raise one where the rest of the file is lost.
        """
        raise NotImplementedError

    @property
    def stored_as(self) -> list[str]:
        return [f"{type(self).__qualname__} {self.version}"]


class _Stream(io.RawIOBase):
    def __init__(self, file: RandomFile) -> None:
        self._file = file
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._file.size}[whence]
        if offset < 0:
            raise OSError(errno.EINVAL, f"Cannot seek to byte {offset} of {self._file.name}.")
        self._offset = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._file.size - self._offset)
        size = left if size is None or size < 0 else min(size, left)
        data = self._file.read(self._offset, size) if size else b""
        self._offset += size
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
