"""Running a rank's lanes, and taking their items in the global order, which `slots.py` describes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from feedline.core.context import Context
from feedline.core.events import Effect, effects_into, report
from feedline.core.journals import skipping_nodes
from feedline.core.lineage import Picks
from feedline.core.marks import Position
from feedline.core.stage import ENDLESS, Length, Share, Unary
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Trace
from feedline.run.lanes.slots import Slots, was_taken
from feedline.run.own_items import take_only

ABSENT = object()
"""Fills the slot of a lane that has ended."""

ENDED = "ended"
"""In a merged state, the position of a lane whose rank had finished the epoch."""


def lane_counts(position: Position) -> dict[int, int]:
    """How many items each lane had given at a position of `LaneRoundRobin`."""
    return {int(lane): at.count for lane, at in position.mark["lanes"].items()}


@dataclass(frozen=True, eq=False, repr=False)
class LaneRoundRobin(Unary):
    """Yields what is in this rank's slots, for ever. With `keep` it leaves out the empty ones, and ends.

    Its mark has the rank's `turn` and a position for each of its `lanes`. After ranks that shared lanes were saved out
    of step, it also has `taken`: their turns, which tell the slots that they had handed over already.
    """

    lanes: int
    rank: int
    world_size: int
    keep: bool
    lengths: tuple[int, ...] | None = None
    """The lanes' lengths, where a change in mid-epoch has made those of the plan wrong. Empty means unknown."""

    name = "lanes"

    @property
    def label(self) -> str:
        return f"lanes({self.lanes})"

    @property
    def slots(self) -> Slots:
        return Slots(self.lanes, self.world_size)

    def lane_length(self, lane: int) -> Length:
        if self.lengths is not None:
            return self.lengths[lane] if self.lengths else None
        return self.source.length(Share(lane, self.lanes))

    def length(self, share: Share) -> Length:
        if not self.keep:
            return ENDLESS
        lengths = {lane: self.lane_length(lane) for lane in self.slots.lanes_of(self.rank)}
        if None in lengths.values() or ENDLESS in lengths.values():
            return None if None in lengths.values() else ENDLESS
        return sum(len(self.slots.items_of(self.rank, lane, 0, int(length or 0))) for lane, length in lengths.items())

    def open(self, ctx: Context, mark: Any) -> Cursor:
        own = _OwnLanes(self, ctx, mark)
        if self.keep:
            return Cursor(own.kept(), own.mark, own.skip_kept, own.trace, own.lineage)
        return Cursor(own.every_slot(), own.mark, own.skip_slots, own.trace, own.lineage)


class _LanePositions(Mapping[str, Any]):
    """The lanes' positions at one mark: an earlier copy of them all, and the first `length` entries of a log.

    Marks share the copy and the log, so that taking one does not cost more with more lanes.
    """

    __slots__ = ("_copy", "_length", "_log")

    def __init__(self, copy: dict[str, Any], log: list[tuple[str, Position]]) -> None:
        self._copy, self._log, self._length = copy, log, len(log)

    def __getitem__(self, lane: str) -> Any:
        logged = (self._log[at] for at in reversed(range(self._length)))
        return next((position for name, position in logged if name == lane), self._copy[lane])

    def __iter__(self) -> Iterator[str]:
        return iter(self._copy)

    def __len__(self) -> int:
        return len(self._copy)

    def items(self) -> Any:
        return (self._copy | dict(self._log[: self._length])).items()

    def values(self) -> Any:
        return dict(self.items()).values()


class _OwnLanes:
    def __init__(self, stage: LaneRoundRobin, ctx: Context, mark: Any) -> None:
        self._run, self._slots = ctx.run, stage.slots
        self._lanes, self._stride = stage.lanes, stage.world_size
        self._turn = stage.rank if mark is None else int(mark["turn"])
        self._taken = [[int(turn) for turn in turns] for turns in (mark or {}).get("taken", ())]
        self._skips_errors = bool(skipping_nodes(stage.source))
        self._live: dict[int, Stream] = {}
        self._positions: dict[str, Position | str] = {}
        self._log: list[tuple[str, Position]] = []
        """The positions that are newer than `_positions`."""
        self._last: Stream | None = None
        self.lineage = Picks()
        self._moved: dict[int, Stream] = {}
        """The lanes that have moved since the last mark."""
        for lane in self._slots.lanes_of(self._turn):
            saved = None if mark is None else mark["lanes"][str(lane)]
            self._positions[str(lane)] = ENDED
            if saved != ENDED:
                if self._slots.ranks_per_lane > 1:
                    take_only(ctx, lane, self._slots.items_of(self._turn, lane, 0, sys.maxsize))
                stream = ctx.open(stage.source, saved, lane=lane, share=Share(lane, stage.lanes))
                self._live[lane] = self._moved[lane] = stream

    def mark(self) -> dict[str, Any]:
        while self._moved:
            lane, stream = self._moved.popitem()
            self._log.append((str(lane), stream.position()))
        if len(self._log) >= len(self._positions) + 8:
            self._positions, self._log = self._positions | dict(self._log), []
        mark = {"turn": self._turn, "lanes": _LanePositions(self._positions, self._log)}
        return mark | {"taken": self._taken} if self._taken else mark

    def trace(self) -> Trace | None:
        return None if self._last is None else self._last.trace()

    def _take(self, read: Callable[[Stream], Any]) -> Any:
        """Go through this rank's next slot, and return what `read` gives for it, or `ABSENT`."""
        index, lane = divmod(self._turn, self._lanes)
        stream, item = self._live.get(lane), ABSENT
        # Under `keep`, a lane can come from a rank that had run ahead of the others, and then waits for them.
        if stream is not None and (others := index - stream.count()) >= 0:
            self._moved[lane] = stream
            if not (self._taken and was_taken(self._turn, self._taken)):
                if not others or self._pass_over_others(stream, others):
                    item = read(stream)
                    self._last = stream
                if item is ABSENT:
                    del self._live[lane]
            elif not self._pass_over_others(stream, others + 1):
                del self._live[lane]
        self._turn += self._stride
        if stream is None or item is ABSENT:
            self.lineage.lose()
        else:
            self.lineage.repeat(stream)
        return item

    def _pass_over_others(self, stream: Stream, n: int) -> bool:
        """Pass over items that go to other ranks, and return whether the lane had them all."""
        if not self._skips_errors:
            return stream.skip(n) == n
        effects: list[Effect] = []
        try:
            with effects_into(effects):
                return stream.skip(n) == n
        finally:
            if effects:
                report(partial(self._without_counting_skips, effects))

    def _without_counting_skips(self, effects: list[Effect]) -> None:
        """An error is counted by the one rank whose item came after it, so that the job's total is right."""
        skips = self._run.skips
        for effect in effects:
            effect()
        self._run.skips = skips

    def every_slot(self) -> Iterator[Any]:
        while True:
            yield self._take(_next_item)

    def kept(self) -> Iterator[Any]:
        while self._live:
            if (item := self._take(_next_item)) is not ABSENT:
                yield item
            del item

    def _jump(self, slots: int) -> int:
        """Pass over some of this rank's slots, and return how many items were in them."""
        if self._taken or (self._skips_errors and self._slots.ranks_per_lane > 1):
            return sum(self._take(_skip_item) is not ABSENT for _ in range(slots))
        self._turn += slots * self._stride
        done = 0
        for lane, stream in list(self._live.items()):
            start = stream.count()
            if (wanted := self._slots.due(self._turn, lane) - start) > 0:
                found = stream.skip(wanted)
                done += len(self._slots.items_of(self._turn, lane, start, start + found))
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


def _next_item(stream: Stream) -> Any:
    return next(stream.items, ABSENT)


def _skip_item(stream: Stream) -> Any:
    return None if stream.skip(1) else ABSENT
