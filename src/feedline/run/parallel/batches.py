"""Batches that are made up before their members have been mapped, so that one worker decodes and collates each.

That saves sending every decoded member back. But a batch of large raw items, such as 16 videos, would be held and
copied whole. So once a batch looks too large, its members go to the pool one by one, and are batched afterwards.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from feedline.core.buffers import size_of
from feedline.core.context import Context
from feedline.core.marks import Position
from feedline.core.stream import Stream
from feedline.core.traces import Trace
from feedline.run.parallel.runner import KernelRunner, RawBatch
from feedline.run.parallel.window import Window
from feedline.workers.placement import most_workers

_WEIGHED_ABOVE = 16 * 1024
_WEIGHED_EVERY = 16
"""Small members are weighed only now and then, since that costs more than reading them."""


class BatchReader:
    def __init__(self, ctx: Context, stream: Stream, runner: KernelRunner, n: int, drop_last: bool) -> None:
        self._ctx, self._input, self._n, self._drop_last = ctx, stream, n, drop_last
        self._runner, self._members = runner, runner.for_members()
        placement = runner.placement
        # Each worker needs a batch in hand and one waiting.
        self._max_bytes = (placement.max_bytes or sys.maxsize) // (2 * most_workers(placement.spec))
        self._window: Window | None = None
        """Maps the members, from the first batch that was too large on."""
        self._mapped: Iterator[Any] = iter(())

    def position(self) -> Position:
        return self._input.position() if self._window is None else self._window.position().at(self._window.given)

    def trace(self) -> Trace:
        return (self._window or self._input).trace()

    def skip(self, n: int) -> int:
        members = (self._window or self._input).skip(n * self._n)
        return members // self._n if self._drop_last else -(-members // self._n)

    def batches(self) -> Iterator[RawBatch]:
        while True:
            batch = RawBatch()
            if self._window is None and self._runner.window.sending:
                self._read_raw(batch)
            elif self._window is None:
                batch.extend(self._members.call_here(self._input, self._n))
            if self._window is not None:
                batch.extend(islice(self._mapped, self._n - len(batch)))
            short = len(batch) < self._n
            if batch and not (short and self._drop_last):
                yield batch
            if short:
                return

    def _read_raw(self, batch: RawBatch) -> None:
        trace, size, nbytes = self._input.trace, 0, 0
        for count, item in enumerate(islice(self._input.items, self._n), 1):
            batch.append(item)
            batch.traces.append(trace())
            if size > _WEIGHED_ABOVE or count % _WEIGHED_EVERY == 1:
                size = size_of(item)
            nbytes += size
            if nbytes * self._n > self._max_bytes * count and count < self._n:
                self._window = self._members.open_window(self._ctx, self._input)
                self._mapped = chain.from_iterable(self._window.runs())
                return
