"""A pool that runs coroutines on an event loop of its own."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from feedline.core import checks
from feedline.workers.per_worker import become_pool_thread
from feedline.workers.pool import UNSET, Job, Ticket, prepare
from feedline.workers.stalls import StallClock, look_interval
from feedline.workers.threads import CLOSE_GRACE
from feedline.workers.tickets import Promise


class AsyncPool:
    """Awaits up to `size` calls of coroutine functions at once.

    The loop has its own thread, so the pool also works where one is running already, as in a notebook. A coroutine
    that exceeds `timeout`, or whose ticket is cancelled, is cancelled.
    """

    remote = False
    handover = 0.0

    def __init__(self, size: int, timeout: float | None = None) -> None:
        self.size = checks.positive("size", size)
        self.restarts = 0
        self._timeout = timeout
        self._runner: _Runner | None = None
        self._lock = threading.RLock()
        self._closed = False

    def start(self, jobs: Sequence[Job]) -> None:
        """The loop shares the jobs, so there is nothing to send."""

    def submit(self, job: Job, payload: Any) -> Ticket:
        ticket = _Call(job, payload, os.getpid())
        with self._lock:
            if self._closed:
                ticket.cancel()
                return ticket
            if self._runner is None or self._runner.pid != os.getpid():
                self._runner = _Runner(self.size, self._timeout)
                weakref.finalize(self, self._runner.stop)
            self._runner.put(ticket)
        return ticket

    def resize(self, size: int) -> None:
        self.size = checks.positive("size", size)
        if self._runner is not None:
            self._runner.size = self.size
            self._runner.call(self._runner.fill)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            runner, self._runner = self._runner, None
        if runner is not None:
            runner.stop()
            runner.join()


class _Call(Promise):
    __slots__ = ("beacon", "clock", "interrupt")

    def __init__(self, job: Job, payload: Any, pid: int) -> None:
        super().__init__(job, payload, pid)
        self.beacon: list[int] | None = None
        self.clock: StallClock | None = None
        self.interrupt: Callable[[], object] | None = None

    def cancel(self) -> None:
        super().cancel()
        if (interrupt := self.interrupt) is not None:
            interrupt()


class _Runner:
    def __init__(self, size: int, timeout: float | None) -> None:
        self.pid = os.getpid()
        self.size = size
        self._timeout = timeout
        self._waiting: deque[_Call] = deque()
        self._running: dict[_Call, asyncio.Task[None]] = {}
        self._prepared: weakref.WeakSet[Job] = weakref.WeakSet()
        self._fill_due = False
        self._stopped = threading.Event()
        self._loop = asyncio.new_event_loop()
        self._ended = self._loop.create_future()
        self._threads = [threading.Thread(target=self._serve, name="feedline-loop", daemon=True)]
        if timeout is not None:
            # Not a timer on the loop, which a coroutine that blocks would hold up.
            self._threads.append(threading.Thread(target=self._watch, name="feedline-timeout", daemon=True))
        for thread in self._threads:
            thread.start()

    def call(self, callback: Callable[[], object]) -> None:
        if self.pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(callback)

    def put(self, ticket: _Call) -> None:
        self._waiting.append(ticket)
        if not self._fill_due:
            self._fill_due = True
            self.call(self.fill)

    def fill(self) -> None:
        self._fill_due = False
        while self._waiting and len(self._running) < self.size and not self._stopped.is_set():
            ticket = self._waiting[0]
            if not ticket.cancelled:
                self._running[ticket] = self._loop.create_task(self._run(ticket))
            self._waiting.popleft()

    async def _run(self, ticket: _Call) -> None:
        job, payload, task = ticket.job, ticket.payload, self._running[ticket]
        ticket.interrupt = lambda: self.call(task.cancel)
        try:
            if ticket.cancelled:
                return
            if job not in self._prepared:
                prepare(job.fn)
                self._prepared.add(job)
            ticket.beacon = list(UNSET)
            began = time.perf_counter()
            value = await job.fn(payload, ticket.beacon)
            ticket.seconds = time.perf_counter() - began
            ticket.succeed(value)
        except BaseException as error:
            ticket.fail(error)
        finally:
            ticket.interrupt = ticket.beacon = None
            del self._running[ticket]
            self.fill()

    def _serve(self) -> None:
        become_pool_thread()
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_until_complete(self._ended)

    def _watch(self) -> None:
        assert self._timeout is not None
        while not self._stopped.wait(look_interval(self._timeout)):
            for ticket in self._running.copy():
                beacon, interrupt = ticket.beacon, ticket.interrupt
                if beacon is None or interrupt is None or ticket.done():
                    continue
                ticket.clock = ticket.clock or StallClock(self._timeout)
                if (lost := ticket.clock.look(None, beacon)) is not None:
                    ticket.fail(lost)
                    interrupt()

    def stop(self) -> None:
        if self.pid != os.getpid() or self._stopped.is_set():
            return
        self._stopped.set()
        for ticket in (*self._waiting.copy(), *self._running.copy()):
            # Ending the loop cancels each task. A second cancellation would break into its clean-up.
            Promise.cancel(ticket)
        self.call(lambda: self._ended.set_result(None))

    def join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(CLOSE_GRACE)
