"""Reading ahead of the consumer, without letting it show."""

from __future__ import annotations

import sys
from itertools import islice
from typing import Any

from feedline.core.buffers import size_of
from feedline.core.events import Effect, reading, report
from feedline.core.marks import Position
from feedline.core.stream import Stream
from feedline.core.traces import Trace

_SAMPLED_BYTES = 1 << 15
"""One item is weighed for about this many bytes, since weighing every small item would cost more than reading it."""
_MOST_UNWEIGHED = 32


class ReadAheadChunk:
    """Up to `n` items of a stream, with all that the consumer must meet in its turn: effects, an error, the end.

    `demanded` says that the consumer is waiting for the first of them. With `max_bytes` the chunk ends early, at the
    item that takes `nbytes` to that limit.
    """

    __slots__ = ("after", "at_end", "congested", "effects", "ended", "error", "items", "nbytes", "positions", "traces")

    def __init__(self, stream: Stream, n: int, *, demanded: bool, max_bytes: int | None = None) -> None:
        self.nbytes = 0
        """An estimate of the items' data, made only under `max_bytes`."""
        self.items: list[Any] = []
        self.traces: list[Trace] = []
        self.effects: dict[int, list[Effect]] = {}
        """By the index of the item that they came with. Those at `len(items)` came with the error or the end."""
        self.error: BaseException | None = None
        self.ended = False
        self.after: Position | None = None
        """The position after the last item, unless the stream ended or failed."""
        self.at_end: Position | None = None
        """The position once the stream has ended, which holds only after the consumer has met the end."""
        self.positions: list[Position] = []
        """The position after each item, where the run needs exact ones."""
        exact = stream.ctx.run.exact and n > 1
        state, items, traces, trace = reading, self.items, self.traces, stream.trace
        outer = state.effects, state.ahead, state.congested
        effects: list[Effect] = []
        state.effects, state.ahead, state.congested = effects, not demanded, False
        size, weigh_at = 0, sys.maxsize if max_bytes is None else 1
        try:
            for item in islice(stream.items, n):
                traces.append(trace())
                if exact:
                    self.positions.append(stream.position())
                if effects:
                    self.effects[len(items)] = effects[:]
                    effects.clear()
                items.append(item)
                if len(items) == weigh_at:
                    size = size_of(item)
                    weigh_at += max(1, min(_SAMPLED_BYTES // (size + 1), len(items), _MOST_UNWEIGHED))
                self.nbytes += size
                if state.congested or (max_bytes is not None and self.nbytes >= max_bytes):
                    break
                state.ahead = True
            else:
                self.ended = len(items) < n
            if self.ended:
                traces.append(trace())
                self.at_end = stream.position()
            else:
                self.after = stream.position()
        except Exception as error:
            self.error = error
        finally:
            if effects:
                self.effects[len(items)] = effects
            self.congested = state.congested
            state.effects, state.ahead, state.congested = outer[0], outer[1], outer[2] or self.congested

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
    run = stream.ctx.run
    return not (run.replaying and run.replay_on_demand)
