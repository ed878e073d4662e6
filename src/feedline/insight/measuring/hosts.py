"""Timing the stages of a lane inside its host. Each reply brings the trainer what was measured while it was made."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Sized
from typing import Any

from feedline.core.stage import walk_fused
from feedline.core.stream import Stream
from feedline.insight.measuring.jobs import SPANS_PER_CHUNK, HostReadings, InHost, Timing
from feedline.insight.measuring.pools import WatchedResources
from feedline.insight.measuring.streams import WINDOWS, TimedItems, gives_items
from feedline.insight.measuring.tracks import Track
from feedline.insight.plan.outline import Outline
from feedline.run.hosting.host import Host
from feedline.run.parallel.fused_map import fused_maps
from feedline.workers.pool import UNTIMED, Job


def timed_host(job: Job, outline: Outline) -> Job:
    """A job that answers `(request, with spans)` with `(reply, Timing)`, as a timed fused map does."""
    host: Any = job.fn
    stages = list(walk_fused(host.plan))
    rows = [(stage.made_at, stage.node, row.number) for stage in stages if (row := outline.row_of(stage))]
    return Job(_TimedHost(host, rows), job.label, job.parts)


class _Listener:
    """A beacon that also charges the time of each call in the host to its step."""

    def __init__(self, beacon: Any, track: Track) -> None:
        self._beacon, self._track = beacon, track
        self._outer: Hashable = None

    def __getitem__(self, slot: int) -> int:
        return int(self._beacon[slot])

    def __setitem__(self, slot: int, value: int) -> None:
        self._beacon[slot], in_step = value, isinstance(self._track.current, int)
        if slot == 1 and value != UNTIMED:
            outer = self._track.switch(value)
            self._outer = self._outer if in_step else outer
        elif slot == 1 and in_step:
            self._track.switch(self._outer)


class _TimedHost:
    time_up = False

    def __init__(self, host: Host, rows: list[tuple[str, str, int]]) -> None:
        self._host, self._rows = host, rows
        self.seeds_globals = host.seeds_globals
        self._track = Track("", [0])
        self._counts: dict[tuple[int, type, int, bool], list[int]] = {}
        self._holding: dict[int, tuple[int, list[Sized]]] = {}

    def prepare(self) -> None:
        # Pickling keeps which stages share a `made_at` object, but not that object's id.
        self._numbers: dict[tuple[int, str | None], int] = {}
        for made_at, node, number in self._rows:
            self._numbers[id(made_at), node] = number
            self._numbers.setdefault((id(made_at), None), number)
        fused = fused_maps(self._host.plan)
        self._first_steps = {stage.job: stage.local.first_step for stage in fused if stage.local is not None}
        self._host.resources = self._resources = WatchedResources(self._track.room)
        self._host.observer = self._watch
        self._host.prepare()

    def track(self) -> Track:
        return self._track

    def _watch(self, stream: Stream) -> None:
        ctx, origin = stream.ctx, id(stream.ctx.stage.made_at)
        stage = ctx.stage
        if (number := self._numbers.get((origin, stage.node)) or self._numbers.get((origin, None))) is None:
            return
        count = self._counts.setdefault((number, type(stage), ctx.lane, gives_items(stage)), [0])
        timed = TimedItems(self, InHost(number, stage.name in WINDOWS), stream.items, stream.skip, count)
        stream.items, stream.skip = timed, timed.skip  # type: ignore[method-assign]
        self._holding[id(ctx)] = number, ctx.holding
        ctx.on_close(lambda: self._holding.pop(id(ctx), None))

    def __call__(self, order: Any, beacon: Any) -> Any:
        if order is None:
            return None
        track, start = self._track, time.time()
        offset, track.room[0] = start - time.perf_counter(), SPANS_PER_CHUNK * order[1]
        reply = self._host(order[0], _Listener(beacon, track))  # type: ignore[arg-type]
        tallies, spans, track.tallies, track.spans = track.tallies, track.spans, {}, []
        spans = [(step, began + offset, ended + offset) for step, began, ended in spans]
        return reply, Timing((os.getpid(), 0), tallies, spans, start, time.time(), self._readings())

    def _readings(self) -> HostReadings:
        readings = HostReadings({key: count for key, (count,) in self._counts.items()}, {}, [])
        for number, parts in self._holding.values():
            if parts:
                readings.held[number] = readings.held.get(number, 0) + sum(map(len, parts))
        for pool in self._resources.pools.values():
            timings, pool.timings = pool.timings, []
            for job, timing in timings:
                first: Any = self._first_steps[job]
                steps = {first + step: tally for step, tally in timing.steps.items()}
                spans = [(first + step, began, ended) for step, began, ended in timing.spans]
                readings.helpers.append(timing._replace(steps=steps, spans=spans))
        return readings
