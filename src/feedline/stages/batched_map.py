"""A map whose function is faster on many items at once, such as a tokenizer.

To the rest of the plan it is a map like any other: one output for each input, and no position of its own. So how many
items went into a call, which varies with their size and with where it runs, shows in no stream and no checkpoint.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from feedline.core import events
from feedline.core.context import Context
from feedline.core.marks import Position
from feedline.core.read_ahead import ReadAheadChunk
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Trace, blame, locate
from feedline.stages.maps import Map, Stopped

_MOST_ITEMS = 256
_MOST_BYTES = 64 * 1024
"""Enough text for a call's own cost to vanish, and little enough for each of many sources to hold in each lane."""
_MOST_SECONDS = 0.05


class BatchedFunction:
    """The function of a `BatchedMap`."""

    def __call__(self, item: Any) -> Any:
        return self.many([item])[0]

    def many(self, items: list[Any]) -> list[Any]:
        raise NotImplementedError


def takes_many(fn: object) -> TypeGuard[BatchedFunction]:
    return isinstance(fn, BatchedFunction)


@dataclass(frozen=True, eq=False, repr=False)
class BatchedMap(Map):
    """If `fn.many` raises, `fn` is called on each item to find the one at fault."""

    fn: BatchedFunction

    def open(self, ctx: Context, mark: Any) -> Cursor:
        calls = _Calls(self, ctx.open(self.source, mark))
        return Cursor(calls.items(), calls.position, calls.skip, calls.trace)


class _Calls:
    def __init__(self, stage: BatchedMap, stream: Stream) -> None:
        self._stage, self._input = stage, stream
        self._chunk: ReadAheadChunk | None = None
        """What has been read ahead. With `None`, the input stands where the consumer does."""
        self._before: Position | None = None
        self._results: list[Any] | None = None
        self._given = 0
        self._size = 1

    def position(self) -> Position:
        if self._chunk is None or self._before is None:
            return self._input.position()
        return self._chunk.position(self._given) or self._before

    def trace(self) -> Trace:
        return self._input.trace() if self._chunk is None else self._chunk.traces[self._given - 1]

    def _read(self) -> ReadAheadChunk:
        stream = self._input
        size = self._size if stream.ctx.run.replay.allows_read_ahead else 1
        self._before, self._given = stream.position(), 0
        self._chunk = chunk = ReadAheadChunk(
            stream,
            size,
            demanded=events.demanded(),
            max_bytes=_MOST_BYTES,
            max_seconds=_MOST_SECONDS,
        )
        self._size = 1 if chunk.congested else min(2 * size, _MOST_ITEMS)
        try:
            self._results = self._stage.fn.many(chunk.items)
        except Exception:
            self._results = None
        return chunk

    def _finish(self, chunk: ReadAheadChunk) -> bool:
        """Meet what came after a chunk's last item, and return whether the input goes on."""
        self._chunk = self._results = None
        chunk.reach(self._given)
        if chunk.error is not None:
            raise chunk.error
        return not chunk.ended

    def _call(self, item: Any) -> Any:
        try:
            return self._stage.fn(item)
        except Exception as error:
            failure = blame(error, self._stage.label, locate(self.trace(), item))
            if not self._stage.catches:
                raise failure  # noqa: B904 - `blame` has chained it
            return Stopped(0, failure)

    def items(self) -> Iterator[Any]:
        while True:
            chunk = self._chunk or self._read()
            if (at := self._given) == len(chunk.items):
                if not self._finish(chunk):
                    return
                continue
            if chunk.effects:
                chunk.reach(at)
            self._given = at + 1
            yield self._call(chunk.items[at]) if self._results is None else self._results[at]

    def skip(self, n: int) -> int:
        done = 0
        if (chunk := self._chunk) is not None:
            done = min(n, len(chunk.items) - self._given)
            for at in range(self._given, self._given + done):
                chunk.reach(at)
            self._given += done
            if done == n or not self._finish(chunk):
                return done
        self._size = 1  # A restore passes over most items, and should not work on those.
        return done + self._input.skip(n - done)
