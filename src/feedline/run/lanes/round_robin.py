"""The global order: one item from each lane in turn, dealt to the ranks in turn.

Item `k` of lane `l` has the *slot* `k * lanes + l`. A rank takes every `world_size`-th slot, so where it stands is its
next slot, its `turn`, and that also says which lanes are its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.context import Context
from feedline.core.marks import Position
from feedline.core.stage import ENDLESS, Length, Share, Unary
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Trace

ABSENT = object()
"""Fills the slot of a lane that has ended."""

ENDED = "ended"
"""In a merged state, the position of a lane whose rank had finished the epoch."""


def own_lanes(turn: int, world_size: int, lanes: int) -> range:
    return range(turn % world_size, lanes, world_size)


def lane_counts(position: Position) -> dict[int, int]:
    """How many items each lane had given at a position of `LaneRoundRobin`."""
    return {int(lane): at.count for lane, at in position.mark["lanes"].items()}


@dataclass(frozen=True, eq=False, repr=False)
class LaneRoundRobin(Unary):
    """Yields what is in this rank's slots, for ever. With `keep` it leaves out the empty ones, and ends."""

    lanes: int
    rank: int
    world_size: int
    keep: bool

    name = "lanes"

    @property
    def label(self) -> str:
        return f"lanes({self.lanes})"

    def lane_length(self, lane: int) -> Length:
        return self.source.length(Share(lane, self.lanes))

    def length(self, share: Share) -> Length:
        if not self.keep:
            return ENDLESS
        lengths = [self.lane_length(lane) for lane in own_lanes(self.rank, self.world_size, self.lanes)]
        return None if None in lengths else sum(length or 0 for length in lengths)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        own = _OwnLanes(self, ctx, mark)
        if self.keep:
            return Cursor(own.kept(), own.mark, own.skip_kept, trace=own.trace)
        return Cursor(own.slots(), own.mark, own.skip_slots, trace=own.trace)


class _OwnLanes:
    def __init__(self, stage: LaneRoundRobin, ctx: Context, mark: Any) -> None:
        self._lanes, self._stride = stage.lanes, stage.world_size
        self._turn = stage.rank if mark is None else int(mark["turn"])
        self._live: dict[int, Stream] = {}
        self._positions: dict[str, Position | str] = {}
        self._last: Stream | None = None
        self._moved: dict[int, Stream] = {}
        """The lanes whose entries in `_positions` are out of date."""
        for lane in own_lanes(self._turn, stage.world_size, stage.lanes):
            saved = None if mark is None else mark["lanes"][str(lane)]
            self._positions[str(lane)] = ENDED
            if saved != ENDED:
                stream = ctx.open(stage.source, saved, lane=lane, share=Share(lane, stage.lanes))
                self._live[lane] = self._moved[lane] = stream

    def mark(self) -> dict[str, Any]:
        while self._moved:
            lane, stream = self._moved.popitem()
            self._positions[str(lane)] = stream.position()
        return {"turn": self._turn, "lanes": self._positions.copy()}

    def trace(self) -> Trace | None:
        return None if self._last is None else self._last.trace()

    def _take(self) -> Any:
        rounds, lane = divmod(self._turn, self._lanes)
        stream, item = self._live.get(lane), ABSENT
        # Under `keep`, a lane can come from a rank that had run ahead of the others, and then waits for them.
        if stream is not None and stream.count() <= rounds:
            item = next(stream.items, ABSENT)
            self._last = self._moved[lane] = stream
            if item is ABSENT:
                del self._live[lane]
        self._turn += self._stride
        return item

    def slots(self) -> Iterator[Any]:
        while True:
            yield self._take()

    def kept(self) -> Iterator[Any]:
        while self._live:
            if (item := self._take()) is not ABSENT:
                yield item
            del item

    def _jump(self, slots: int) -> int:
        """Pass over some of this rank's slots, and return how many items were in them."""
        self._turn += slots * self._stride
        done = 0
        for lane, stream in list(self._live.items()):
            if (wanted := len(range(lane, self._turn, self._lanes)) - stream.count()) > 0:
                done += (found := stream.skip(wanted))
                self._moved[lane] = stream
                if found < wanted:
                    del self._live[lane]
        return done

    def skip_slots(self, n: int) -> int:
        self._jump(n)
        return n

    def skip_kept(self, n: int) -> int:
        done = 0
        while done < n and self._live:
            rounds = (n - done) // len(self._live)
            done += self._jump(max(n - done, rounds * len(self._positions)))
        return done
