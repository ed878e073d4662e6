"""A pool of threads."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Any

from feedline.core import checks
from feedline.workers.per_worker import become_pool_thread
from feedline.workers.pool import UNSET, Job, Ticket, prepare
from feedline.workers.stalls import StallClock, look_interval
from feedline.workers.tickets import Promise

#: How long `close()` waits for calls that are under way. Python cannot end a thread that is stuck in one.
CLOSE_GRACE = 1.0


class ThreadPool:
    """Up to `size` daemon threads, started as the work needs them.

    A thread that exceeds `timeout` is abandoned and replaced. It ends when its call returns.
    """

    remote = False
    handover = 0.0

    def __init__(self, size: int, timeout: float | None = None) -> None:
        self.size = checks.positive("size", size)
        self.restarts = 0
        self._timeout = timeout
        self._closed = False
        self._open()

    def _open(self) -> None:
        # The threads refer to this state alone, so that a pool that was dropped is collected, and ends them.
        self._state = _PoolState(self, self._timeout)
        weakref.finalize(self, self._state.dismiss)

    def start(self, jobs: Sequence[Job]) -> None:
        """Threads share the jobs, so there is nothing to send."""

    def submit(self, job: Job, payload: Any) -> Ticket:
        if self._state.pid != os.getpid() and not self._closed:
            self._open()
        ticket = Promise(job, payload, self._state.pid)
        self._state.put(ticket)
        return ticket

    def resize(self, size: int) -> None:
        self.size = self._state.size = checks.positive("size", size)
        if self._state.pid == os.getpid():
            self._state.hire(self._state.queue.qsize())

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._state.dismiss()
            self._state.join()


class _Worker:
    """One thread, and what it is at."""

    def __init__(self, state: _PoolState) -> None:
        self.thread = threading.Thread(target=state.work, args=(self,), name="feedline-worker", daemon=True)
        self.ticket: Promise | None = None
        self.beacon: list[int] | None = None
        self.clock = None if state.timeout is None else StallClock(state.timeout)
        self.dismissed = False

    def dismiss(self) -> None:
        self.dismissed = True
        if (beacon := self.beacon) is not None:
            # The function's next write to its beacon now raises, so the rest of the chunk is not run.
            beacon.clear()


class _PoolState:
    def __init__(self, pool: ThreadPool, timeout: float | None) -> None:
        self.pid = os.getpid()
        self.size = pool.size
        self.timeout = timeout
        self.queue: SimpleQueue[Promise | None] = SimpleQueue()
        self._pool = weakref.ref(pool)
        self._workers: list[_Worker] = []
        self._threads: list[threading.Thread] = []
        self._unfinished: deque[None] = deque()  # a counter that needs no lock
        self._lock = threading.RLock()
        self._dismissed = threading.Event()
        self._watched = timeout is None

    def put(self, ticket: Promise) -> None:
        self._unfinished.append(None)
        self.queue.put(ticket)
        if self._dismissed.is_set():
            ticket.cancel()
        elif len(self._workers) < self.size:
            self.hire(1)

    def hire(self, most: int) -> None:
        with self._lock:
            for _ in range(most):
                if self._dismissed.is_set() or len(self._workers) >= min(self.size, len(self._unfinished)):
                    return
                worker = _Worker(self)
                self._start(worker.thread)
                self._workers.append(worker)
                if not self._watched:
                    self._watched = True
                    self._start(threading.Thread(target=self._watch, name="feedline-timeout", daemon=True))

    def _start(self, thread: threading.Thread) -> None:
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def work(self, worker: _Worker) -> None:
        become_pool_thread()
        prepared: weakref.WeakSet[Job] = weakref.WeakSet()
        while not worker.dismissed:
            if (ticket := self.queue.get()) is None:
                self.queue.put(None)  # passed on, so that it also reaches a thread whose start was interrupted
                return
            worker.ticket = ticket
            if self._dismissed.is_set():
                ticket.cancel()
            self._run(worker, ticket, prepared)
            worker.ticket = ticket = None
            if len(self._workers) > self.size:
                with self._lock:
                    if len(self._workers) > self.size and worker in self._workers:
                        self._workers.remove(worker)
                        return

    def _run(self, worker: _Worker, ticket: Promise, prepared: weakref.WeakSet[Job]) -> None:
        job, payload = ticket.job, ticket.payload
        outcome = None
        try:
            if not ticket.cancelled:
                if job not in prepared:
                    prepare(job.fn)
                    prepared.add(job)
                worker.beacon = beacon = [] if worker.dismissed else list(UNSET)
                began = time.perf_counter()
                outcome = job.fn(payload, beacon)
                ticket.seconds = time.perf_counter() - began
        except BaseException as error:
            if not worker.dismissed:
                ticket.fail(error)
        else:
            ticket.succeed(outcome)
        finally:
            worker.beacon = None
            self._unfinished.pop()

    def _watch(self) -> None:
        while not self._dismissed.wait(look_interval(self.timeout)):
            for worker in list(self._workers):
                ticket, beacon = worker.ticket, worker.beacon
                if ticket is None or beacon is None or worker.clock is None:
                    continue
                if (lost := worker.clock.look(ticket, beacon)) is not None:
                    self._abandon(worker, ticket, lost)

    def _abandon(self, worker: _Worker, ticket: Promise, lost: Exception) -> None:
        with self._lock:
            if worker.ticket is not ticket or worker not in self._workers:
                return
            self._workers.remove(worker)
            self._threads = [thread for thread in self._threads if thread is not worker.thread]
        if (pool := self._pool()) is not None:
            pool.restarts += 1
        worker.dismiss()
        ticket.fail(lost)
        self.hire(1)

    def dismiss(self) -> None:
        if self.pid != os.getpid():
            return
        with self._lock:
            self._dismissed.set()
            workers, self._workers = self._workers, []
        try:
            while True:
                if (ticket := self.queue.get_nowait()) is not None:
                    ticket.cancel()
        except Empty:
            pass
        for worker in workers:
            if (ticket := worker.ticket) is not None:
                ticket.cancel()
            worker.dismiss()
        self.queue.put(None)

    def join(self) -> None:
        deadline = time.monotonic() + CLOSE_GRACE
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
