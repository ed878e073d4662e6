"""A lock between threads and processes that dies with its owner and leaves no file behind."""

import errno
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from feedline.core.errors import FeedlineError

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LocksUnsupported(FeedlineError):
    """The file system has no `flock`."""

    skippable = False


def beside(path: str, suffix: str) -> str:
    """Name a hidden file next to `path`, within the 255 bytes that file systems allow."""
    folder, slash, name = path.rpartition("/")
    if len(name) > 48 and len(raw := os.fsencode(name)) > 200:
        name = f"{name[:40]}-{zlib.crc32(raw):08x}{zlib.adler32(raw):08x}"
    return f"{folder}{slash}.{name}.{suffix}"


class Claim:
    """Sole ownership of a scratch file, which is removed on release unless it was published.

    The lock is on the scratch file itself. So whoever comes after a killed owner takes over what it left, and a
    waiter can tell from the file's time whether the owner is getting anywhere.
    """

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor
        self._published = False

    @classmethod
    def attempt(cls, path: str) -> Self | None:
        """Take the claim, or return `None` if it has an owner."""
        while True:
            try:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            claim = None
            try:
                if not _lock(descriptor, path):
                    return None
                # The last owner may have removed or published the file between our open and our lock.
                with suppress(FileNotFoundError):
                    if os.path.samestat(status := os.fstat(descriptor), os.stat(path)):
                        if status.st_size:
                            os.ftruncate(descriptor, 0)
                        claim = cls(path, descriptor)
                        return claim
            finally:
                if claim is None:
                    os.close(descriptor)

    @classmethod
    def wait(cls, path: str, timeout: float, sleep: Callable[[float], object] = time.sleep) -> Self | None:
        """Take the claim, or return `None` once its owner has shown no progress for `timeout` seconds."""
        pause, seen, since = 0.001, None, time.monotonic()
        while (claim := cls.attempt(path)) is None:
            with suppress(FileNotFoundError):
                if (changed := os.stat(path).st_mtime_ns) != seen:
                    seen, since = changed, time.monotonic()
            if time.monotonic() - since > timeout:
                return None
            sleep(pause)
            pause = min(pause * 1.5, 0.05)
        return claim

    def show_progress(self) -> None:
        with suppress(PermissionError):  # The file may be another user's leftover.
            os.utime(self.descriptor)

    def publish(self, target: str) -> None:
        os.replace(self.path, target)
        self._published = True

    def release(self) -> None:
        import fcntl

        try:
            if not self._published:
                with suppress(FileNotFoundError):
                    os.unlink(self.path)
            # Closing alone would leave the lock with any child that was forked meanwhile.
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        finally:
            os.close(self.descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _lock(descriptor: int, path: str) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        with suppress(FileNotFoundError):
            os.unlink(path)
        raise LocksUnsupported(
            f"The file system of {os.path.dirname(path) or '.'} has no file locks, which a shared cache needs.\n"
            "Use a folder on a local disk, or mount this one with locks on (flock)."
        ) from error
    return True
