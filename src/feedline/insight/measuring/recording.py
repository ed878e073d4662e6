"""Running a plan under watch."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import Any

from feedline.core.run_state import RunState
from feedline.core.stage import Trait, walk
from feedline.insight.measuring.hosts import timed_host
from feedline.insight.measuring.jobs import InHost, timed
from feedline.insight.measuring.pools import WatchedResources
from feedline.insight.measuring.sampler import Sampler
from feedline.insight.measuring.streams import TimeUp, Watch
from feedline.insight.measuring.tracks import MOST_SPANS
from feedline.insight.plan.outline import Outline, Row
from feedline.run import state as states
from feedline.run.compile import Compiled
from feedline.run.driver import Driver, Run
from feedline.run.hosting.host import Host
from feedline.run.hosting.lane import HostedLane
from feedline.run.parallel.fused_map import fused_maps
from feedline.workers.pool import Job

_GRACE = 1.0
"""How long past its time a run may take to finish the item that it is at."""
_FILL_SPACING = 0.01
"""The time between two looks at the buffers, as a share of the time so far. It bounds their number."""


class _CountingRun(RunState):
    """Counts journal entries by node, since the journals themselves drop their old ones."""

    @cached_property
    def recorded(self) -> Counter[str]:
        return Counter()

    def record(self, lane: int, journal: str, entry: list[Any]) -> None:
        super().record(lane, journal, entry)
        self.recorded[journal.partition(" in ")[0]] += 1


class Recording:
    """One watched pass from the start of an epoch, with pools of its own."""

    def __init__(self, compiled: Compiled, seed: int, epoch: int, timeout: float | None) -> None:
        self.outline = Outline(compiled)
        self.room = [MOST_SPANS]
        self.watch = Watch(self.outline, self.room)
        self.resources = WatchedResources(self.room, self._timed)
        self._steps: dict[Hashable, list[Row | None]] = {
            fused.job: [self.outline.row_of(stage) for stage in fused.calling] for fused in fused_maps(compiled.root)
        }
        for hosted in walk(compiled.root):
            if isinstance(hosted, HostedLane):
                inner = fused_maps(hosted.job.fn.plan)  # type: ignore[attr-defined]
                self._steps[hosted.job] = [self.outline.row_of(step) for fused in inner for step in fused.calling]
        self._run = _CountingRun(seed, epoch, self.resources, timeout, observer=self.watch)
        start = states.at_start(compiled, states.describe(compiled.named), seed, epoch, 0)
        self._driver = Driver(compiled, start, self._run)
        self._sampler = Sampler(self._look)
        self._deadline = math.inf
        self._fill_due = 0.0
        self.fills: defaultdict[Row, list[tuple[float, int]]] = defaultdict(list)
        """For each buffer, how many items it held, by seconds since the start."""
        self.items = 0
        self.began = self.began_on_wall = self.seconds = self.startup = 0.0
        self.first_item: float | None = None
        self.turn_cost = self.watch.turn_cost()

    @property
    def gil_seconds(self) -> float:
        return self._sampler.gil_seconds

    def row_of_step(self, job: Job, step: Any) -> Row | None:
        return self.outline.rows[step.row - 1] if isinstance(step, InHost) else self._steps[job][int(step)]

    def skips(self, row: Row) -> int:
        return sum(self._run.recorded[stage.node] for stage in row.stages if Trait.SKIPS_ERRORS in stage.traits)

    def _timed(self, job: Job) -> Job:
        return timed_host(job, self.outline) if isinstance(job.fn, Host) else timed(job)

    def _gather(self) -> None:
        for pool in list(self.resources.pools.values()):
            pool.gather()
        self._take_in_hosts()

    def _take_in_hosts(self) -> None:
        self.watch.take_in([host for pool in list(self.resources.pools.values()) for host in list(pool.hosts.values())])

    def take(self, items: int | None, seconds: float | None) -> None:
        started = time.perf_counter()
        try:
            with Run(self._driver) as run:  # type: ignore[var-annotated]
                for pool in list(self.resources.pools.values()):
                    pool.warm_up()
                self.began, self.began_on_wall = time.perf_counter(), time.time()
                self.startup, self._deadline = self.began - started, self.began + (seconds or math.inf)
                self.watch.track().name = "caller"
                with self._sampler:
                    self._read(run, items)
                self._gather()
        finally:
            self.resources.close()

    def _read(self, run: Run[object], items: int | None) -> None:
        try:
            for _ in run:
                self.items += 1
                now = time.perf_counter()
                if self.first_item is None:
                    self.first_item = now - self.began
                    self._note_fills(now)
                if self.items == items or now >= self._deadline:
                    self._note_fills(now)
                    break
        except (TimeUp, Exception):
            if not self.watch.time_up:
                raise
        self.seconds = time.perf_counter() - self.began

    def _look(self, now: float) -> None:
        if now >= self._deadline + _GRACE and not self.watch.time_up:
            self._gather()
            self.watch.time_up = True
            self._driver.interrupt()
        if now >= self._fill_due and not self._driver.closed:
            self._note_fills(now)
            self._fill_due = now + (now - self.began) * _FILL_SPACING

    def _note_fills(self, now: float) -> None:
        self._take_in_hosts()
        for row in self.outline.rows:
            if row.buffer is not None and (held := self.watch.held(row)) is not None:
                # An item on its way out has left the buffer, but is not counted as given yet.
                self.fills[row].append((now - self.began, max(0, min(held, self.capacity(row) or held))))

    def capacity(self, row: Row) -> int | None:
        """How many items a row may hold, over the lanes that were opened."""
        most = row.buffer.buffer_size if row.buffer else None
        return most * max(1, len(self.watch.lanes[row])) if most else None
