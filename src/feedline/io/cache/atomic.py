"""Files that appear whole or not at all."""

import errno
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from feedline.io.cache.claim import Claim, LocksUnsupported, beside

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DiskFull(OSError):
    """A write ran out of room."""

    skippable = False


@contextmanager
def naming_full_disk(path: str) -> Iterator[None]:
    """Turn the system's bare "No space left on device" into an error that says where."""
    try:
        yield
    except OSError as error:
        if error.errno not in _FULL or isinstance(error, DiskFull):
            raise
        raise DiskFull(
            error.errno,
            f"{os.strerror(error.errno)}: there is no room to write {path}, and no part of it was kept.\n"
            "Free some space, or use a folder on a larger disk.",
        ) from error


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Give a binary file that replaces `path`, synced to disk, when the block ends without an exception.

    Missing folders are made. What a killed writer leaves is hidden, and goes with the next write of the same path.
    """
    target = os.fspath(path)
    with (
        naming_full_disk(target),
        _scratch(target) as descriptor,
        open(descriptor, "wb", closefd=False) as file,
    ):
        yield file


@contextmanager
def _scratch(target: str) -> Iterator[int]:
    try:
        attempts = (Claim.attempt(beside(target, f"{number}.partial")) for number in itertools.count())
        claim = next(filter(None, attempts))
    except LocksUnsupported:
        claim = None
    if claim is not None:
        with claim:
            yield claim.descriptor
            os.fsync(claim.descriptor)
            claim.publish(target)
        return
    scratch = beside(target, f"{os.urandom(6).hex()}.partial")
    try:
        with open(scratch, "xb") as file:
            yield file.fileno()
            os.fsync(file)
        os.replace(scratch, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(scratch)
