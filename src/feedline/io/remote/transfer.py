"""The bytes of one version of one object, across as many connections as it takes."""

import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

from feedline.io.remote.client import Client
from feedline.io.remote.endpoint import Cancellation, Info, Response
from feedline.io.remote.errors import Fault, NetworkError
from feedline.io.remote.urls import redact

# Without an ETag, a new connection repeats this many bytes, to show that it continues the same object.
_OVERLAP = 4096


class _Progress:
    """How far one call of `chunks` has come."""

    def __init__(self, position: int) -> None:
        self.position = position
        self.tail = b""
        """The last bytes before the position."""


class Transfer:
    """Several threads may read through it at once."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None, size: int | None = None) -> None:
        self.client = Client(url, storage_options)
        self.name = redact(url)
        self.info = Info(size)
        """What the listing and the server have said of the object so far."""
        self.size = None if self.client.endpoint.may_decode else size
        """The number of bytes that reading gives, once it is known."""
        self.serves_ranges = True
        self._lock = threading.Lock()

    def read(self, start: int, length: int, cancellation: Cancellation) -> bytes:
        """The `length` bytes from `start` on, or as many of them as there are."""
        if not length:
            return b""
        with closing(self.chunks(start, cancellation, start + length)) as chunks:
            return b"".join(filter(None, chunks))

    def chunks(
        self, position: int, cancellation: Cancellation, stop: int | None = None
    ) -> Generator[bytes, None, None]:
        """Yield the object from `position` to `stop` or its end. An empty chunk says that the server has answered."""
        failures, progress = 0, _Progress(position)
        while True:
            before = progress.position
            repeat = progress.tail if self.info.tag is None else b""
            try:
                with self.client.endpoint.get(before - len(repeat), stop, cancellation) as reply:
                    self.pin(reply.info)
                    yield from self._new_bytes(reply, repeat, progress, stop, cancellation)
                cancellation.check()
                if progress.position == stop or progress.position >= (self.size or 0):
                    return
                if progress.position > before and progress.position == reply.stop:  # Some servers cap a range.
                    failures = 0
                    continue
                raise Fault("the connection closed early")
            except Fault as caught:
                fault = caught
            if progress.position == stop:
                return
            failures = 1 if progress.position > before else failures + 1
            self.client.recover(f"read {self.name} at byte {progress.position:,}", fault, failures, cancellation)

    def _new_bytes(
        self, reply: Response, repeat: bytes, progress: _Progress, stop: int | None, cancellation: Cancellation
    ) -> Iterator[bytes]:
        """Yield a reply's bytes from the position on. Those just before the position must equal `repeat`."""
        unwanted = progress.position - len(repeat) - reply.start
        if unwanted < 0:
            raise Fault("the server sent another range than the one asked for", lasting=True)
        if unwanted:
            self.serves_ranges = False
        yield b""
        received = reply.start
        for chunk in reply.chunks:
            cancellation.check()
            received += len(chunk)
            if self.size is not None and received > self.size:
                raise Fault(f"the server sent more than the {self.size:,} bytes that it gave as the size", lasting=True)
            if unwanted:
                chunk, unwanted = chunk[unwanted:], max(unwanted - len(chunk), 0)
            if repeat:
                if chunk[: len(repeat)] != repeat[: len(chunk)]:
                    raise self._changed("its bytes differ from those already read")
                chunk, repeat = chunk[len(repeat) :], repeat[len(chunk) :]
            if chunk := chunk if stop is None else chunk[: stop - progress.position]:
                progress.position += len(chunk)
                progress.tail = (progress.tail + chunk[-_OVERLAP:])[-_OVERLAP:]
                yield chunk
            if progress.position == stop and reply.stop != stop:  # The server is sending more than was asked for.
                return
        cancellation.check()
        if self.size is None and progress.position != stop:
            if repeat or (unwanted and progress.tail):
                raise Fault("the connection closed early")
            self.size = received

    def pin(self, info: Info) -> None:
        """Take note of a reply's description of the object."""
        self.expect(info)
        if not info.decoded and self.info.size is not None:
            self.size = self.info.size

    def expect(self, info: Info) -> None:
        """Remember a description of the object, and refuse one that contradicts an earlier one."""
        with self._lock:
            old = self.info
            compared = [("size", old.size, info.size), ("ETag", old.tag, info.tag)]
            if not info.decoded:
                compared.append(("size", self.size, info.size))
            if old.tag is None or info.tag is None:
                compared.append(("modification time", old.modified, info.modified))
            for what, before, now in compared:
                if before is not None and now is not None and before != now:
                    raise self._changed(f"its {what} was {before} and is now {now}")
            size = info.size if old.size is None else old.size
            self.info = Info(size, old.tag or info.tag, old.modified or info.modified, decoded=info.decoded)

    def _changed(self, how: str) -> NetworkError:
        return NetworkError(
            f"{self.name} changed while it was being read: {how}.\n"
            "Write new data under new names, or start the epoch again."
        )

    def close(self) -> None:
        """Let go of whatever is kept between calls of `chunks`."""
