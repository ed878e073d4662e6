"""`prefetch`: a thread that reads the input ahead of the consumer."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core import events
from feedline.core.buffers import BufferSpec
from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.marks import Position
from feedline.core.read_ahead import ReadAheadChunk
from feedline.core.read_ahead_queue import QueuedChunk, ReadAheadQueue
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
        return Trait.TRANSPARENT | Trait.ITEMWISE | Trait.BACKGROUND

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
    """The thread queues each item by itself, so that none waits for a slow one that comes after it."""

    def __init__(self, stream: Stream, spec: BufferSpec) -> None:
        self._input = stream
        self._max_items, self._max_bytes = spec.buffer_size or sys.maxsize, spec.max_bytes
        self._queue = ReadAheadQueue[QueuedChunk]()
        # A condition's own `with` is Python code, where a KeyboardInterrupt would leave the lock held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._front: Position
        """Where the input stands. Like `_before_queue`, it is set before the thread reads."""
        self._before_queue: tuple[Position, Trace] | None = None
        """Where the consumer stands until it takes from the queue."""
        self._crash: BaseException | None = None
        self._waiting = self._demanded = self._congested = False
        self._pulling = self._paused = self._stopped = self._exhausted = self._ended = self._abandoned = False

    def position(self) -> Position:
        if self._before_queue is None:
            return self._input.position()
        return (self._queue.current and self._queue.position()) or self._before_queue[0]

    def trace(self) -> Trace:
        return self._input.trace() if self._before_queue is None else self._queue.trace() or self._before_queue[1]

    def _note_input(self) -> None:
        self._front, self._queue.current = self._input.position(), None
        self._before_queue = self._front, self._input.trace()

    def _should_pull(self) -> bool:
        queue = self._queue
        if self._paused:
            return False
        if self._waiting and not queue.chunks:
            return True
        full = queue.size >= self._max_items or (self._max_bytes is not None and queue.nbytes >= self._max_bytes)
        return not full and not self._congested and self._input.ctx.run.replay.allows_read_ahead

    def _read(self) -> None:
        changed = self._changed
        try:
            while not self._exhausted:
                with self._lock:
                    changed.wait_for(lambda: self._stopped or self._should_pull())
                    if self._stopped:
                        return
                    self._pulling, demanded = True, self._waiting and self._demanded and not self._queue.chunks
                ahead = ReadAheadChunk(self._input, 1, demanded=demanded, max_bytes=self._max_bytes)
                with self._lock:
                    self._queue.append(QueuedChunk.as_read(ahead, self._front))
                    self._front = ahead.after or self._front
                    self._pulling, self._congested, self._exhausted = False, ahead.congested, ahead.after is None
                    changed.notify_all()
        except BaseException as error:
            self._crash = error
        finally:
            with self._lock:
                self._pulling, self._exhausted = False, True
                changed.notify_all()
            if self._abandoned:
                self._input.close()

    def _take(self) -> list[Any]:
        """The next item in a list, or an empty list at the end."""
        if self._ended:
            return []
        queue = self._queue
        if self._thread is None:
            self._note_input()
            self._thread = threading.Thread(target=self._read, name="feedline prefetch", daemon=True)
            self._thread.start()
        with self._lock:
            if not queue.chunks:
                self._waiting, self._demanded, self._paused = True, events.demanded(), False
                self._changed.notify_all()
                self._changed.wait_for(lambda: queue.chunks or self._stopped or self._exhausted)
                self._waiting = False
            if self._stopped or not queue.chunks:
                raise self._crash or FeedlineError("The run was closed while it was being read.")
        found = list(queue.run()) if queue.chunks[0].size else []
        with self._lock:
            chunk = queue.pop()
            self._changed.notify_all()
        if chunk.ahead.congested:
            events.stop_reading_ahead()
        queue.finish(chunk)
        self._ended = not found
        return found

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
            while done < n and (self._queue.chunks or self._exhausted or self._stopped):
                if not self._take():
                    return done
                done += 1
            if done < n:
                done += self._input.skip(n - done)
                self._note_input()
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
        self._queue.clear()
        # A thread that is stuck in a user's function cannot be stopped. It closes the input when it comes back.
        self._abandoned = True
        if thread is None or not thread.is_alive():
            self._input.close()
