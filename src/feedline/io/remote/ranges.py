"""Exact byte ranges of one URL, for readers that know where their records are."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from feedline.core.errors import FeedlineError
from feedline.io.remote.cached import transfer_of
from feedline.io.remote.endpoint import Cancellation, Cancelled, Info


class RemoteObject:
    """One version of a remote object. Any number of threads may read it at once, each range with one request.

    Making it sends nothing. Failed requests are tried again, and a reply that describes another version than the first
    one did, or another size than `size`, is a `NetworkError`. A pickled copy expects the same version. With `cache_dir`
    the first read fetches the whole object there, and the ranges come from that copy. With `cache_ranges`
    too, only the ranges that are read are kept, each found again by its exact start and length.
    """

    def __init__(
        self,
        url: str,
        storage_options: Mapping[str, Any] | None = None,
        size: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        cache_ranges: bool = False,
    ) -> None:
        self._arguments = (url, storage_options, size, cache_dir, cache_bytes, cache_ranges)
        self._transfer = transfer_of(*self._arguments)
        self._cancellation = Cancellation()
        self.name = self._transfer.name
        """The URL without its credentials."""

    def read(self, start: int, length: int) -> bytes:
        """The `length` bytes from `start` on. There are fewer only where the object ends."""
        if start < 0 or length < 0:
            raise ValueError(f"Cannot read {length:,} bytes from byte {start:,} of {self.name}.")
        try:
            return self._transfer.read(start, length, self._cancellation)
        except Cancelled:
            raise self._closed() from None

    @property
    def comes_unpacked(self) -> bool:
        """Whether a read has shown that the store unpacks the object, so that it has more bytes than were listed."""
        return self._transfer.info is not None and self._transfer.info.decoded

    def size(self) -> int:
        """The number of bytes that can be read. If the server does not tell, this reads them all."""
        transfer = self._transfer
        try:
            if transfer.size is None:
                transfer.read(0, 1, self._cancellation)
            if transfer.size is None:
                with closing(transfer.chunks(0, self._cancellation)) as chunks:
                    return sum(map(len, chunks))
        except Cancelled:
            raise self._closed() from None
        return transfer.size

    def close(self) -> None:
        """Break off the reads that are under way, and refuse later ones."""
        self._cancellation.cancel()  # A cached copy is closed when the object is dropped, as a read may be using it.

    def _closed(self) -> FeedlineError:
        error = FeedlineError(f"{self.name} was closed while it was being read.")
        error.skippable = False  # type: ignore[attr-defined]
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteObject, self._arguments, self._transfer.info

    def __setstate__(self, info: Info) -> None:
        self._transfer.expect(info)

    def __repr__(self) -> str:
        return f"RemoteObject({self.name!r})"
