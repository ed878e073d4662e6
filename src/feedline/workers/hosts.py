"""Whole iterators that run in worker processes, for sources that cannot be cut into independent items."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from feedline.core import checks
from feedline.core.errors import WorkerError
from feedline.workers.pool import Cancelled, Job, Lost, Ticket, prepare
from feedline.workers.processes import ProcessPool

Factory = Callable[[int, Any], Iterator[tuple[Any, Any]]]

_ITEM, _END, _GONE = range(3)
_beacons: list[Any] = []


def report_progress() -> None:
    """Restart the timeout, from inside a host. An iterator calls this while it skips ahead to its mark."""
    for beacon in _beacons:
        beacon[2] += 1


class Hosts:
    """`size` persistent processes, each of which runs one iterator at a time.

    In host `worker_id`, `factory(worker_id, mark)` returns an iterator of `(item, mark)` pairs. A mark is any picklable
    value from which the factory can go on after that item; it may carry the epoch too. The factory is sent to each
    host once, and keeps its attributes from pass to pass. If it has `prepare()`, that runs first, outside the timeout.

    A host reads at most `ahead` items beyond the last one delivered. When it dies, a new one opens the iterator at the
    last delivered mark, so nothing is lost or repeated. The other options are `ProcessPool`'s.

    >>> hosts = Hosts(lambda worker_id, mark: ((10 * worker_id + n, n + 1) for n in range(mark, 3)), 2)
    >>> list(hosts.open(1, 0))
    [(10, 1), (11, 2), (12, 3)]
    >>> list(hosts.open(1, 2))
    [(12, 3)]
    >>> hosts.close()
    """

    def __init__(
        self,
        factory: Factory,
        size: int,
        *,
        label: str = "The hosted iterator",
        ahead: int = 2,
        timeout: float | None = None,
        start_method: str = "spawn",
        initializer: Callable[[int, int], object] | None = None,
    ) -> None:
        self.size = checks.positive("size", size)
        self._ahead = checks.positive("ahead", ahead)
        self._job = Job(_Guest(factory), label)
        self._passes: dict[int, HostedIterator] = {}
        self._pools = [
            ProcessPool(1, timeout, start_method, _as_host(initializer, worker_id, size)) for worker_id in range(size)
        ]
        try:
            for pool in self._pools:
                pool.start([self._job])
        except BaseException:
            self.close()
            raise

    @property
    def restarts(self) -> int:
        return sum(pool.restarts for pool in self._pools)

    def open(self, worker_id: int, mark: Any) -> HostedIterator:
        """Start a pass in one host, and end its previous one. The host begins to read at once."""
        if (previous := self._passes.get(worker_id)) is not None:
            previous.close()
        self._passes[worker_id] = HostedIterator(self._pools[worker_id], self._job, worker_id, mark, self._ahead)
        return self._passes[worker_id]

    def close(self) -> None:
        for hosted in self._passes.values():
            hosted.close()
        ProcessPool.close_all(self._pools)


def _as_host(initializer: Callable[[int, int], object] | None, worker_id: int, size: int) -> Any:
    return None if initializer is None else lambda *_: initializer(worker_id, size)


_openings = itertools.count()


class HostedIterator(Iterator[tuple[Any, Any]]):
    """One pass in one host. `mark` is that of the last pair delivered.

    The iterator's exception is raised here with its own type. Reading on after an error tries again from `mark`, and
    reading after `close()` raises `Cancelled`, so neither looks like the end of the data.
    """

    def __init__(self, pool: ProcessPool, job: Job, worker_id: int, mark: Any, ahead: int) -> None:
        self.mark = mark
        self._pool = pool
        self._job = job
        self._worker_id = worker_id
        self._ahead = ahead
        self._tickets: deque[Ticket] = deque()
        self._delivered = 0
        self._ended = self._closed = False
        self._reopen()

    def _reopen(self) -> None:
        self._opening, self._steps = next(_openings), itertools.count()
        for _ in range(self._ahead):
            self._request()

    def _request(self) -> None:
        step = next(self._steps)
        start = None if step else (self._worker_id, self.mark)
        self._tickets.append(self._pool.submit(self._job, (self._opening, step, start)))

    def __next__(self) -> tuple[Any, Any]:
        while not self._ended:
            if self._closed:
                raise Cancelled(f"{self._job.label} was closed.")
            if not self._tickets:
                self._reopen()
            outcome, pair = self._receive()
            if outcome == _ITEM:
                self._request()
                self._tickets.popleft()
                self._delivered += 1
                item, self.mark = pair
                return item, self.mark
            self._ended = outcome == _END
            self._withdraw()
        raise StopIteration

    def _receive(self) -> tuple[int, Any]:
        try:
            outcome: tuple[int, Any] = self._tickets[0].result()
        except Lost as lost:
            self._withdraw()
            raise WorkerError(
                f"{self._job.label} {lost.reason}, in worker {self._worker_id}, after {self._delivered:,} items of "
                "this pass.\nRun it without workers to see the cause."
            ) from lost.__cause__
        except Exception:
            self._withdraw()
            raise
        return outcome

    def _withdraw(self) -> None:
        tickets, self._tickets = self._tickets, deque()
        for ticket in reversed(tickets.copy()):
            ticket.cancel()

    def close(self) -> None:
        """Stop reading ahead, from any thread. The host stays."""
        self._closed = True
        self._withdraw()


class _Guest:
    """Runs in the host. It answers `_GONE` to a request that does not follow its last one, as after a death."""

    # The iterator is not dealt out by timing, so its draws from global generators are its own affair.
    seeds_globals = True

    def __init__(self, factory: Factory) -> None:
        self._factory = factory
        self._iterator: Iterator[tuple[Any, Any]] = iter(())
        self._expected: tuple[int, int] | None = None

    def prepare(self) -> None:
        prepare(self._factory)

    def __call__(self, request: tuple[int, int, tuple[int, Any] | None], beacon: Any) -> tuple[int, Any]:
        opening, step, start = request
        if start is None and self._expected != (opening, step):
            return _GONE, None
        self._expected = None
        _beacons[:] = [beacon]
        if start is not None:
            getattr(self._iterator, "close", lambda: None)()
            try:
                self._iterator = iter(self._factory(*start))
            except StopIteration as error:
                raise RuntimeError("StopIteration was raised while the iterator was being opened.") from error
        if (pair := next(self._iterator, None)) is None:
            return _END, None
        self._expected = opening, step + 1
        return _ITEM, pair
