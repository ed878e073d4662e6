"""Reading ahead of the consumer, without letting it show."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import islice
from time import perf_counter
from typing import Any

from feedline.core.buffers import size_of
from feedline.core.events import Effect, reading, report
from feedline.core.marks import Position
from feedline.core.stream import Stream
from feedline.core.traces import Trace

_SAMPLED_BYTES = 1 << 15
"""One item is weighed for about this many bytes, since weighing every small item would cost more than reading it."""
_MOST_UNWEIGHED = 32
_FEWEST_RECALLED = 4
"""For a shorter chunk, taking each trace as it comes is cheaper than asking the lineage for all of them."""


class _EffectsByItem:
    """Files each effect under the index of the item that is being read."""

    def __init__(self, items: list[Any], effects: dict[int, list[Effect]]) -> None:
        self._items, self._effects = items, effects

    def append(self, effect: Effect) -> None:
        self._effects.setdefault(len(self._items), []).append(effect)


class ReadAheadChunk:
    """Up to `n` items of a stream, with all that the consumer must meet in its turn: effects, an error, the end.

    `demanded` says that the consumer is waiting for the first of them. The chunk ends early at the item that takes
    `nbytes` to `max_bytes`, and within a few items after `max_seconds`. It takes the position after the last
    item only, unless the stream or the run needs them all.
    """

    __slots__ = ("after", "at_end", "congested", "effects", "ended", "error", "items", "nbytes", "positions", "traces")

    def __init__(
        self,
        stream: Stream,
        n: int,
        *,
        demanded: bool,
        max_bytes: int | None = None,
        max_seconds: float | None = None,
    ) -> None:
        self.items: list[Any] = []
        self.nbytes = 0
        """An estimate of the items' data, made only under a limit in bytes or seconds."""
        self.effects: dict[int, list[Effect]] = {}
        """By the index of the item that they came with. Those at `len(items)` came with the error or the end."""
        self.error: BaseException | None = None
        self.ended = False
        self.after: Position | None = None
        """The position after the last item, unless the stream ended or failed."""
        self.at_end: Position | None = None
        """The position once the stream has ended, which holds only after the consumer has met the end."""
        self.positions: list[Position] = []
        """The position after each item, where exact ones are needed."""
        traces: list[Trace] = []
        self.traces: Sequence[Trace] = traces
        """The trace after each item, and one more if the stream ended."""
        lineage, start = stream.lineage, stream.count()
        exact = n > 1 and (stream.counts_in_mark or stream.ctx.run.marks_every_item)
        recalled = lineage.recalls and n >= _FEWEST_RECALLED and not exact
        kept_from, lineage.kept_from = lineage.kept_from, min(lineage.kept_from, start)
        outer = reading.effects, reading.ahead, reading.congested
        effects = _EffectsByItem(self.items, self.effects)
        reading.effects, reading.ahead, reading.congested = effects, not demanded, False
        try:
            try:
                self._read(stream, n, None if recalled else traces, exact, max_bytes, max_seconds)
            finally:
                if recalled:
                    self.traces = lineage.traces(start, start + len(self.items))
            if self.ended:
                self.traces, self.at_end = [*self.traces, stream.trace()], stream.position()
            else:
                self.after = stream.position()
        except Exception as error:
            self.error = error
        finally:
            self.congested, lineage.kept_from = reading.congested, kept_from
            reading.effects, reading.ahead, reading.congested = outer[0], outer[1], outer[2] or self.congested

    def _read(
        self,
        stream: Stream,
        n: int,
        traces: list[Trace] | None,
        exact: bool,
        max_bytes: int | None,
        max_seconds: float | None,
    ) -> None:
        """Read in steps, the first of one item, and look at the limits between them."""
        items, state = self.items, reading
        limited = max_bytes is not None or max_seconds is not None
        deadline = None if max_seconds is None else perf_counter() + max_seconds
        step = 1
        while (before := len(items)) < n:
            step = min(step, n - before)
            if traces is None:
                items.extend(islice(stream.items, step))
                self.ended = len(items) < before + step
            else:
                for item in islice(stream.items, step):
                    traces.append(stream.trace())
                    if exact:
                        self.positions.append(stream.position())
                    items.append(item)
                    if state.congested:
                        break
                else:
                    self.ended = len(items) < before + step
            state.ahead, step = True, sys.maxsize
            if limited and len(items) > before:
                size = size_of(items[-1])
                self.nbytes += size * (len(items) - before)
                room = _SAMPLED_BYTES if max_bytes is None else min(_SAMPLED_BYTES, max_bytes - self.nbytes)
                if room <= 0 or (deadline is not None and perf_counter() >= deadline):
                    return
                step = max(1, min(room // (size + 1), len(items), _MOST_UNWEIGHED))
            if self.ended or state.congested:
                return

    def position(self, given: int) -> Position | None:
        """The position after the first `given` items, if it was taken."""
        if 0 < given <= len(self.positions):
            return self.positions[given - 1]
        return self.after if given == len(self.items) else None

    def reach(self, index: int) -> None:
        """Report the effects that came with an item."""
        for effect in self.effects.pop(index, ()):
            report(effect)


def may_read_ahead(stream: Stream) -> bool:
    return stream.ctx.run.replay.allows_read_ahead
