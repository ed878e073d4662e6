"""The thread that feeds a pool's worker processes, watches them, and replaces those that die."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import select
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

from feedline.core.errors import WorkerError
from feedline.workers.channel import Kind, Message, Page
from feedline.workers.confinement import TRAINER_SIGNALS
from feedline.workers.launch import Process, wait_for
from feedline.workers.pool import MAX_DEATHS, Lost
from feedline.workers.seats import Seat, Shipment, Task
from feedline.workers.stalls import look_interval

# One task to work on and one to go on with, so that a worker never waits for the caller's GIL.
_DEPTH = 2
# For an idle worker to run its exit handlers, and again for a killed one to be gone.
_GRACE = 1.0


class Supervisor:
    """Other threads only append to `arrivals` and `shipments`, set `size`, and `wake` it, so nothing is locked."""

    def __init__(
        self, size: int, timeout: float | None, fork: bool, shipments: list[Shipment], on_restart: Callable[[], None]
    ) -> None:
        self.pid = os.getpid()
        self.size = size
        self.shipments = shipments
        self.arrivals: deque[Task] = deque()
        self.stopping = False
        self._timeout = timeout
        self._fork = fork
        self._on_restart = on_restart
        self._seats: dict[int, Seat] = {}
        self._queue: list[tuple[int, Task]] = []
        self._ending: list[tuple[Process, float]] = []
        self._false_starts: dict[int, int] = {}
        self._broken: dict[int | None, str] = {}  # by job number; `None` is every job
        self._warned: set[str] = set()
        self._waiters: deque[threading.Event] = deque()
        self._served = False
        self._looked = 0.0
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._thread = threading.Thread(target=self._main, name="feedline-supervisor", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        if self.pid == os.getpid():
            try:  # noqa: SIM105 - on the path of every task
                self._bell.send(b"!")
            except OSError:  # closed, or full of earlier rings
                pass

    def put(self, task: Task) -> None:
        self.arrivals.append(task)
        if self.stopping:
            self._refuse(task)
        self.wake()

    def wait_for_launch(self) -> None:
        """Hold the calling thread until workers are forked, so that they inherit no lock of its own."""
        self._waiters.append(launched := threading.Event())
        self.wake()
        while not launched.wait(0.1) and self._thread.is_alive():
            pass

    def dismiss(self) -> None:
        self.stopping = True
        self.wake()

    def stop(self) -> None:
        self.dismiss()
        if self.pid == os.getpid() and self._thread is not threading.current_thread():
            self._thread.join(3 * _GRACE)

    def _main(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, TRAINER_SIGNALS)  # workers inherit the mask
        try:
            while not self.stopping:
                self._staff()
                self._dispatch()
                self._listen()
                self._inspect()
        except BaseException as error:
            self._broken[None] = f"The pool of workers failed: {type(error).__name__}: {error}"
        finally:
            self._shut_down()

    def _staff(self) -> None:
        """Bring the workers in line with `size` and the jobs."""
        waiters = [self._waiters.popleft() for _ in range(len(self._waiters))]
        shipments = [shipment for shipment in self.shipments if shipment.number not in self._broken]
        for seat in list(self._seats.values()):
            for shipment in shipments:
                seat.load(shipment)
            if (seat.leaving or seat.worker_id >= self.size) and not seat.tasks:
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

    def _enqueue(self, task: Task | None) -> None:
        if task is not None:
            heapq.heappush(self._queue, (task.order, task))

    def _dispatch(self) -> None:
        for _ in range(len(self.arrivals)):
            self._enqueue(self.arrivals.popleft())
        self._recall_cancelled()
        while self._queue or self._rebalance():
            task = self._queue[0][1]
            parcel = task.payload
            if parcel is not None and (None in self._broken or task.number in self._broken):
                self._refuse(task)
            elif parcel is not None:
                seat = min(self._open_seats(), key=lambda seat: (len(seat.tasks), len(seat.loading)), default=None)
                if seat is None or len(seat.tasks) >= _DEPTH:
                    return
                seat.load(self.shipments[task.number - 1])
                if seat.leaving or not seat.give(task, parcel):
                    self.wake()
                    continue
            heapq.heappop(self._queue)

    def _recall_cancelled(self) -> None:
        """Keep cancelled tasks from starting. Permits come back oldest first, so others may come with them."""
        for seat in self._seats.values():
            if any(task.cancelled for task in seat.tasks.values()):
                while (task := seat.take_back()) is not None:
                    self._enqueue(task)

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

    def _refuse(self, task: Task) -> None:
        if (problem := self._broken.get(None) or self._broken.get(task.number)) is None:
            task.cancel()
        else:
            task.fail(WorkerError(problem))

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
                self._false_starts.pop(seat.worker_id, None)
        elif message.kind == Kind.NOTICE:
            self._warn(seat.tasks[message.serial], *message.value())
        else:
            self._served = True
            task = seat.tasks.pop(message.serial)
            task.seconds, task.nbytes = message.number, len(message.data)
            task.succeed(message)

    def _warn(self, task: Task, topic: str, detail: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            task.warning.append(_WARNINGS[topic].format(label=task.job.label, detail=detail))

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
        running = seat.tasks.get(seat.page.status[Page.TASK])
        if stall is not None:
            stall[0].fail(stall[1])
        elif running is None and seat.loading:
            self._count_false_start(seat, cause)
        elif (task := running or next(iter(seat.tasks.values()), None)) is not None:
            place = tuple(seat.page.beacon)
            task.deaths[place[:2]] += 1
            if task.deaths[place[:2]] >= MAX_DEATHS:
                task.fail(Lost.at(place, f"killed its worker {MAX_DEATHS} times (last: {cause})"))
        for task in seat.tasks.values():
            self._enqueue(task)
        self._vacate(seat)

    def _count_false_start(self, seat: Seat, cause: str) -> None:
        count = self._false_starts[seat.worker_id] = self._false_starts.get(seat.worker_id, 0) + 1
        if count < MAX_DEATHS:
            return
        self._false_starts.clear()
        shipment = seat.loading[0]
        doing = "starting" if shipment is None else f"setting up {shipment.job.label}"
        self._broken[None if shipment is None or shipment.is_initializer else shipment.number] = (
            f"Workers could not start: {count} in a row died while {doing} (last: {cause}).\n"
            "Look for their own message on standard error. SIGKILL usually means that memory ran out."
        )

    def _shut_down(self) -> None:
        self.stopping = True
        seats = list(self._seats.values())
        in_hand = itertools.chain.from_iterable(seat.tasks.values() for seat in seats)
        for task in (*self.arrivals.copy(), *(task for _, task in self._queue), *in_hand):
            self._refuse(task)
        for seat in seats:
            seat.hang_up()
            self._vacate(seat)
        processes = [process for process, _ in self._ending]
        wait_for(processes, _GRACE)
        for process in processes:
            process.kill()
        wait_for(processes, _GRACE)
        self.arrivals.clear()
        self._queue.clear()
        self._bell.close()
        self._ear.close()


_WARNINGS = {
    "draws": (
        "{label} draws from the global generator of {detail} in a worker, so its results depend on timing, and neither "
        "a rerun nor a resume repeats them.\nUse random_map(), or pass seed_globals=True to that stage."
    ),
    "memory": (
        "{label} could not get {detail}, so its data goes through pipes, which is slower.\n"
        "Give the job more memory, or use smaller batches."
    ),
}
