"""Why the bottleneck is slow, and what to change."""

from __future__ import annotations

from time import perf_counter, thread_time
from typing import Literal, TypeAlias

from feedline.insight.measuring.recording import Recording
from feedline.insight.plan.facts import lanes_for_all_workers
from feedline.insight.reporting.loads import Cost, Loads, Station
from feedline.insight.text import counted, duration, size
from feedline.io.reading.stage import Read
from feedline.stages.maps import Filter, Map
from feedline.workers.cpus import usable_cpus
from feedline.workers.placement import Coroutines, Processes

Cause: TypeAlias = Literal["gil", "cpu", "waiting", "hand-over", "unknown"]

_SURELY_WAITS_BELOW, _WAITS_BELOW = 0.02, 0.3
_PROBE_SECONDS = 0.1
_CHEAP_SECONDS = 3e-6
"""About the least that handing an item to a pool costs, so that no pool can help."""
_CHEAPER = "make it cheaper, or keep its results with cached_map"


def advise(recording: Recording, loads: Loads, station: Station, cost: Cost) -> tuple[Cause, str]:
    if station.pool is not None and not station.pool.timings:
        return "unknown", "No call on this pool ended in time. Profile for more seconds, or look for a hang."
    if cost.hand_over:
        return "hand-over", _hand_over(recording, loads, cost)
    cpu = cost.cpu_share
    gil = loads.gil_share(cost) if station.local else 0.0
    cause: Cause = "gil" if gil > 0.5 else "waiting" if _waits(cpu) else "cpu"
    stage = cost.row.stages[0]
    subject = "This function" if isinstance(stage, Map | Filter) else "This stage"
    if station.pool is None and cause != "waiting" and (each := _per_item(recording, cost)) < _CHEAP_SECONDS:
        return cause, f"No stage is slow: this one is the costliest, at {duration(each)} an item."
    finding = {
        "gil": f"{subject} holds the GIL ({gil:.0%} of its time)",
        "waiting": f"{subject} mostly waits (it is on a CPU for {cpu:.0%} of its time)",
        "cpu": f"{subject} computes" + (" with the GIL released" if station.local else " on workers"),
    }[cause]
    if cost.row.host is not None:
        return cause, f"{finding}: {_in_host(recording, station, cost, cause)}."
    return cause, f"{finding}: {_on_pool(station, cost, cause) if station.pool else _on_thread(cost, cause)}."


def _waits(cpu_share: float) -> bool:
    """A busy machine lowers every share, so one in doubt is compared with that of a loop that never waits."""
    if not _SURELY_WAITS_BELOW <= cpu_share < _WAITS_BELOW:
        return cpu_share < _SURELY_WAITS_BELOW
    began, cpu = perf_counter(), thread_time()
    while (seconds := perf_counter() - began) < _PROBE_SECONDS:
        pass
    return cpu_share < _WAITS_BELOW * (thread_time() - cpu) / seconds


def _per_item(recording: Recording, cost: Cost) -> float:
    return cost.cpu / max(1, *(recording.watch.given(row) or 0 for row in (cost.row, *cost.row.inputs)))


def _hand_over(recording: Recording, loads: Loads, cost: Cost) -> str:
    if cost.row.pool is None:
        return (
            "Handing items from the lanes' workers to this process costs more than making them: end the pipe with "
            "batch() and collate(), since a few large arrays travel faster than many Python objects."
        )
    pool = recording.resources.pools[cost.row.pool]
    calls = max(1, loads.calls[cost.row])
    costs = [(each, other) for each in loads.stations for other in each.costs if other.row.pool is cost.row.pool]
    moving = sum(other.seconds for _, other in costs if other.hand_over)
    working = max(each.busy(other) for each, other in costs if not other.hand_over)
    weight = f" ({size(pool.nbytes / calls)} come back)" if pool.nbytes else ""
    change = (
        "keep it in this process with map(fn, inline=True), or send and return less. Large NumPy arrays and tensors "
        "travel faster than Python objects"
        if pool.remote
        else "use a plain map, or batch first and let each call take a whole batch"
    )
    return (
        f"Handing an item to the pool and back takes {duration(moving / calls)}{weight}, and the slowest function "
        f"there {duration(working / calls)} of the pool's time: {change}."
    )


def _on_thread(cost: Cost, cause: Cause) -> str:
    row = cost.row
    stage = row.stages[0]
    if isinstance(stage, Map | Filter):
        if cause == "gil" and stage.inline:
            return "use workers, and take inline=True off it"
        if cause == "gil" or getattr(stage, "title", "") != "map":
            return _use_workers(cause)
        return "use threadpool_map" + (", or async_map" if cause == "waiting" else ", or workers")
    if row.last.indexed and not row.inputs:
        return _use_workers(cause)
    if isinstance(stage, Read):
        if cause == "waiting":
            return "read several files at once with interleave=, or keep local copies with cache_dir="
        return (
            "use workers with as many lanes, as in Loader(pipe, workers=4, lanes=4), and see in explain() that the "
            "lanes run there; or convert the data to a format that is cheaper to read"
        )
    overlap = "" if row.thread else ". A prefetch() after it lets it work while the trainer does"
    if not row.inputs:
        kind = "threadpool_map" if cause == "waiting" else "map on workers"
        return (
            f"a source is read by one thread, so let it yield only paths or keys, and do the rest in a {kind}{overlap}"
        )
    return f"it runs on one thread, so move its work on each item into a map before it, and use workers{overlap}"


def _in_host(recording: Recording, station: Station, cost: Cost, cause: Cause) -> str:
    hosted, layout = cost.row.host, recording.outline.layout
    assert hosted is not None
    if isinstance(cost.row.stages[0], Read) and cause == "waiting":
        return _on_thread(cost, cause)
    if station.hosts and (lanes := lanes_for_all_workers(recording.outline)) is not None:
        return f"a lane does this on one core, so start the job with lanes={lanes:,} to use all the workers"
    if cause == "cpu" and hosted.workers >= usable_cpus() and isinstance(hosted.hosts.spec, Processes):
        return f"the workers have all {counted(usable_cpus(), 'CPU')} that this process may use, so {_CHEAPER}"
    with_lanes = (
        station.hosts and not isinstance(cost.row.stages[0], Map | Filter) and len(layout.own_lanes) <= hosted.workers
    )
    return f"raise workers above {hosted.workers}" + ", and lanes with them" * with_lanes


def _use_workers(cause: Cause) -> str:
    if cause == "waiting":
        return "use workers, as in Loader(pipe, workers=16). More of them than CPUs is fine for this"
    return 'use workers, as in Loader(pipe, workers="auto")'


def _on_pool(station: Station, cost: Cost, cause: Cause) -> str:
    pool, placement = station.pool, cost.row.pool
    assert pool is not None and placement is not None
    window, cpus = placement.scheduled_tasks, usable_cpus()
    option = "workers" if window is None else "max_workers"
    if isinstance(placement.spec, Coroutines):
        if cause != "waiting":
            return "that stops the event loop, so move the computing to a map on workers"
        if station.width == 1 < min(pool.size, len(pool.timings)):
            return "no two calls overlapped, so it blocks the event loop. Await its waits, or use threadpool_map"
        return f"raise {'scheduled_tasks' if pool.size == window else option} above {pool.size}"
    if cause == "gil":
        return "threads cannot run it side by side, so use workers (a plain map, or processpool_map)"
    if cause == "cpu" and pool.size >= cpus and type(placement.spec).__module__ == Coroutines.__module__:
        return f"the pool has all {counted(cpus, 'CPU')} that this process may use, so {_CHEAPER}"
    if window is not None and window < 2 * pool.size:
        return f"raise scheduled_tasks above {window}, to at least twice the {counted(pool.size, 'worker')}"
    if cause == "waiting" and pool.remote:
        return f"use threadpool_map, which can wait for many items at once, or raise {option} above {pool.size}"
    return f'raise {option} above {pool.size}, or set it to "auto"'
