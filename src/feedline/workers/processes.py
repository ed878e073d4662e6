"""A pool of worker processes."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from feedline.core import checks
from feedline.core.errors import WorkerError
from feedline.workers.pool import Job, Lost, Ticket

if TYPE_CHECKING:
    from feedline.workers.seats import Shipment
    from feedline.workers.supervisor import Supervisor

START_METHODS = ("spawn", "fork")


class ProcessPool:
    """`size` persistent processes. One that dies is replaced, and its payloads are sent again.

    "spawn" starts fresh interpreters, which never import `__main__`, and pickles each job once. "fork" copies this
    process, so jobs need not be picklable. `initializer(worker_id, size)` runs in each new worker.

    A worker whose beacon stands still for `timeout` seconds is killed. A forked child of this process leaves the
    workers alone, and starts its own if it uses the pool.
    """

    remote = True

    def __init__(
        self,
        size: int,
        timeout: float | None = None,
        start_method: str = "spawn",
        initializer: Callable[[int, int], object] | None = None,
    ) -> None:
        if os.name != "posix":
            raise WorkerError(
                "Worker processes need Linux, macOS or another POSIX system.\nUse workers=0 with threadpool_map()."
            )
        self.size = checks.positive("size", size)
        self.restarts = 0
        self._timeout = timeout
        self._fork = checks.one_of("start_method", start_method, START_METHODS) == "fork"
        self._initializer = None if initializer is None else Job(initializer, "The workers' initializer")
        self._shipments: list[Shipment] = []
        self._by_job: dict[Job, Shipment] = {}
        self._classes: dict[bytes, bytes] = {}
        self._order = itertools.count()
        self._lock = threading.RLock()
        self._supervisor: Supervisor | None = None
        self._closed = False

    def start(self, jobs: Sequence[Job]) -> None:
        from feedline.workers.seats import Shipment
        from feedline.workers.shipping import pack_job
        from feedline.workers.supervisor import Supervisor

        with self._lock:
            for job in filter(None, (self._initializer, *jobs)):
                if job not in self._by_job:
                    data = b"" if self._fork else pack_job(job)
                    self._by_job[job] = Shipment(len(self._shipments) + 1, job, data, job is self._initializer)
                    self._shipments.append(self._by_job[job])
            if self._closed:
                return
            supervisor = self._supervisor
            if supervisor is None or supervisor.pid != os.getpid():
                supervisor = Supervisor(self.size, self._timeout, self._fork, self._shipments, _counter(self))
                self._supervisor = supervisor
                weakref.finalize(self, supervisor.stop)
        if self._fork:
            supervisor.wait_for_launch()
        supervisor.wake()

    def submit(self, job: Job, payload: Any) -> Ticket:
        from feedline.workers.pickling import Parcel
        from feedline.workers.seats import Task

        if job not in self._by_job or self._supervisor is None or self._supervisor.pid != os.getpid():
            self.start([job])
        supervisor = self._supervisor
        task = Task(self._by_job[job], next(self._order), None if supervisor is None else supervisor.wake)
        if supervisor is None or self._closed:
            task.cancel()
            return task
        try:
            task.payload = Parcel(payload, reply=False)
            task.classes = {token: self._definition(token, kind) for token, kind in task.payload.classes.items()}
        except Exception as error:
            task.fail(Lost.in_transit("cannot be pickled for a worker", error))
        else:
            supervisor.put(task)
        return task

    def _definition(self, token: bytes, kind: type) -> bytes:
        from feedline.workers.pickling import dumps_definition

        if token not in self._classes:
            self._classes[token] = b"" if self._fork else dumps_definition(kind)
        return self._classes[token]

    def resize(self, size: int) -> None:
        self.size = checks.positive("size", size)
        if self._supervisor is not None:
            self._supervisor.size = self.size
            self._supervisor.wake()

    def close(self) -> None:
        self.close_all([self])

    @staticmethod
    def close_all(pools: Sequence[ProcessPool]) -> None:
        """Close several pools in the time that one takes."""
        supervisors = []
        for pool in pools:
            pool._closed = True
            with pool._lock:
                if pool._supervisor is not None:
                    supervisors.append(pool._supervisor)
                    pool._supervisor.dismiss()
        for supervisor in supervisors:
            supervisor.stop()


def _counter(pool: ProcessPool) -> Callable[[], None]:
    """Counts restarts without keeping the pool alive, so that a pool that was dropped ends its workers."""
    reference = weakref.ref(pool)

    def count() -> None:
        if (pool := reference()) is not None:
            pool.restarts += 1

    return count
