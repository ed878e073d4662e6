"""Stand-ins for pools, which send timed jobs and keep the timings that come back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

from feedline.core.run_state import Resources
from feedline.insight.measuring.jobs import HostReadings, Timing, timed
from feedline.workers.placement import Placement
from feedline.workers.pool import Job, Pool, Ticket

T = TypeVar("T")


class WatchedResources(Resources):
    def __init__(self, room: list[int], timed: Callable[[Job], Job] = timed) -> None:
        super().__init__()
        self._room, self._timed = room, timed
        self.pools: dict[Placement, WatchedPool] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if not isinstance(key, Placement):
            return super().get(key, make)
        pool = self.pools[key] = super().get(key, lambda: WatchedPool(cast(Pool, make()), self._room, self._timed))
        return cast(T, pool)


class WatchedPool:
    def __init__(self, pool: Pool, room: list[int], timed: Callable[[Job], Job]) -> None:
        self._pool: Any = pool
        self._room, self._make_timed = room, timed
        self._timed: dict[Job, Job] = {}
        self._unread: set[_WatchedTicket] = set()
        self.timings: list[tuple[Job, Timing]] = []
        self.hosts: dict[tuple[int, int], HostReadings] = {}
        """The latest from each worker that hosts lanes."""
        self.nbytes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def _job(self, job: Job) -> Job:
        return self._timed.get(job) or self._timed.setdefault(job, self._make_timed(job))

    def start(self, jobs: Sequence[Job]) -> None:
        self._pool.start([self._job(job) for job in jobs])

    def warm_up(self) -> None:
        """Wait until the workers have started and loaded their jobs, which is no part of any stage's time."""
        if self._pool.remote:
            for ticket in [
                self._pool.submit(job, None) for job in self._timed.values() for _ in range(self._pool.size)
            ]:
                ticket.result()

    def submit(self, job: Job, payload: Any, *worker: int, **options: bool) -> Ticket:
        order = payload, self._room[0] > 0
        ticket = _WatchedTicket(self, job, self._pool.submit(self._job(job), order, *worker, **options))
        self._unread.add(ticket)
        return cast(Ticket, ticket)

    def note(self, ticket: _WatchedTicket, timing: Timing) -> None:
        with suppress(KeyError):
            self._unread.remove(ticket)
            self._room[0] -= len(timing.spans)
            self.timings.append((ticket.job, timing))
            if timing.host is not None:
                self.hosts[timing.worker] = timing.host
                self.timings += [(ticket.job, each) for each in timing.host.helpers]
            self.nbytes += ticket.nbytes

    def gather(self) -> None:
        """Take the timings of work that was done ahead, and that nobody will ask for."""
        for ticket in list(self._unread):
            if ticket.done():
                with suppress(Exception):
                    ticket.result()


class _WatchedTicket:
    def __init__(self, pool: WatchedPool, job: Job, ticket: Ticket) -> None:
        self._pool, self.job, self._ticket = pool, job, ticket

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ticket, name)

    def result(self) -> Any:
        result, timing = self._ticket.result()
        self._pool.note(self, timing)
        return result
