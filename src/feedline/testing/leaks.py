"""Finding threads, processes, descriptors and shared memory that were left behind."""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PATIENCE = 5.0
"""Seconds for what has been told to end to be gone."""


@contextmanager
def nothing_left(what: str) -> Iterator[None]:
    """Fail if the block leaves this process holding anything that it did not hold before."""
    _close_kept_connections()
    before = _holdings()
    yield
    _close_kept_connections()
    deadline, pause = time.monotonic() + PATIENCE, 0.01
    while left := _holdings() - before:
        if time.monotonic() > deadline:
            raise AssertionError(
                f"{what} left behind: {', '.join(sorted(left))}.\nRelease it in a finally block, or in ctx.on_close."
            )
        gc.collect()  # a batch in a reference cycle keeps its shared memory mapped
        time.sleep(pause)
        pause *= 2


def _close_kept_connections() -> None:
    """Idle HTTP connections belong to the process and not to a run."""
    if (connections := sys.modules.get("feedline.io.remote.connections")) is not None:
        connections.close_idle()


def _holdings() -> set[str]:
    threads = (f"thread {thread.name} ({thread.ident})" for thread in threading.enumerate())
    return {*threads, *(f"process {pid}" for pid in _children()), *_descriptors(), *_shared_memory()}


def _children() -> Iterator[int | None]:
    yield from (child.pid for child in multiprocessing.active_children())
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(stat.parent.name)


def _descriptors() -> Iterator[str]:
    for fd in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):  # the listing's own descriptor is closed by now
            inode, link = os.fstat(int(fd)).st_ino, f"/dev/fd/{fd}"
            yield f"descriptor {fd} ({os.readlink(link) if os.path.islink(link) else inode})"


def _shared_memory() -> Iterator[str]:
    with suppress(FileNotFoundError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            _, permissions, _, _, inode, *name = line.split()
            if permissions.endswith("s") and name and name[0].startswith(("/memfd:", "/dev/shm/", "/dev/zero")):
                yield f"shared memory {name[0]} ({inode})"
