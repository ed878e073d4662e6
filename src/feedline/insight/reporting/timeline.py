"""What each thread and worker did when, and the Chrome trace of it."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any, NamedTuple

from feedline.insight.measuring.recording import Recording
from feedline.insight.measuring.streams import AtPool
from feedline.insight.plan.facts import pool_name
from feedline.insight.plan.outline import Row
from feedline.workers.placement import Coroutines


class Span(NamedTuple):
    stage: int
    """The stage's place in the report."""
    start: float
    end: float
    waits: bool = False
    """The thread was not doing the stage's work, but waiting for another thread or a pool."""


class Strand(NamedTuple):
    """A thread or a worker. Its spans do not overlap."""

    group: str
    name: str
    pid: int
    spans: list[Span]


class Timeline(NamedTuple):
    strands: list[Strand]
    seconds: float
    """Less than the profile's, if there were too many spans to keep."""
    fills: dict[int, list[tuple[float, int]]]


def timeline_of(recording: Recording) -> Timeline:
    strands = [*_threads(recording), *_workers(recording)]
    seconds = recording.seconds
    if recording.room[0] <= 0:
        seconds = min([seconds, *(max(span.end for span in strand.spans) for strand in strands[:1])])
    return Timeline(strands, seconds, {row.number - 1: fills for row, fills in recording.fills.items()})


def _threads(recording: Recording) -> list[Strand]:
    def span(key: Any, start: float, end: float) -> Span:
        row: Row = key.row if isinstance(key, AtPool) else key
        return Span(row.number - 1, start - recording.began, end - recording.began, row is not key or row.only_waits)

    strands = []
    for track in recording.watch.tracks:
        if track.spans:
            name = "caller" if track.name == "caller" else "prefetch thread"
            strands.append(Strand(name, name, os.getpid(), [span(*each) for each in track.spans]))
    return strands


def _workers(recording: Recording) -> list[Strand]:
    strands = []
    for number, (placement, pool) in enumerate(recording.resources.pools.items(), 1):
        which = f" (pool {number})" if len(recording.resources.pools) > 1 else ""
        group = pool_name(placement, pool.size) + which
        noun = "worker" if pool.remote else "coroutine" if isinstance(placement.spec, Coroutines) else "thread"
        by_worker: defaultdict[tuple[int, int], list[list[Span]]] = defaultdict(list)
        for job, timing in sorted(pool.timings, key=lambda pair: pair[1].start):
            spans = [
                Span(row.number - 1, start - recording.began_on_wall, end - recording.began_on_wall)
                for step, start, end in timing.spans
                if (row := recording.row_of_step(job, step)) is not None
            ]
            if spans:
                # Coroutines overlap on one thread, so they are spread over as many strands as it takes.
                slots = by_worker[timing.worker]
                if (slot := next((slot for slot in slots if slot[-1].end <= spans[0].start), None)) is None:
                    slots.append(spans)
                else:
                    slot += spans
        found = [(pid, slot) for (pid, _), slots in by_worker.items() for slot in slots]
        strands += [Strand(group, f"{noun} {at}{which}", pid, slot) for at, (pid, slot) in enumerate(found, 1)]
    return strands


def chrome_trace(timeline: Timeline, labels: list[str]) -> dict[str, Any]:
    """The Trace Event Format, which Perfetto and chrome://tracing open."""
    events: list[dict[str, Any]] = []
    for pid in dict.fromkeys(strand.pid for strand in timeline.strands):
        name = "trainer" if pid == timeline.strands[0].pid else "worker"
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
    for tid, strand in enumerate(timeline.strands, 1):
        where = {"pid": strand.pid, "tid": tid}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": strand.name}, **where})
        for stage, start, end, waits in strand.spans:
            name, kind = (f"waits at {labels[stage]}", "wait") if waits else (labels[stage], "stage")
            times = {"ts": round(start * 1e6, 3), "dur": round((end - start) * 1e6, 3)}
            events.append({"ph": "X", "name": name, "cat": kind, **times, **where})
    for stage, fills in timeline.fills.items():
        counter = {"ph": "C", "name": f"#{stage + 1} {labels[stage]}", "pid": os.getpid()}
        events += [{**counter, "ts": round(at * 1e6, 3), "args": {"held": held}} for at, held in fills]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
