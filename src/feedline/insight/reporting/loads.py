"""How busy each thread and pool was, and with what. The busiest of them sets the pace."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate

from feedline.insight.measuring.jobs import InHost, Timing
from feedline.insight.measuring.pools import WatchedPool
from feedline.insight.measuring.recording import Recording
from feedline.insight.measuring.streams import AtPool
from feedline.insight.measuring.tracks import Tally
from feedline.insight.plan.outline import Row
from feedline.run.hosting.host import Host
from feedline.workers.pool import Job

_GIL_SATURATED = 0.85


@dataclass(eq=False)
class Cost:
    """The time that a row took in one place, or that its items took on their way to a pool and back."""

    row: Row
    seconds: float
    cpu: float
    hand_over: bool = False
    importing: float = 0.0
    """Beside `seconds`."""
    cpu_share: float = 1.0
    """As it was measured, since taking off what the timing cost would tilt it for cheap stages."""


@dataclass(eq=False)
class Station:
    """A thread or a pool. Stations work side by side, and the costs within one add up."""

    width: int
    """How many things it was seen to do at once."""
    pool: WatchedPool | None = None
    costs: list[Cost] = field(default_factory=list)
    awaited: float = 0.0
    """For how long its results were waited for. A pool may hold up a run while some of its workers are idle."""
    hosts: bool = False
    """Its workers run whole lanes."""

    @property
    def local(self) -> bool:
        return self.pool is None or not self.pool.remote

    def busy(self, cost: Cost) -> float:
        return cost.seconds if cost.hand_over else cost.seconds / self.width

    @property
    def seconds(self) -> float:
        return max(sum(map(self.busy, self.costs)), self.awaited)


class Loads:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.calls: Counter[Row] = Counter()
        """How often workers called each row's function."""
        self.timing_seconds = 0.0
        """What the timing itself cost the threads that read."""
        self.stations: list[Station] = []
        waits = self._add_threads()
        for placement, pool in recording.resources.pools.items():
            if rows := [row for row in recording.outline.rows if row.pool is placement]:
                timings = [(job, timing) for job, timing in pool.timings if not isinstance(job.fn, Host)]
                self._add_pool(pool, timings, rows, sum(waits[row] for row in rows))
            if rows := [row for row in recording.outline.rows if row.host and row.host.hosts is placement]:
                self._add_hosts(pool, rows, sum(waits[row] for row in rows))

    def _cost(self, row: Row, tally: Tally) -> Cost:
        timing = tally.turns * self._recording.turn_cost
        seconds, cpu = tally.seconds - tally.importing, tally.cpu - tally.importing_cpu
        share = min(1.0, cpu / seconds) if seconds > 0 else 1.0
        return Cost(row, max(0.0, seconds - timing), max(0.0, cpu - timing), False, tally.importing, share)

    def _add_threads(self) -> defaultdict[Row, float]:
        watch = self._recording.watch
        tallies: defaultdict[object, Tally] = defaultdict(Tally)
        for track in watch.tracks:
            for key, tally in list(track.tallies.items()):
                tallies[key].add(tally)
                self.timing_seconds += tally.turns * self._recording.turn_cost
        threads: dict[Row | None, Station] = {}
        waits: defaultdict[Row, float] = defaultdict(float)
        for row in self._recording.outline.rows:
            width = 1 if row.thread is None else max(1, len(watch.lanes[row.thread]))
            station = threads.setdefault(row.thread, Station(width))
            cost = self._cost(row, tallies[row])
            if row.only_waits:
                cost.seconds, cost.importing, cost.cpu_share = cost.cpu, 0.0, 1.0
            station.costs.append(cost)
            if AtPool(row) in tallies:
                window = self._cost(row, tallies[AtPool(row)])
                waits[row] = max(0.0, window.seconds - window.cpu)
                station.costs.append(Cost(row, window.cpu, window.cpu, hand_over=True))
        self.stations += threads.values()
        return waits

    def _add_hosts(self, pool: WatchedPool, rows: list[Row], awaited: float) -> None:
        """The hosts of lanes are one station, and the processes that they send slow functions to are another."""
        timings = [(job, timing) for job, timing in pool.timings if isinstance(job.fn, Host)]
        own = [pair for pair in timings if pair[1].host is not None]
        if helpers := [pair for pair in timings if pair[1].host is None]:
            windows = [tally for _, timing in own for step, tally in timing.steps.items() if _is_window(step)]
            waited = sum(tally.seconds - tally.cpu for tally in windows) / len(pool.hosts)
            self._add_pool(pool, helpers, rows, min(awaited, waited))
            awaited = max(0.0, awaited - waited)
        self._add_pool(pool, own, rows, awaited)
        self.stations[-1].hosts = True

    def _add_pool(self, pool: WatchedPool, timings: list[tuple[Job, Timing]], rows: list[Row], awaited: float) -> None:
        awaited = min(self._recording.seconds, awaited)
        tallies: defaultdict[Row, Tally] = defaultdict(Tally)
        for job, timing in timings:
            for step, tally in timing.steps.items():
                if (row := self._recording.row_of_step(job, step)) is not None and not _is_window(step):
                    tallies[row].add(tally)
                    if not isinstance(step, InHost):
                        self.calls[row] += tally.turns
        width, at_work = _overlap((timing.start, timing.end) for _, timing in timings)
        station = Station(width, pool, [self._cost(row, tally) for row, tally in tallies.items()], awaited)
        if tallies:
            station.awaited -= sum(cost.importing for cost in station.costs) / width
            # Waiting while no worker is inside a function is waiting for items in transit.
            first = next(row for row in (rows[::-1] if rows[0].host else rows) if row in tallies)
            station.costs.append(Cost(first, max(0.0, awaited - at_work), 0.0, hand_over=True))
        else:
            station.costs.append(Cost(rows[0], awaited, 0.0))
        self.stations.append(station)

    def bottleneck(self) -> tuple[Station, Cost]:
        station = max(self.stations, key=lambda station: station.seconds)
        cost = max(station.costs, key=station.busy)
        if self.queues_for_gil(station, cost):
            return max(self._local_costs(), key=lambda pair: pair[1].cpu)
        return station, cost

    def queues_for_gil(self, station: Station, cost: Cost) -> bool:
        """Whether a cost is high only because the GIL is never free. Then the stage that uses it up is to blame."""
        never_free = self._recording.gil_seconds > _GIL_SATURATED * self._recording.seconds
        return never_free and station.local and cost.cpu_share < 0.5

    def _local_costs(self) -> list[tuple[Station, Cost]]:
        return [(station, cost) for station in self.stations if station.local for cost in station.costs]

    def gil_share(self, cost: Cost) -> float:
        """For how much of a cost's time it held the GIL. The time that anyone held it is shared out by CPU time."""
        everyone = sum(other.cpu for _, other in self._local_costs()) + self.timing_seconds
        span = min(cost.seconds, self._recording.seconds)
        return min(1.0, self._recording.gil_seconds * cost.cpu / everyone / span) if everyone and span else 0.0


def _is_window(step: object) -> bool:
    return isinstance(step, InHost) and step.window


def _overlap(intervals: Iterable[tuple[float, float]]) -> tuple[int, float]:
    """The most intervals that are open at once, and for how long at least one is."""
    edges = sorted(edge for start, end in intervals for edge in ((start, 1), (end, -1)))
    depths = list(accumulate(step for _, step in edges))
    covered = sum(
        after[0] - before[0] for before, after, depth in zip(edges, edges[1:], depths, strict=False) if depth > 0
    )
    return max([1, *depths]), covered
