"""Shared memory that has no name, so that nothing is left behind however a process ends."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import Any

#: The most segments that one side of a channel fills. They are made as needed.
SLOTS = 32

Taken = tuple[int, mmap.mmap, int | None]

_MAP_FIXED = 0x10
_MOST_SPARE = 8 << 20
"""If small parcels took far larger segments, each large parcel would make a new one, until all slots were large."""


def create(size: int) -> int:
    """Return the descriptor of a new segment. Its pages are reserved now: to run out later would be a bus error."""
    if hasattr(os, "memfd_create"):  # not counted against /dev/shm, which containers keep small
        fd = os.memfd_create("feedline")
    else:
        import tempfile

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(fd, 0, size)
        else:
            written = 0
            while written < size:
                written += os.write(fd, bytes(min(size - written, 1 << 20)))
    except BaseException:
        os.close(fd)
        raise
    return fd


@functools.cache
def _libc_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    return function


def attach(fd: int, size: int) -> mmap.mmap:
    """Map a segment without keeping a descriptor, since views may live on long after their pool."""
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    if sys.version_info >= (3, 13):
        return mmap.mmap(fd, size, flags, trackfd=False)
    # Older Pythons always keep a duplicate, so the segment is laid over an anonymous mapping that Python owns.
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    if _libc_mmap()(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, fd, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapping


class Outbox:
    """The sender's slots. It raises a slot's flag in `busy`, which is shared, and the receiver lowers it."""

    def __init__(self, busy: memoryview) -> None:
        self._busy = busy
        self._segments: dict[int, mmap.mmap] = {}

    def take(self, nbytes: int) -> Taken | None:
        """Return a free slot, its memory and, if that is new, its descriptor. `None` if all are in use."""
        free = sorted((len(segment), slot) for slot, segment in self._segments.items() if not self._busy[slot])
        if len(self._segments) < SLOTS:
            free = [(size, slot) for size, slot in free if size <= 2 * nbytes + _MOST_SPARE]
        slot, fd = next((slot for size, slot in free if size >= nbytes), None), None
        if slot is None:
            if not free and len(self._segments) == SLOTS:
                return None
            slot = free[0][1] if free else len(self._segments)
            size = _with_headroom(nbytes)
            fd = create(size)
            try:
                self._segments[slot] = attach(fd, size)
            except BaseException:
                os.close(fd)
                raise
        self._busy[slot] = 1
        return slot, self._segments[slot], fd


def _with_headroom(nbytes: int) -> int:
    """Round up to one of four sizes for each power of two, so that batches of varying size soon stop growing it."""
    step = max(mmap.PAGESIZE, 1 << (nbytes.bit_length() - 3))
    return (nbytes // step + 1) * step


class Inbox:
    """The receiver's mappings of the sender's slots."""

    def __init__(self, busy: memoryview) -> None:
        self._busy = busy
        self._segments: dict[int, tuple[mmap.mmap, Any]] = {}

    def add(self, slot: int, fd: int, size: int) -> mmap.mmap:
        self._segments[slot] = attach(fd, size), ctypes.c_ubyte * size
        return self._segments[slot][0]

    def lease(self, slot: int) -> memoryview:
        """A slot's memory. The slot is free again when the last view of it dies."""
        segment, array_type = self._segments[slot]
        owner = array_type.from_buffer(segment)
        weakref.finalize(owner, _release, self._busy, slot, os.getpid()).atexit = False
        return memoryview(owner).cast("B")


def _release(busy: memoryview, slot: int, pid: int) -> None:
    if pid == os.getpid():  # a forked child drops only its copy of the view
        busy[slot] = 0
