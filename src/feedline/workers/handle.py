"""One worker process as the caller sees it, and the tasks that it has been sent."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections import deque

from feedline.workers import definitions, memory
from feedline.workers.channel import Channel, Kind, Page, grant_permit, take_permit
from feedline.workers.dispatch import ABANDONED_SECONDS, Shipment, Task
from feedline.workers.forwarding import OpenSegments
from feedline.workers.launch import Process
from feedline.workers.pickling import Parcel
from feedline.workers.pool import UNSET, Lost
from feedline.workers.stalls import StallClock

_SOCKET_BUFFER = 1 << 20
# A scheduler that suspends a job stops and continues its processes within moments of each other.
_STOPPED_SECONDS = 30.0
# A fork takes moments. One that takes this long waits for a lock that another thread held, and will do so for ever.
_FORK_SECONDS = 60.0


class WorkerHandle:
    """A worker process with its channel. Only the supervisor's thread touches it."""

    def __init__(
        self, worker_id: int, size: int, inherited: list[Shipment] | None, timeout: float | None, segments: OpenSegments
    ) -> None:
        self.worker_id = worker_id
        #: The tasks that it has been sent, by serial number.
        self.tasks: dict[int, Task] = {}
        #: What it has been told to load and has not confirmed. `None` stands for starting up.
        self.loading: deque[Shipment | None] = deque([None])
        #: Whether it joined workers that were running already. Then it gets no task to sit on while it starts.
        self.late = False
        self.leaving = False
        #: The shared memory that it has announced for the result that it is making.
        self.blocks: list[memoryview] = []
        #: For a task with forwarded arrays, its parcel. That keeps their memory from being reused until the worker has
        #: answered, even if the task is cancelled.
        self._lent: dict[int, Parcel] = {}
        self.forked = inherited is not None
        self._classes = definitions.enrol_all() if self.forked else set()
        self._inherited = {shipment.number: shipment.job.fn for shipment in inherited or ()}
        self._jobs: set[int] = set()
        self._serial = 0
        self._clock = None if timeout is None else StallClock(timeout)
        self._stopped_clock = StallClock(min(timeout or _STOPPED_SECONDS, _STOPPED_SECONDS))
        self._fork_clock = StallClock(_FORK_SECONDS)
        self._abandoned_clock = StallClock(ABANDONED_SECONDS)
        self._launch(segments)
        self.channel.send(Kind.SETUP, 0, Parcel((sys.argv, worker_id, size), reply=False))

    def _launch(self, segments: OpenSegments) -> None:
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            ours, theirs = socket.socketpair()
            always.enter_context(theirs)
            on_failure.enter_context(ours)
            self._permits = os.pipe()
            for fd in self._permits:
                on_failure.callback(os.close, fd)
                os.set_blocking(fd, False)
            page = memory.create(Page.SIZE)
            always.callback(os.close, page)
            self.page = Page(page)
            self.page.beacon[0], self.page.beacon[1], self.page.beacon[2] = UNSET
            for end in (ours, theirs):
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            ours.setblocking(False)
            self.channel = Channel(ours, self.page.payload_slots, self.page.result_slots, segments)
            self.process = Process((theirs.fileno(), self._permits[0], page), self._inherited if self.forked else None)
            on_failure.pop_all()

    def load(self, shipment: Shipment) -> None:
        """Send a job, unless the worker has it. A forked worker that lacks it has to make way for a new one."""
        if shipment.number in self._jobs:
            return
        if self.forked and shipment.number not in self._inherited:
            self.leaving = True
            return
        self._jobs.add(shipment.number)
        self.loading.append(shipment)
        self.channel.send(Kind.JOB, shipment.number, shipment.data, shipment.is_initializer)

    def give(self, task: Task, parcel: Parcel) -> bool:
        """Send a task, unless this is a forked worker that is older than a class in it."""
        for token in task.classes.keys() - self._classes:
            if self.forked:
                self.leaving = True
                return False
            self._classes.add(token)
            self.channel.send(Kind.CLASS, 0, task.classes[token])
        self._serial += 1
        self.tasks[self._serial] = task
        grant_permit(self._permits[1], self._serial)
        if task.job.takes_results:
            self._lent[self._serial], parcel = parcel, self.channel.forward(parcel)
        self.channel.send(Kind.TASK, self._serial, parcel, task.number)
        return True

    def remove(self, serial: int) -> Task | None:
        self._lent.pop(serial, None)
        return self.tasks.pop(serial, None)

    def take_back(self) -> Task | None:
        """Withdraw the oldest task that the worker has not started."""
        return self.remove(take_permit(self._permits[0]))

    def stalled(self) -> tuple[Task, Lost] | None:
        serial = self.page.task[0]
        if self._clock is None or not self.page.timed[0] or serial not in self.tasks:
            return None
        lost = self._clock.look(serial, self.page.beacon)
        return None if lost is None else (self.tasks[serial], lost)

    def stays_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has held the process for too long, whatever it was doing."""
        return self._stopped_clock.lasts(self.process.stopped or None)

    def stuck_in_fork(self) -> bool:
        """Whether it was forked and has not come to its first message, which is before any job is set up."""
        return self._fork_clock.lasts((self.forked and bool(self.loading) and self.loading[0] is None) or None)

    def abandoned(self) -> bool:
        """Whether it has gone on for too long with a pinned task that was cancelled."""
        task = self.tasks.get(self.page.task[0])
        return self._abandoned_clock.lasts(task if task and task.cancelled and task.worker is not None else None)

    def hang_up(self) -> None:
        """Let an idle worker leave in good order, and kill any other."""
        if self.tasks or self.loading:
            self.process.kill()
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.channel.close()
        for fd in self._permits:
            os.close(fd)
