"""Transfers that keep what they fetch in a folder: whole objects, or single ranges."""

import os
import sys
import threading
import weakref
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from feedline.io.cache.store import Store
from feedline.io.remote import offline
from feedline.io.remote.endpoint import CHUNK, Cancellation, Info
from feedline.io.remote.transfer import Transfer


def transfer_of(
    url: str,
    storage_options: Mapping[str, Any] | None,
    size: int | None,
    cache_dir: str | os.PathLike[str] | None,
    cache_bytes: int | None,
    cache_ranges: bool = False,
) -> Transfer:
    if cache_dir is None:
        return Transfer(url, storage_options, size)
    kind = CachedRanges if cache_ranges else CachedTransfer
    return kind(url, storage_options, size, Store(os.fspath(cache_dir), cache_bytes))


class CachedTransfer(Transfer):
    """Serves the object from a copy, and from the network if it cannot have one.

    The copy is named after the object's version, so one that the server has replaced is not served, unless the server
    is down and cannot say so.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None, size: int | None, store: Store) -> None:
        super().__init__(url, storage_options, size)
        self._store = store
        self._address = offline.address(url, storage_options)
        self._copy: int | None = None
        self._decided = False
        self._deciding = threading.Lock()

    def chunks(
        self, position: int, cancellation: Cancellation, stop: int | None = None
    ) -> Generator[bytes, None, None]:
        with self._deciding:
            cancellation.check()
            if not self._decided:
                self._obtain(cancellation)
                self._decided = True
        if self._copy is None:
            yield from super().chunks(position, cancellation, stop)
            return
        yield b""
        end = sys.maxsize if stop is None else stop
        while chunk := os.pread(self._copy, min(CHUNK, end - position), position):
            position += len(chunk)
            yield chunk

    def _obtain(self, cancellation: Cancellation) -> None:
        cached = offline.cached_version(self._store, self._address)
        info = _pin_version(self, cached, cancellation)
        key = offline.key_of_copy(self._address, info)
        if not self._find(key):
            self._download(key, cancellation)
        if self._copy is not None and info != cached:
            offline.note_version(self._store, self._address, info, about=key)

    def _download(self, key: str, cancellation: Cancellation) -> None:
        if not self._store.fits(self.info.size or 0) or (claim := self._store.claim(key, cancellation.sleep)) is None:
            return
        with claim, closing(super().chunks(0, cancellation)) as chunks:
            if not self._find(key) and self._store.put(key, claim, chunks, sync=True):
                self._keep(claim.descriptor)  # By its name, it may have been evicted already.

    def _find(self, key: str) -> bool:
        if (file := self._store.open(key)) is None:
            return False
        with file:
            if self.size not in (None, os.fstat(file.fileno()).st_size):
                return False
            self._keep(file.fileno())
        return True

    def _keep(self, descriptor: int) -> None:
        self._copy = os.dup(descriptor)
        self._release = weakref.finalize(self, os.close, self._copy)
        self.size = os.fstat(self._copy).st_size

    def close(self) -> None:
        if self._copy is not None:
            self._release()


class CachedRanges(Transfer):
    """Keeps each range that `read` is asked for as an entry of its own, so that a small cache serves large objects."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None, size: int | None, store: Store) -> None:
        super().__init__(url, storage_options, size)
        self._store = store
        self._address = offline.address(url, storage_options)
        self._version: Info | None = None
        self._asking = threading.Lock()

    def read(self, start: int, length: int, cancellation: Cancellation) -> bytes:
        cancellation.check()
        key = offline.key_of_copy([*self._address, f"{start}+{length}"], self._current_version(cancellation))
        if (data := self._load(key, start, length)) is not None:
            return data
        if not self._store.fits(length) or (claim := self._store.claim(key, cancellation.sleep)) is None:
            return super().read(start, length, cancellation)
        with claim:
            if (data := self._load(key, start, length)) is None:
                self._store.put(key, claim, [data := super().read(start, length, cancellation)], sync=True)
        return data

    def _current_version(self, cancellation: Cancellation) -> Info:
        with self._asking:
            if self._version is None:
                address = [*self._address, "ranges"]
                cached = offline.cached_version(self._store, address)
                self._version = _pin_version(self, cached, cancellation)
                if self._version != cached:
                    offline.note_version(self._store, address, self._version, about=None)
            return self._version

    def _load(self, key: str, start: int, length: int) -> bytes | None:
        if (file := self._store.open(key)) is None:
            return None
        with file:
            data = file.readall()
        return data if self.size is None or len(data) == max(0, min(length, self.size - start)) else None


def _pin_version(transfer: Transfer, cached: Info | None, cancellation: Cancellation) -> Info:
    """Ask the server which version it has. If it is down, settle for the `cached` one."""
    client = transfer.client
    if cached is None or transfer.info.size not in (None, cached.size):
        info = client.call("read", client.endpoint.stat, cancellation)
    else:
        info = offline.unless_down(client, lambda: client.endpoint.stat(cancellation), cancellation) or cached
    transfer.pin(info)
    return info
