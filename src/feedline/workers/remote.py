"""The caller's side of any pool whose workers are other processes."""

from __future__ import annotations

import abc
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from feedline.core import checks
from feedline.workers.dispatch import Dispatcher, Shipment, Task
from feedline.workers.pool import Job, Lost, Ticket


class RemotePool(abc.ABC):
    """Pickles jobs and payloads in the calling thread, and hands them to a dispatcher.

    The dispatcher does not refer to the pool, so a pool that was dropped is collected, and ends its workers. A forked
    child of this process leaves the workers alone, and starts its own if it uses the pool.
    """

    remote = True
    handover = 300e-6
    #: Such workers see the caller's files, and their beacons outlast them. Others keep one only for a `suspect` task.
    same_machine = True

    def __init__(self, size: int, initializer: Job | None = None, *, inherits: bool = False) -> None:
        self.size = checks.positive("size", size)
        self.restarts = 0
        self._initializer = initializer
        self._inherits = inherits
        self._shipments: list[Shipment] = []
        self._by_job: dict[Job, Shipment] = {}
        self._classes: dict[bytes, bytes] = {}
        self._order = itertools.count()
        self._lock = threading.RLock()
        self._dispatcher: Dispatcher | None = None
        self.closed = False

    @abc.abstractmethod
    def _new_dispatcher(self, shipments: list[Shipment], on_restart: Callable[[], None]) -> Dispatcher: ...

    def start(self, jobs: Sequence[Job]) -> None:
        from feedline.workers.shipping import pack_job

        with self._lock:
            for job in filter(None, (self._initializer, *jobs)):
                if job not in self._by_job:
                    data = b"" if self._inherits else pack_job(job, same_machine=self.same_machine)
                    shipment = Shipment(len(self._shipments) + 1, job, data, job is self._initializer)
                    self._shipments.append(shipment)
                    self._by_job[job] = shipment
            if self.closed:
                return
            if self._dispatcher is None or self._dispatcher.pid != os.getpid():
                self._dispatcher = self._new_dispatcher(self._shipments, _restart_counter(self))
                self._dispatcher.begin()
                weakref.finalize(self, self._dispatcher.stop)
            self._dispatcher.wake()

    def usable_workers(self) -> list[int]:
        return (self._dispatcher and self._dispatcher.usable_workers()) or list(range(self.size))

    def submit(self, job: Job, payload: Any, worker: int | None = None, *, suspect: bool = False) -> Ticket:
        """With `worker`, that one alone runs it, after its earlier payloads. If it dies, that is `WorkerGone`."""
        from feedline.workers.pickling import Parcel

        if job not in self._by_job or self._dispatcher is None or self._dispatcher.pid != os.getpid():
            self.start([job])
        dispatcher = self._dispatcher
        task = Task(self._by_job[job], next(self._order), None if dispatcher is None else dispatcher.wake)
        task.worker, task.suspect = worker, suspect
        if dispatcher is None or self.closed:
            task.cancel()
            return task
        try:
            task.payload = Parcel(payload, reply=False, same_machine=self.same_machine)
            task.nbytes = task.payload.nbytes
            task.classes = {token: self._definition(token, kind) for token, kind in task.payload.classes.items()}
        except Exception as error:
            task.fail(Lost.in_transit("cannot be pickled for a worker", error))
        else:
            dispatcher.put(task)
        return task

    def _definition(self, token: bytes, kind: type) -> bytes:
        if token not in self._classes:
            from feedline.workers.pickling import dumps_definition

            self._classes[token] = b"" if self._inherits else dumps_definition(kind)
        return self._classes[token]

    def resize(self, size: int) -> None:
        self.size = checks.positive("size", size)
        if self._dispatcher is not None:
            self._dispatcher.size = self.size
            self._dispatcher.wake()

    def close(self) -> None:
        self.close_all([self])

    @staticmethod
    def close_all(pools: Sequence[RemotePool]) -> None:
        """Close several pools in the time that one takes."""
        dispatchers = []
        for pool in pools:
            pool.closed = True
            with pool._lock:
                if pool._dispatcher is not None:
                    dispatchers.append(pool._dispatcher)
                    pool._dispatcher.dismiss()
        for dispatcher in dispatchers:
            dispatcher.stop()


def _restart_counter(pool: RemotePool) -> Callable[[], None]:
    reference = weakref.ref(pool)

    def count() -> None:
        if (pool := reference()) is not None:
            pool.restarts += 1

    return count
