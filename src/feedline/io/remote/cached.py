"""Whole downloads, kept in a folder."""

import hashlib
import json
import os
import weakref
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from feedline.io.cache.store import Store
from feedline.io.remote.endpoint import CHUNK, Cancellation
from feedline.io.remote.transfer import Transfer
from feedline.io.remote.urls import identity

FORMAT = 1


class CachedTransfer(Transfer):
    """Serves the object from a copy, and from the network if it cannot have one.

    The copy is named after the object's version, so one that the server has replaced is never served.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None, size: int | None, store: Store) -> None:
        super().__init__(url, storage_options, size)
        self._store = store
        self._copy: int | None = None
        self._decided = False

    def chunks(self, position: int, cancellation: Cancellation) -> Generator[bytes, None, None]:
        if not self._decided:
            self._obtain(cancellation)
            self._decided = True
        if self._copy is None:
            yield from super().chunks(position, cancellation)
            return
        yield b""
        while chunk := os.pread(self._copy, CHUNK, position):
            position += len(chunk)
            yield chunk

    def _obtain(self, cancellation: Cancellation) -> None:
        self.pin(info := self.client.call("read", self.client.endpoint.stat, cancellation))
        options = self.client.options
        server = options.get("endpoint_url") or options.get("client_kwargs", {}).get("endpoint_url") or ""
        parts = [FORMAT, identity(self.client.url), identity(server), info.size, info.tag or info.modified]
        key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
        if self._find(key) or not self._store.fits(self.info.size or 0):
            return
        if (claim := self._store.claim(key, cancellation.sleep)) is None:
            return
        with claim, closing(super().chunks(0, cancellation)) as chunks:
            if not self._find(key) and self._store.put(key, claim, chunks, sync=True):
                self._keep(claim.descriptor)  # By its name, it may have been evicted already.

    def _find(self, key: str) -> bool:
        if (file := self._store.open(key)) is None:
            return False
        with file:
            if self.info.size not in (None, os.fstat(file.fileno()).st_size):
                return False
            self._keep(file.fileno())
        return True

    def _keep(self, descriptor: int) -> None:
        self._copy = os.dup(descriptor)
        self._release = weakref.finalize(self, os.close, self._copy)
        self.info = self.info._replace(size=os.fstat(self._copy).st_size)

    def close(self) -> None:
        if self._copy is not None:
            self._release()
