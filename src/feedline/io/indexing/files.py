"""Local files and URLs as `RandomFile`s, and noticing when one of them changes.

Local files are read with `pread`, and not mapped. Random reads through a mapping of terabytes fill the page tables,
and a mapped file that is cut kills the process.
"""

from __future__ import annotations

import os
import weakref
import zlib
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from feedline.core.errors import DataError
from feedline.io.formats.file_index import RandomFile
from feedline.io.indexing.recent import Recent
from feedline.io.remote import is_url, redact

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from feedline.io.reading.opening import Storage

T = TypeVar("T")

MAX_OPEN_FILES = 1024
TABLE_BYTES = 1 << 26
"""The memory for what formats remember of their files, such as pages of offsets."""
SAMPLE_BYTES = 1024
_READS_BETWEEN_CHECKS = 256


class StoredFile(NamedTuple):
    """A file as it was when the pipe was built."""

    path: str
    """Absolute, or a URL."""
    name: str
    size: int
    modified: int | None = None
    """The time of a local file's last write, in nanoseconds."""
    sample: int | None = None
    """See `sample_of`."""
    strict: bool = False
    """Whether a new time alone means that the file has changed. Otherwise it is sampled again."""

    @classmethod
    def at(cls, path: str, size: int | None) -> StoredFile:
        if not is_url(path):
            status = os.stat(path)
            return cls(os.path.abspath(path), path, status.st_size, status.st_mtime_ns)
        if size is None:
            raise ValueError(
                f"The server does not tell the size of {redact(path)}, so it cannot be read by ranges.\n"
                "Fetch it with fl.download first."
            )
        return cls(path, redact(path), size)


def sample_of(read: Callable[[int, int], bytes], size: int) -> int:
    """A checksum of the first, middle and last bytes of a file."""
    if size <= 3 * SAMPLE_BYTES:
        return zlib.crc32(read(0, size))
    starts = 0, (size - SAMPLE_BYTES) // 2, size - SAMPLE_BYTES
    return zlib.crc32(b"".join(read(start, SAMPLE_BYTES) for start in starts))


def changed(name: str) -> DataError:
    return DataError(f"{name} has changed since it was indexed.\nBuild the pipe again, which renews the index.")


class FileCaches:
    """What all the readers of one loader share, so that a hundred sources hold no more than one would."""

    def __init__(self, max_open_files: int = MAX_OPEN_FILES) -> None:
        allowed = os.sysconf("SC_OPEN_MAX")
        self.descriptors = Recent(max_open_files if allowed < 0 else min(max_open_files, allowed // 4))
        self.tables = Recent(TABLE_BYTES)

    def close(self) -> None:
        self.descriptors.close()
        self.tables.close()


class OpenFiles:
    """The files of one reader. With `whole_copies`, `cache_dir` keeps whole files, and else single ranges."""

    def __init__(self, storage: Storage, caches: FileCaches, *, whole_copies: bool = False) -> None:
        self.storage, self.caches, self.whole_copies = storage, caches, whole_copies
        self.closed = False
        self._remote: list[_Remote] = []

    def open(self, stored: StoredFile) -> RandomFile:
        if not is_url(stored.path):
            return _Local(stored, self)
        self._remote.append(file := _Remote(stored, self))
        if self.closed:
            file.close()
        return file

    def close(self) -> None:
        """Break off the requests that are under way. Any thread may call it."""
        self.closed = True
        while self._remote:
            self._remote.pop().close()


class _File(RandomFile):
    def __init__(self, stored: StoredFile, files: OpenFiles) -> None:
        self.name, self.size = stored.name, stored.size
        self._stored, self._files = stored, files
        self._tables = files.caches.tables
        self._key = f"{stored.path} {stored.size} {stored.modified} {stored.sample}"
        """A string, which is hashed only once."""
        self._companions: dict[str, RandomFile] = {}

    def companion(self, path: str, size: int) -> RandomFile:
        if path not in self._companions:
            self._companions[path] = self._files.open(StoredFile(path, redact(path), size))
        return self._companions[path]

    def remembered(self, key: Hashable, make: Callable[..., T], nbytes: int, *arguments: Any) -> T:
        if (entry := self._tables.peek((self._key, key))) is not None:
            return entry[0]  # type: ignore[no-any-return]
        self._tables.put((self._key, key), value := make(*arguments), nbytes)
        return value


class _Descriptor:
    """Closes with its last reference, so that one thread can drop it from the cache while another reads from it."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        self.reads_left = 0

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


class _Local(_File):
    def __init__(self, stored: StoredFile, files: OpenFiles) -> None:
        import numpy as np

        super().__init__(stored, files)
        self.local_path = stored.path
        self._descriptors = files.caches.descriptors
        self._last: Callable[[], _Descriptor | None] = lambda: None
        """A weak reference, which saves asking the cache for each read."""
        self._modified = stored.modified
        self._empty = np.empty

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= offset + size <= self.size:
            raise self.outside(offset, size)
        descriptor = self._descriptor()
        data = os.pread(descriptor.number, size, offset)
        while len(data) < size:  # One call gives 2 GiB at most.
            if not (more := os.pread(descriptor.number, size - len(data), offset + len(data))):
                raise changed(self.name)
            data += more
        return data

    def array(self, offset: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        size = count * dtype.itemsize
        if 0 <= offset <= offset + size <= self.size:
            values = self._empty(count, dtype)
            if (descriptor := self._last()) is not None and descriptor.reads_left > 0:  # As `_descriptor` does.
                descriptor.reads_left -= 1
            else:
                descriptor = self._descriptor()
            if os.preadv(descriptor.number, (values,), offset) == size:  # type: ignore[arg-type, unused-ignore]
                return values
        return super().array(offset, count, dtype)

    def verify(self) -> None:
        descriptor = self._descriptor()  # The name keeps it open.
        self._check(descriptor.number)

    def _descriptor(self) -> _Descriptor:
        descriptor = self._last()
        if descriptor is None or descriptor.reads_left <= 0:
            if (descriptor := self._descriptors.get(self._key)) is None:
                self._descriptors.put(self._key, descriptor := _Descriptor(self._stored.path))
            self._check(descriptor.number)
            self._last, descriptor.reads_left = weakref.ref(descriptor), _READS_BETWEEN_CHECKS
        descriptor.reads_left -= 1
        return descriptor

    def _check(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if status.st_size != self.size:
            raise changed(self.name)
        if self._modified not in (None, status.st_mtime_ns):
            # People touch files on scratch disks to keep them from being purged, and that must not end a run.
            sample = sample_of(lambda offset, size: os.pread(descriptor, size, offset), self.size)
            if self._stored.strict or sample != self._stored.sample:
                raise changed(self.name)
            self._modified = status.st_mtime_ns


class _Remote(_File):
    def __init__(self, stored: StoredFile, files: OpenFiles) -> None:
        from feedline.io.remote import RemoteObject

        super().__init__(stored, files)
        storage = files.storage
        self._object = RemoteObject(
            stored.path, storage.options, stored.size, storage.cache_dir, storage.cache_bytes, not files.whole_copies
        )

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= offset + size <= self.size:
            raise self.outside(offset, size)
        data = self._object.read(offset, size) if size else b""
        if self._object.comes_unpacked:
            raise ValueError(
                f"{self.name} is stored with Content-Encoding: gzip, so it cannot be read by ranges.\n"
                "Leave out indexed=True, fetch it with fl.download first, or store it uncompressed."
            )
        if len(data) < size:
            raise changed(self.name)
        return data

    def close(self) -> None:
        self._object.close()
