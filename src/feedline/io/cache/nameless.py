"""A claim that leaves nothing behind even when its owner is killed, as a worker is when a loader closes early.

An ordinary `Claim` is a scratch file, which stays until someone wants the same entry. Here the lock is one byte of the
entry's folder, and the file gets a name only when it is whole. That takes Linux and a local file system.
"""

import errno
import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from feedline.io.cache.claim import Claim

_UNSUPPORTED = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EBADF)
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid


class Unsupported(Exception):
    """Use an ordinary `Claim`."""


class NamelessClaim(Claim):
    def __init__(self, folder: int, descriptor: int, byte: int) -> None:
        super().__init__(f"/proc/self/fd/{descriptor}", descriptor)
        self._folder, self._byte = folder, byte

    def publish(self, target: str) -> None:
        while True:
            try:
                # With a folder's descriptor Python calls linkat, which follows the link in /proc.
                return os.link(self.path, target, src_dir_fd=self._folder)
            except FileExistsError:  # It is damaged, or was made by someone who had waited long enough.
                with suppress(FileNotFoundError):
                    os.unlink(target)

    def release(self) -> None:
        try:
            _unlock(self._folder, self._byte)  # Closing alone would leave the lock with a child forked meanwhile.
        finally:
            os.close(self._folder)
            os.close(self.descriptor)


def wait(folder: str, byte: int, timeout: float, sleep: Callable[[float], object]) -> NamelessClaim | None:
    """Take the claim that `byte` stands for in `folder`, or return `None` after `timeout` seconds."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir("/proc/self/fd"):
        raise Unsupported
    os.makedirs(folder, exist_ok=True)
    claim, opened = None, [os.open(folder, os.O_RDONLY | os.O_DIRECTORY)]
    try:
        opened.append(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666))
        pause, deadline = 0.001, time.monotonic() + timeout
        while not _lock(opened[0], byte):
            if time.monotonic() > deadline:
                return None
            sleep(pause * (1 + os.urandom(1)[0] / 256))  # Two that backed off together must not return together.
            pause = min(pause * 1.5, 0.03)
        claim = NamelessClaim(opened[0], opened[1], byte)
        return claim
    except OSError as error:
        raise Unsupported() if error.errno in _UNSUPPORTED else error from None
    finally:
        for descriptor in opened if claim is None else ():
            os.close(descriptor)


def _lock(folder: int, byte: int) -> bool:
    """A folder takes only shared locks. So take one, and keep it only if nobody else has one too."""
    import fcntl

    fcntl.fcntl(folder, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, byte, 1, 0))
    other = fcntl.fcntl(folder, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    if _FLOCK.unpack(other)[0] == fcntl.F_UNLCK:
        return True
    _unlock(folder, byte)
    return False


def _unlock(folder: int, byte: int) -> None:
    import fcntl

    fcntl.fcntl(folder, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, byte, 1, 0))
