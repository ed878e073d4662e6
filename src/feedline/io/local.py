"""Opening a local file for reading, however many are open already."""

import errno
import io
import os
import stat
import sys
from typing import Any, BinaryIO

from feedline.core.errors import FeedlineError

# Large reads go around the buffer, but for what it holds already, which is then copied twice.
_BUFFER_BYTES = 1 << 14
_REOPENING_BUFFER_BYTES = 1 << 16


class FileChanged(FeedlineError, OSError):
    """A file is not as it was listed or first opened. That is no fault of the data, so it is never skipped."""


def open_local(path: str, listed_size: int | None) -> BinaryIO:
    """Open a file that had `listed_size` when it was listed. Lanes divide files by that size, so it must still hold."""
    file = open(path, "rb", _BUFFER_BYTES)  # noqa: SIM115
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        return file
    if listed_size not in (None, status.st_size):
        file.close()
        raise FileChanged(
            f"{path} has {status.st_size:,} bytes, and had {listed_size:,} when it was listed.\n"
            "Build the pipe once its files are complete, and give every machine the same files."
        )
    if _descriptors_are_scarce(file.fileno()):
        file.close()
        return io.BufferedReader(_Reopening(os.path.abspath(path), status), _REOPENING_BUFFER_BYTES)
    return file


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def locate(path: str, folder: str | None) -> str:
    """The name by which this process reaches a path that was given in `folder`.

    A machine that has no such folder takes its own working directory, which is where Ray puts a job's files.
    """
    if folder is None or os.path.isabs(path) or folder == working_directory() or not os.path.isdir(folder):
        return path
    return os.path.join(folder, path)


def advise_if_out_of_descriptors(error: OSError) -> None:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        error.add_note(
            "Each source, lane and interleaved file keeps a file or a connection open. "
            "Raise the limit with `ulimit -n`, or read fewer at once."
        )


def _descriptors_are_scarce(newest: int) -> bool:
    """The system gives out the lowest free descriptor, so a high one shows that many are in use."""
    if sys.platform == "win32":
        return False
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit != resource.RLIM_INFINITY and newest > limit // 2


class _Reopening(io.RawIOBase):
    """A file that is open only during each read, for a mix of more sources than the process may have open files."""

    def __init__(self, path: str, status: os.stat_result) -> None:
        self._path = path
        self._identity = status.st_ino, status.st_size
        self._size = status.st_size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._offset, self._size)[whence]
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        with open(self._path, "rb", 0) as file:
            status = os.fstat(file.fileno())
            if (status.st_ino, status.st_size) != self._identity:
                raise FileChanged(f"{self._path} changed while it was being read.\nLeave files alone during a run.")
            file.seek(self._offset)
            count = file.readinto(buffer)
        self._offset += count
        return count
