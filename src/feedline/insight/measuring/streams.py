"""Timing and counting the streams of a run as they open."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from typing import Any, NamedTuple, Protocol

from feedline.core.indices import Indices
from feedline.core.stage import Stage, Trait, transparent
from feedline.core.stream import Stream
from feedline.insight.measuring.jobs import HostReadings
from feedline.insight.measuring.tracks import Track
from feedline.insight.plan.outline import Outline, Row
from feedline.stages.branching.branches import Branch
from feedline.stages.branching.junction import Junction

WINDOWS = ("fused map", "window", "hosted lane")
_PLUMBING = (*WINDOWS, "split", "all paths")
"""Stages that the compiler puts in. They stand for a row's time, but their items are not the row's."""


class AtPool(NamedTuple):
    """The key for a thread's time in the window before a pool: sending, waiting and receiving."""

    row: Row


class TimeUp(BaseException):
    """Ends a run whose stages are still at work. It is no `Exception`, so that no `on_error` skips it."""


class Timer(Protocol):
    time_up: bool

    def track(self) -> Track: ...


class Watch:
    """A run's observer."""

    def __init__(self, outline: Outline, room: list[int]) -> None:
        self._outline, self._room = outline, room
        self._local = threading.local()
        self.time_up = False
        self.tracks: list[Track] = []
        self.lanes: defaultdict[Row, set[int]] = defaultdict(set)
        self._counts: defaultdict[Row, dict[tuple[type, int], list[int]]] = defaultdict(dict)
        """By kind of stage and lane. No two threads add to one count."""
        self._outermost: dict[Row, type] = {}
        self._feeders: dict[Row, Stage] = {}
        self._holding: defaultdict[Row, dict[int, list[Sized]]] = defaultdict(dict)
        self._held_in_hosts: Counter[Row] = Counter()

    def track(self) -> Track:
        try:
            track: Track = self._local.track
        except AttributeError:
            track = self._local.track = Track(threading.current_thread().name, self._room)
            self.tracks.append(track)
        return track

    def __call__(self, stream: Stream) -> None:
        ctx = stream.ctx
        stage = ctx.stage
        if (row := self._outline.row_of(stage)) is None:
            return
        count = self._counts[row].setdefault((type(stage), ctx.lane), [0])
        # A junction has no stream. It does its work, such as classifying, within those of its branches.
        worker = row.inputs[0] if isinstance(stage, Branch) else row
        self.lanes[worker].add(ctx.lane)
        timed = TimedItems(self, AtPool(row) if stage.name in WINDOWS else worker, stream.items, stream.skip, count)
        stream.items, stream.skip = timed, timed.skip  # type: ignore[method-assign]
        if gives_items(stage) and self._outermost.get(row) is not type(row.last):
            self._outermost[row] = type(stage)
        if Trait.BACKGROUND in stage.traits and transparent(stage):
            self._feeders[row] = stage.inputs[0]
        if worker.buffer is not None:
            self._holding[row][id(ctx)] = ctx.holding
            ctx.on_close(lambda: self._holding[row].pop(id(ctx), None))

    def take_in(self, hosts: Iterable[HostReadings]) -> None:
        """Add what the hosts of lanes have counted, in place of what they had counted before."""
        held: Counter[Row] = Counter()
        counts: Counter[tuple[Row, type, int]] = Counter()
        for readings in hosts:
            held.update({self._outline.rows[number - 1]: count for number, count in readings.held.items()})
            for (number, kind, lane, own), count in readings.counts.items():
                counts[row := self._outline.rows[number - 1], kind, lane] += count
                self.lanes[row].add(lane)
                if own and self._outermost.get(row) is not type(row.last):
                    self._outermost[row] = kind
        for (row, kind, lane), count in counts.items():
            self._counts[row][kind, lane] = [count]
        self._held_in_hosts = held

    def given(self, row: Row) -> int | None:
        """The items that came out of a row, if it has a stream of its own."""
        return self._count(row, self._outermost[row]) if row in self._outermost else None

    def _count(self, row: Row | None, kind: type) -> int:
        counts = list(self._counts[row].items()) if row is not None and row in self._counts else []
        return sum(count for (counted, _), (count,) in counts if counted is kind)

    def held(self, row: Row) -> int | None:
        """The items that a row holds, over all lanes, if that can be seen."""
        if (feeder := self._feeders.get(row)) is not None:
            return self._count(self._outline.row_of(feeder), type(feeder)) - (self.given(row) or 0)
        if isinstance(row.last, Junction):
            waiting = [self.held(branch) or 0 for branch in row.takers]
            return max(waiting) if row.last.broadcasts else sum(waiting)
        if row.last.name == "in_memory_cache":
            return self.given(row)
        if row in self._held_in_hosts:
            return self._held_in_hosts[row]
        parts = {id(part): part for holding in list(self._holding[row].values()) for part in holding}
        return sum(map(len, parts.values())) if parts else None

    def turn_cost(self) -> float:
        """The seconds that timing adds to each turn. The least of several tries, since the machine may be busy."""
        tries = []
        for _ in range(20):
            watch, row = Watch(self._outline, [200]), self._outline.result
            track = watch.track()
            track.switch(row)
            for _ in TimedItems(watch, row, iter(range(50)), int, [0]):
                pass
            tries.append(track.tallies[row].seconds / track.tallies[row].turns)
        return min(tries)


def gives_items(stage: Stage) -> bool:
    return stage.name not in _PLUMBING and not (isinstance(stage, Indices) and stage.table is None)


class TimedItems:
    __slots__ = ("_count", "_key", "_next", "_skip", "_watch")

    def __init__(
        self, watch: Timer, key: Hashable, items: Iterator[Any], skip: Callable[[int], int], count: list[int]
    ) -> None:
        self._watch, self._key, self._count = watch, key, count
        self._next, self._skip = items.__next__, skip

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._watch.time_up:
            raise TimeUp
        switch = self._watch.track().switch
        outer = switch(self._key)
        try:
            item = self._next()
        finally:
            switch(outer)
        self._count[0] += 1
        return item

    def skip(self, n: int) -> int:
        switch = self._watch.track().switch
        outer = switch(self._key)
        try:
            return self._skip(n)
        finally:
            switch(outer)
