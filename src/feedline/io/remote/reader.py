"""A seekable file over a transfer.

While it is read in order, a thread streams the object and keeps ahead of the reader. After a seek it asks for exact
ranges instead: a stream can only be left by closing its connection, and Parquet seeks for every column.
"""

import errno
import io
import sys
import threading
from collections import deque
from contextlib import closing
from typing import Any

from feedline.io.remote.endpoint import Cancellation, Cancelled
from feedline.io.remote.transfer import Transfer

READ_AHEAD = 8 << 20
# The least that is fetched at once. A window that starts at this size grows with what is read.
_SMALL_WINDOW = 1 << 18
# A reader that has gone on in order for this long after a seek gets a stream again.
_STREAM_AFTER = 4 << 20
# Reading through a gap this short is quicker than a new request.
_SHORT_GAP = 1 << 20
_CLOSED = "The file was closed."


class _Fetcher:
    """A thread that fetches from one offset on, until it is `window` bytes ahead."""

    def __init__(self, transfer: Transfer, offset: int, window: int, horizon: int) -> None:
        self.fetched = offset
        self._horizon = horizon
        self._window = window
        self._held = 0
        self._chunks: deque[bytes] = deque()
        self._answered = self._ended = self._stopped = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._cancellation = Cancellation()
        self._thread = threading.Thread(target=self._run, args=(transfer,), name="feedline-read-ahead", daemon=True)
        self._thread.start()

    def _run(self, transfer: Transfer) -> None:
        try:
            with closing(transfer.chunks(self.fetched, self._cancellation)) as chunks:
                for chunk in chunks:
                    with self._changed:
                        self._answered = True
                        if chunk:
                            self._chunks.append(chunk)
                            self._held += len(chunk)
                            self.fetched += len(chunk)
                        self._changed.notify_all()
                        self._changed.wait_for(self._has_room)
                    self._cancellation.check()
        except BaseException as error:
            self._error = ValueError(_CLOSED) if isinstance(error, Cancelled) else error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _has_room(self) -> bool:
        return self._stopped or self._held < (self._window if self.fetched < self._horizon else _SMALL_WINDOW)

    def aim(self, horizon: int) -> None:
        with self._changed:
            self._horizon = horizon
            self._changed.notify_all()

    def await_answer(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._answered or self._ended)
        if not self._answered and self._error is not None:
            raise self._error

    def take(self) -> bytes:
        """Return the next chunk, or nothing at the end. A failure is raised once the reader gets to it."""
        with self._changed:
            self._changed.wait_for(lambda: self._chunks or self._ended)
            if self._chunks:
                chunk = self._chunks.popleft()
                self._held -= len(chunk)
                self._window = min(self._window + len(chunk), READ_AHEAD)
                self._changed.notify_all()
                return chunk
        if self._error is not None:
            raise self._error
        return b""

    def stop(self) -> bool:
        """Return whether the thread has ended. One that is still connecting ends by itself, at its timeout."""
        # In a forked child and at exit the thread is gone, and may have taken a lock with it.
        if not self._thread.is_alive() or sys.is_finalizing():
            return True
        if self._thread is threading.current_thread():  # The garbage collector closes files on any thread.
            threading.Thread(target=self.stop, daemon=True).start()
            return False
        self._cancellation.cancel()
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        self._thread.join(2)
        return not self._thread.is_alive()


class RemoteFile(io.RawIOBase):
    def __init__(self, transfer: Transfer, offset: int, probing: bool) -> None:
        self.name = transfer.name
        self._transfer = transfer
        self._position = offset
        self._chunk = memoryview(b"")
        self._chunk_start = offset
        self._horizon = sys.maxsize
        self._in_order = 0
        """The bytes fetched as ranges since the last seek."""
        self._cancellation = Cancellation()
        self._fetcher: _Fetcher | None = _Fetcher(
            transfer, offset, _SMALL_WINDOW if probing else READ_AHEAD, self._horizon
        )

    def stop_ahead_at(self, offset: int) -> None:
        self._horizon = offset
        if self._fetcher is not None:
            self._fetcher.aim(offset)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self._position if whence == io.SEEK_CUR else self._size()
        if offset < 0:
            raise OSError(errno.EINVAL, f"Cannot seek to byte {offset} of {self.name}.")
        self._position = offset
        return offset

    def _size(self) -> int:
        transfer = self._transfer
        if transfer.size is None and self._fetcher is not None:
            self._fetcher.await_answer()
        while transfer.size is None:  # The server does not say, so the only way is to read to the end.
            self._take(self._fetcher or self._stream(self._chunk_start + len(self._chunk)))
        return transfer.size

    def readinto(self, buffer: Any) -> int:
        while not 0 <= (start := self._position - self._chunk_start) < len(self._chunk):
            fetcher = self._fetcher
            if fetcher is not None and start >= 0 and self._position <= fetcher.fetched + _SHORT_GAP:
                more = self._take(fetcher)
            else:
                more = self._fetch(memoryview(buffer).nbytes)
            if not more:
                return 0
        target = memoryview(buffer).cast("B")
        part = self._chunk[start : start + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(1 << 20), b""))  # type: ignore[arg-type, unused-ignore]

    def _fetch(self, wanted: int) -> bool:
        """Make the chunk at the position the current one, or start a stream there. Return false at the end."""
        transfer, position = self._transfer, self._position
        if transfer.size is not None and position >= transfer.size:
            return False
        if self._fetcher is not None or not 0 <= position - self._chunk_start - len(self._chunk) <= _SMALL_WINDOW:
            self._in_order = 0
        if (fetcher := self._fetcher) is not None:
            fetcher.stop()
            self._fetcher = None
        if self._in_order >= _STREAM_AFTER or transfer.info.decoded or not transfer.serves_ranges:
            return self._take(self._stream(position))
        length = min(max(wanted, self._in_order, _SMALL_WINDOW), READ_AHEAD)
        try:
            self._chunk, self._chunk_start = memoryview(transfer.read(position, length, self._cancellation)), position
        except Cancelled:
            raise ValueError(_CLOSED) from None
        self._in_order += len(self._chunk)
        return bool(self._chunk)

    def _stream(self, offset: int) -> _Fetcher:
        self._chunk, self._chunk_start = memoryview(b""), offset
        self._fetcher = fetcher = _Fetcher(self._transfer, offset, max(self._in_order, _SMALL_WINDOW), self._horizon)
        if self.closed:  # By another thread, which did not see this fetcher.
            fetcher.stop()
        return fetcher

    def _take(self, fetcher: _Fetcher) -> bool:
        if chunk := fetcher.take():
            self._chunk_start += len(self._chunk)
            self._chunk = memoryview(chunk)
        return bool(chunk)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._cancellation.cancel()
            # Without a fetcher another thread may be in mid-read, so the transfer is left to close when it is dropped.
            if (fetcher := self._fetcher) is not None and fetcher.stop():
                self._transfer.close()
