"""`prefetch`: a thread that reads the input ahead of the consumer."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.buffers import BufferSpec, size_of
from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.events import reading
from feedline.core.marks import Position
from feedline.core.read_ahead import ReadAheadChunk, may_read_ahead
from feedline.core.stage import OneToOne, Trait
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Trace

_JOIN_SECONDS = 5.0


@dataclass(frozen=True, eq=False, repr=False)
class Prefetch(OneToOne):
    buffer: BufferSpec

    name = "prefetch"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT | Trait.ITEMWISE | Trait.BACKGROUND | Trait.PORTABLE

    @property
    def label(self) -> str:
        in_bytes = f", max_bytes={self.buffer.max_bytes}" if self.buffer.max_bytes else ""
        return f"prefetch({self.buffer.buffer_size}{in_bytes})"

    def open(self, ctx: Context, mark: Any) -> Cursor:
        reader = _Reader(ctx.open(self.source, mark, owned=False), self.buffer)
        ctx.on_interrupt(reader.interrupt)
        ctx.on_close(reader.close)
        return Cursor(reader.items(), reader.position, reader.skip, reader.trace)


class _Reader:
    """Each item travels with the position after it, so the consumer's position is known however far ahead this is."""

    def __init__(self, stream: Stream, spec: BufferSpec) -> None:
        self._input = stream
        self._max_items, self._max_bytes = spec.buffer_size or sys.maxsize, spec.max_bytes
        self.held: deque[tuple[ReadAheadChunk, int]] = deque()
        self._nbytes = 0
        # A condition's own `with` is Python code, where a KeyboardInterrupt would leave the lock held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._reached: tuple[Position, Trace] | None = None
        """Where the consumer stands, when the input is ahead of it."""
        self._crash: BaseException | None = None
        self._waiting = self._demanded = self._congested = False
        self._pulling = self._paused = self._stopped = self._exhausted = self._ended = self._abandoned = False

    def position(self) -> Position:
        return self._input.position() if self._reached is None else self._reached[0]

    def trace(self) -> Trace:
        return self._input.trace() if self._reached is None else self._reached[1]

    def _should_pull(self) -> bool:
        if self._paused:
            return False
        if self._waiting and not self.held:
            return True
        full = len(self.held) >= self._max_items or (self._max_bytes is not None and self._nbytes >= self._max_bytes)
        return not full and not self._congested and may_read_ahead(self._input)

    def _read(self) -> None:
        changed = self._changed
        try:
            while not self._exhausted:
                with self._lock:
                    changed.wait_for(lambda: self._stopped or self._should_pull())
                    if self._stopped:
                        return
                    self._pulling, demanded = True, self._waiting and self._demanded and not self.held
                chunk = ReadAheadChunk(self._input, 1, demanded=demanded)
                size = size_of(chunk.items) if self._max_bytes else 0
                with self._lock:
                    self.held.append((chunk, size))
                    self._nbytes += size
                    self._pulling, self._congested, self._exhausted = False, chunk.congested, chunk.after is None
                    changed.notify_all()
                del chunk
        except BaseException as error:
            self._crash = error
        finally:
            with self._lock:
                self._pulling, self._exhausted = False, True
                changed.notify_all()
            if self._abandoned:
                self._input.close()

    def _next(self) -> ReadAheadChunk:
        if self._thread is None:
            self._reached = self._input.position(), self._input.trace()
            self._thread = threading.Thread(target=self._read, name="feedline prefetch", daemon=True)
            self._thread.start()
        with self._lock:
            if not self.held:
                self._waiting, self._demanded, self._paused = True, not reading.ahead, False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self.held or self._stopped or self._exhausted)
                self._waiting = False
            if self._stopped or not self.held:
                raise self._crash or FeedlineError("The run was closed while it was being read.")
            chunk, size = self.held.popleft()
            self._nbytes -= size
            self._changed.notify_all()
        return chunk

    def _take(self) -> list[Any]:
        """The next item in a list, or an empty list at the end."""
        if self._ended:
            return []
        chunk = self._next()
        if chunk.effects:
            chunk.reach(0)
        if chunk.congested:
            reading.congested = True
        if chunk.error is not None:
            raise chunk.error
        assert self._reached is not None
        self._reached, self._ended = (chunk.after or chunk.at_end or self._reached[0], chunk.traces[0]), chunk.ended
        return chunk.items

    def items(self) -> Iterator[Any]:
        while found := self._take():
            yield found.pop()

    def skip(self, n: int) -> int:
        if self._thread is None:
            return self._input.skip(n)
        with self._lock:
            self._paused = True
            self._changed.wait_for(lambda: not self._pulling or self._stopped)
        try:
            done = 0
            while done < n and (self.held or self._exhausted or self._stopped):
                if not self._take():
                    return done
                done += 1
            if done < n:
                done += self._input.skip(n - done)
                self._reached = self._input.position(), self._input.trace()
            return done
        finally:
            with self._lock:
                self._paused = False
                self._changed.notify_all()

    def interrupt(self) -> None:
        self._stopped = True
        if self._lock.acquire(timeout=1):  # In a forked child, its owner may be gone.
            self._changed.notify_all()
            self._lock.release()

    def close(self) -> None:
        self.interrupt()
        self._input.ctx.interrupt()
        thread = self._thread
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            thread.join(_JOIN_SECONDS)
        self.held.clear()
        # A thread that is stuck in a user's function cannot be stopped. It closes the input when it comes back.
        self._abandoned = True
        if thread is None or not thread.is_alive():
            self._input.close()
