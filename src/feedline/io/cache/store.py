"""A folder of entries named by hash, shared between processes and kept within a size."""

import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from typing import Any

from feedline.core.errors import FeedlineError
from feedline.io.cache import nameless
from feedline.io.cache.atomic import atomic_write, naming_full_disk
from feedline.io.cache.claim import Claim

_SUBFOLDER = re.compile(r"[0-9a-f]{2}")
_ENTRY = re.compile(r"[0-9a-f]{62}\.entry")
_PARTIAL = re.compile(r"\.[0-9a-f]{62}\.partial")
_NOTE = re.compile(r"\.([0-9a-f]{64})\.note")
_PATIENCE = 300.0
# Eviction lists the whole folder, so it frees more than it must, and is rare.
_EVICT_TO = 0.9


def local_folder(name: str, value: object) -> str:
    """Check an argument that names a cache's folder."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{name} must be the path of a folder, not {value!r}.")
    if "://" in (path := os.fsdecode(value)):
        raise ValueError(f"{name} must be a local folder, not a URL.")
    return os.path.expanduser(path)


@dataclass(frozen=True)
class Store:
    """Entries are only ever renamed into place and unlinked, so an open one stays whole whatever else happens.

    Keys are SHA-256 digests in hex. An entry's modification time is its last use.
    """

    directory: str
    max_bytes: int | None = None

    def path(self, key: str) -> str:
        return f"{self.directory}/{key[:2]}/{key[2:]}.entry"

    def open(self, key: str) -> FileIO | None:
        try:
            file = FileIO(self.path(key))
        except FileNotFoundError:
            return None
        _mark_used(file.fileno())
        return file

    def claim(self, key: str, sleep: Callable[[float], object] = time.sleep) -> Claim | None:
        """Wait for the right to make an entry. `None` means that its maker is stuck: do without the cache."""
        with naming_full_disk(self.path(key)):
            return Claim.wait(f"{self.directory}/{key[:2]}/.{key[2:]}.partial", _PATIENCE, sleep)

    def brief_claim(self, key: str) -> Claim | None:
        """Like `claim`, for an entry that takes minutes at most to make. A maker that is killed leaves no file."""
        with suppress(nameless.Unsupported), naming_full_disk(self.path(key)):
            return nameless.wait(f"{self.directory}/{key[:2]}", int(key[2:17], 16), _PATIENCE, time.sleep)
        return self.claim(key)

    def write_note(self, key: str, value: Any, about: str | None = None) -> None:
        """Keep a small JSON value outside the limit, if the folder can be written. It goes when entry `about` goes."""
        with suppress(OSError), atomic_write(self._note_path(key)) as file:
            file.write(json.dumps({"about": about, "value": value}).encode())

    def read_note(self, key: str) -> Any:
        """The value of a note, or `None`."""
        with suppress(OSError, ValueError, LookupError, TypeError), open(self._note_path(key), "rb") as file:
            note = json.load(file)
            if note["about"] is None or os.path.exists(self.path(note["about"])):
                return note["value"]
        return None

    def _note_path(self, key: str) -> str:
        return f"{self.directory}/.{key}.note"

    def fits(self, size: int) -> bool:
        return self.max_bytes is None or size <= self.max_bytes

    def put(self, key: str, claim: Claim, chunks: Iterable[bytes | memoryview], *, sync: bool) -> bool:
        """Write an entry. Return false, with nothing kept, if it alone is over the limit."""
        size = 0
        with naming_full_disk(self.path(key)):
            with open(claim.descriptor, "wb", closefd=False) as file:
                for chunk in chunks:
                    size += file.write(chunk)
                    if not self.fits(size):
                        return False
            if sync:
                os.fsync(claim.descriptor)
            _mark_used(claim.descriptor)
            self._admit(key, claim, size)
        return True

    def _admit(self, key: str, claim: Claim, size: int) -> None:
        ledger = f"{self.directory}/.usage"
        if self.max_bytes is None:
            with suppress(FileNotFoundError):
                os.unlink(ledger)  # It would no longer be true for a later user with a limit.
            claim.publish(self.path(key))
            return
        lock = Claim.wait(f"{ledger}.lock", _PATIENCE)
        if lock is None:
            raise FeedlineError(
                f"Another process has held the cache in {self.directory} for {_PATIENCE:g} s without progress.\n"
                "End that process if it is stopped or stuck."
            )
        with lock, open(os.open(ledger, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            text = file.read(20)
            used = int(text) if len(text) == 20 and text.isdigit() else None
            if used is None or used + size > self.max_bytes:
                used = self._evict(self.max_bytes, size, lock)
            # Counted before it appears: a crash in between makes the total too high, which the next eviction mends.
            os.pwrite(file.fileno(), b"%020d" % (used + size), 0)
            claim.publish(self.path(key))

    def _evict(self, limit: int, incoming: int, lock: Claim) -> int:
        entries = sorted(self._entries(lock))
        used = sum(size for _, size, _ in entries)
        if used + incoming <= limit:
            return used
        for _, size, path in entries:
            if used + incoming <= limit and used <= limit * _EVICT_TO:
                break
            with suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        for found in filter(None, map(_NOTE.fullmatch, os.listdir(self.directory))):
            if self.read_note(found[1]) is None:
                with suppress(OSError):
                    os.unlink(self._note_path(found[1]))
        return used

    def _entries(self, lock: Claim) -> Iterator[tuple[int, int, str]]:
        """Yield each entry's last use, size and path, and clear away what killed writers left."""
        for subfolder in filter(_SUBFOLDER.fullmatch, os.listdir(self.directory)):
            lock.show_progress()
            with suppress(NotADirectoryError, FileNotFoundError):
                for name in os.listdir(f"{self.directory}/{subfolder}"):
                    path = f"{self.directory}/{subfolder}/{name}"
                    if _ENTRY.fullmatch(name):
                        with suppress(FileNotFoundError):
                            status = os.stat(path)
                            yield status.st_mtime_ns, status.st_size, path
                    elif _PARTIAL.fullmatch(name) and (abandoned := Claim.attempt(path)):
                        abandoned.release()


def _mark_used(descriptor: int) -> None:
    # The kernel's own clock ticks too coarsely to order uses, but only a file's owner may name another time.
    now = time.time_ns()
    try:
        os.utime(descriptor, ns=(now, now))
    except OSError:
        with suppress(OSError):
            os.utime(descriptor)
