"""The bytes of one version of one object, across as many connections as it takes."""

from collections.abc import Generator, Mapping
from typing import Any

from feedline.io.remote.client import Client
from feedline.io.remote.endpoint import Cancellation, Info
from feedline.io.remote.errors import Fault, NetworkError
from feedline.io.remote.urls import redact

# Without an ETag, a new connection repeats this many bytes, to show that it continues the same object.
_OVERLAP = 4096


class Transfer:
    def __init__(self, url: str, storage_options: Mapping[str, Any] | None, size: int | None = None) -> None:
        self.client = Client(url, storage_options)
        self.name = redact(url)
        self.info = Info(size)

    def chunks(self, position: int, cancellation: Cancellation) -> Generator[bytes, None, None]:
        """Yield the object from `position` on. An empty chunk says that the server has answered."""
        failures, tail = 0, b""
        while True:
            before = position
            repeat = tail if self.info.tag is None else b""
            start = position - len(repeat)
            try:
                with self.client.endpoint.get(start, cancellation) as reply:
                    self.pin(reply.info)
                    if reply.start > start:
                        raise Fault("the server sent another range than the one asked for", lasting=True)
                    yield b""
                    unwanted = start - reply.start
                    for chunk in reply.chunks:
                        cancellation.check()
                        if unwanted:
                            chunk, unwanted = chunk[unwanted:], max(unwanted - len(chunk), 0)
                        if repeat:
                            if chunk[: len(repeat)] != repeat[: len(chunk)]:
                                raise self._changed("its bytes differ from those already read")
                            chunk, repeat = chunk[len(repeat) :], repeat[len(chunk) :]
                        if chunk:
                            position += len(chunk)
                            tail = (tail + chunk[-_OVERLAP:])[-_OVERLAP:]
                            yield chunk
                cancellation.check()
                if self.info.size is None:
                    if repeat or (unwanted and tail):
                        raise Fault("the connection closed early")
                    self.info = self.info._replace(size=position - unwanted)
                if position >= (self.info.size or 0):
                    return
                if position > before and position == reply.stop:  # Some servers cap the length of a range.
                    failures = 0
                    continue
                raise Fault("the connection closed early")
            except Fault as caught:
                fault = caught
            failures = 1 if position > before else failures + 1
            self.client.recover(f"read {self.name} at byte {position:,}", fault, failures, cancellation)

    def pin(self, info: Info) -> None:
        """Remember what the server says of the object, and refuse an answer that contradicts an earlier one."""
        old = self.info
        compared = [("size", old.size, info.size), ("ETag", old.tag, info.tag)]
        if old.tag is None or info.tag is None:
            compared.append(("modification time", old.modified, info.modified))
        for what, before, now in compared:
            if before is not None and now is not None and before != now:
                raise self._changed(f"its {what} was {before} and is now {now}")
        self.info = Info(
            info.size if old.size is None else old.size, old.tag or info.tag, old.modified or info.modified
        )

    def _changed(self, how: str) -> NetworkError:
        return NetworkError(
            f"{self.name} changed while it was being read: {how}.\n"
            "Write new data under new names, or start the epoch again."
        )

    def close(self) -> None:
        """Let go of whatever is kept between calls of `chunks`."""
