"""The thread that feeds a pool's worker processes, watches them, and replaces those that die."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from feedline.workers.channel import Kind, Message
from feedline.workers.confinement import TRAINER_SIGNALS
from feedline.workers.dispatch import DEPTH, Dispatcher, Shipment, Task
from feedline.workers.launch import Process, wait_for
from feedline.workers.pool import Lost
from feedline.workers.seats import Seat
from feedline.workers.stalls import look_interval

# For an idle worker to run its exit handlers, and again for a killed one to be gone.
_GRACE = 1.0


class Supervisor(Dispatcher):
    def __init__(
        self, size: int, shipments: list[Shipment], on_restart: Callable[[], None], timeout: float | None, fork: bool
    ) -> None:
        super().__init__(size, shipments, on_restart)
        self._timeout = timeout
        self._fork = fork
        self._seats: dict[int, Seat] = {}
        self._ending: list[tuple[Process, float]] = []
        self._waiters: deque[threading.Event] = deque()
        self._looked = 0.0
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._ear.setblocking(True)

    def wake(self) -> None:
        if self.pid == os.getpid():
            with contextlib.suppress(OSError):  # closed, or full of earlier rings
                self._bell.send(b"!")

    def wait_for_launch(self) -> None:
        """Hold the calling thread until workers are forked, so that they inherit no lock of its own."""
        self._waiters.append(launched := threading.Event())
        self.wake()
        while self._thread.is_alive() and not launched.wait(0.1):
            pass

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, TRAINER_SIGNALS)  # workers inherit the mask
        while not self._stopping:
            self._staff()
            self._recall_cancelled()
            self._dispatch()
            self._listen()
            self._inspect()

    def _staff(self) -> None:
        """Bring the workers in line with `size` and the jobs."""
        waiters = [self._waiters.popleft() for _ in range(len(self._waiters))]
        shipments = self._sound_shipments()
        for seat in list(self._seats.values()):
            for shipment in shipments:
                seat.load(shipment)
            if (seat.leaving or seat.worker_id >= self.size) and all(task.done() for task in seat.tasks.values()):
                seat.hang_up()
                self._vacate(seat)
        for worker_id in range(self.size):
            if worker_id not in self._seats and None not in self._broken:
                seat = Seat(worker_id, self.size, shipments if self._fork else None, self._timeout)
                self._seats[worker_id] = seat
                seat.late = self._served
                seat.channel.on_shortage = lambda detail: self._warn(self._queue[0][1], "memory", detail)
                for shipment in shipments:
                    seat.load(shipment)
        for waiter in waiters:
            waiter.set()

    def _vacate(self, seat: Seat) -> None:
        del self._seats[seat.worker_id]
        self._ending.append((seat.process, time.monotonic() + _GRACE))
        seat.close()

    def _recall_cancelled(self) -> None:
        """Keep cancelled tasks from starting. Permits come back oldest first, so others may come with them."""
        for seat in self._seats.values():
            if any(task.cancelled for serial, task in seat.tasks.items() if serial != seat.page.task[0]):
                while (task := seat.take_back()) is not None:
                    self._enqueue(task)

    def _dispatch(self) -> None:
        while (task := self._oldest()) is not None or self._rebalance():
            if task is None or (parcel := task.payload) is None:
                continue
            seat = min(self._open_seats(), key=lambda seat: (len(seat.tasks), len(seat.loading)), default=None)
            if seat is None or len(seat.tasks) >= DEPTH:
                return
            seat.load(self.shipments[task.number - 1])
            if not seat.leaving and seat.give(task, parcel):
                self._sent()
            else:
                self.wake()

    def _open_seats(self) -> list[Seat]:
        return [
            seat
            for seat in self._seats.values()
            if seat.worker_id < self.size and not seat.leaving and not (seat.late and seat.loading)
        ]

    def _rebalance(self) -> bool:
        """When a worker has run dry, take back a task that waits behind another's slow one."""
        if any(not seat.tasks and not seat.loading for seat in self._open_seats()):
            crowded = [seat for seat in self._seats.values() if len(seat.tasks) > 1]
            for seat in sorted(crowded, key=lambda seat: min(task.order for task in seat.tasks.values())):
                self._enqueue(seat.take_back())
                if self._queue:
                    return True
        return False

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._ear, select.POLLIN)
        seats = {seat.channel.socket.fileno(): seat for seat in self._seats.values()}
        for fd, seat in seats.items():
            poll.register(fd, select.POLLIN | (select.POLLOUT if seat.channel.unsent else 0))
        busy = self._ending or any(seat.tasks or seat.loading for seat in seats.values())
        for fd, events in poll.poll(1000 * look_interval(self._timeout) if busy else None):
            if fd not in seats:
                self._ear.recv(4096)
                continue
            if events & select.POLLOUT:
                seats[fd].channel.flush()
            try:
                if events & ~select.POLLOUT and (message := seats[fd].channel.receive()) is not None:
                    self._handle(seats[fd], message)
            except EOFError:
                self._bury(seats[fd])

    def _handle(self, seat: Seat, message: Message) -> None:
        if message.kind == Kind.READY:
            seat.loading.popleft()
            if not seat.loading:
                del self._false_starts[seat.worker_id]
        elif message.kind == Kind.NOTICE:
            self._warn(seat.tasks[message.serial], *message.value())
        else:
            self._served = True
            task = seat.tasks.pop(message.serial)
            task.answer(message.kind == Kind.RESULT, message.value, message.number, len(message.data))

    def _inspect(self) -> None:
        now = time.monotonic()
        if now - self._looked < look_interval(self._timeout) / 2:
            return
        self._looked = now
        for seat in list(self._seats.values()):
            if seat.process.has_ended():  # a process that it forked may keep its socket open
                self._bury(seat)
            elif (stall := seat.stalled()) is not None:
                self._bury(seat, stall)
        for process, deadline in self._ending:
            if now > deadline:
                process.kill()
        self._ending = [ending for ending in self._ending if not ending[0].has_ended()]

    def _bury(self, seat: Seat, stall: tuple[Task, Lost] | None = None) -> None:
        """Take the last results of a dead or stalled worker, find what is to blame, and queue its tasks again."""
        if stall is not None or not wait_for([seat.process], _GRACE):
            seat.process.kill()
            wait_for([seat.process], _GRACE)
        with contextlib.suppress(EOFError):
            while (message := seat.channel.receive()) is not None:
                self._handle(seat, message)
        self._on_restart()
        cause = seat.process.cause_of_death()
        running = seat.tasks.get(seat.page.task[0])
        if stall is not None:
            stall[0].fail(stall[1])
        elif running is None and seat.loading:
            self._count_false_start(seat.worker_id, seat.loading[0], cause)
        elif (task := running or next(iter(seat.tasks.values()), None)) is not None:
            task.blame(seat.page.beacon, cause)
        for task in seat.tasks.values():
            self._enqueue(task)
        self._vacate(seat)

    def _shut_down(self) -> None:
        for seat in list(self._seats.values()):
            for task in seat.tasks.values():
                self._refuse(task)
            seat.hang_up()
            self._vacate(seat)
        processes = [process for process, _ in self._ending]
        wait_for(processes, _GRACE)
        for process in processes:
            process.kill()
        wait_for(processes, _GRACE)
        self._bell.close()
        self._ear.close()
