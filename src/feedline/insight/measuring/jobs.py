"""Timing the steps of a job inside its worker.

A job writes each step's number to its beacon before it calls the step. Listening there tells fused stages apart, and
leaves the user's functions as they are.
"""

from __future__ import annotations

import inspect
import os
import threading
import time
from collections.abc import Hashable
from typing import Any, NamedTuple

from feedline.insight.measuring.tracks import Tally, Track
from feedline.workers.pool import UNTIMED, Job, prepare

SPANS_PER_CHUNK = 4096


class Timing(NamedTuple):
    """What a worker did for one payload. Its times are on the wall clock, which other processes can read too."""

    worker: tuple[int, int]
    steps: dict[Hashable, Tally]
    spans: list[tuple[Hashable, float, float]]
    start: float
    end: float
    host: HostReadings | None = None


class InHost(NamedTuple):
    """In a host's `Timing.steps`, the key for the time in a row's stream. Calls of functions go by their step."""

    row: int
    window: bool


class HostReadings(NamedTuple):
    """What a host has seen of its lanes, with rows named by their numbers."""

    counts: dict[tuple[int, type, int, bool], int]
    """The items so far, by row, kind of stage, lane, and whether they are the row's own."""
    held: dict[int, int]
    helpers: list[Timing]
    """The work of the host's own pool since its last reply."""


def timed(job: Job) -> Job:
    """A job that answers `(payload, with spans)` with `(result, Timing)`, and `None` with `None`."""
    kind = _TimedAsync if inspect.iscoroutinefunction(type(job.fn).__call__) else _Timed
    return Job(kind(job.fn), job.label, job.parts, job.takes_results)


class _Listener:
    def __init__(self, beacon: Any, with_spans: bool) -> None:
        self._beacon, self._track = beacon, Track("", [SPANS_PER_CHUNK * with_spans])
        self._element_seen = False
        self._only_step: int | None = None
        self._start = time.time()
        self._offset = self._start - time.perf_counter()

    def __setitem__(self, slot: int, value: int) -> None:
        self._beacon[slot] = value
        if slot == 1 and value == UNTIMED:
            pass
        elif slot == 1 and not self._element_seen:
            # A job with one step names it once, ahead of all elements.
            self._only_step = value
        elif slot == 1:
            self._track.switch(value)
        elif slot == 0:
            self._element_seen = True
            if self._only_step is not None:
                self._track.switch(self._only_step)

    def finish(self) -> Timing:
        self._track.switch(None)
        spans = [(step, start + self._offset, end + self._offset) for step, start, end in self._track.spans]
        worker = os.getpid(), threading.get_ident()
        return Timing(worker, self._track.tallies, spans, self._start, time.perf_counter() + self._offset)


class _Timed:
    def __init__(self, fn: Any) -> None:
        self._fn = fn
        self.seeds_globals = getattr(fn, "seeds_globals", False)

    def prepare(self) -> None:
        prepare(self._fn)

    def __call__(self, order: Any, beacon: Any) -> Any:
        if order is None:
            return None
        listener = _Listener(beacon, order[1])
        return self._fn(order[0], listener), listener.finish()


class _TimedAsync(_Timed):
    _cpu: float | None = None

    async def __call__(self, order: Any, beacon: Any) -> Any:
        if order is None:
            return None
        if self._cpu is None:
            self._cpu = time.thread_time()
        listener = _Listener(beacon, order[1])
        result, timing = await self._fn(order[0], listener), listener.finish()
        # Coroutines share a thread, so each is charged what the loop has used since the last one ended.
        before, self._cpu = self._cpu, time.thread_time()
        for tally in timing.steps.values():
            tally.cpu, tally.importing_cpu = self._cpu - before, (self._cpu - before) * bool(tally.importing)
        return result, timing
