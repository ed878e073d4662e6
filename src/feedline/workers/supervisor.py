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
from feedline.workers.forwarding import OpenSegments
from feedline.workers.handle import WorkerHandle
from feedline.workers.launch import Process, wait_for
from feedline.workers.pool import Lost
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
        self.segments = OpenSegments()
        self._workers: dict[int, WorkerHandle] = {}
        self._ending: list[tuple[Process, float]] = []
        self._waiters: deque[threading.Event] = deque()
        self._shortages: list[str] = []
        self._looked = 0.0
        self._wake_sender, self._wake_receiver = socket.socketpair()
        self._wake_sender.setblocking(False)
        self._wake_receiver.setblocking(True)

    def wake(self) -> None:
        if self.pid == os.getpid():
            with contextlib.suppress(OSError):  # closed, or full of earlier rings
                self._wake_sender.send(b"!")

    def wait_for_launch(self) -> None:
        """Hold the calling thread until workers are forked, so that they inherit no lock of its own."""
        self._waiters.append(launched := threading.Event())
        self.wake()
        while self._thread.is_alive() and not launched.wait(0.1):
            pass

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, TRAINER_SIGNALS)  # workers inherit the mask
        while not self._stopping:
            self._adjust_workers()
            self._recall_cancelled()
            self._dispatch()
            self._listen()
            self._inspect()

    def _adjust_workers(self) -> None:
        """Bring the workers in line with `size` and the jobs."""
        waiters = [self._waiters.popleft() for _ in range(len(self._waiters))]
        shipments = self._sound_shipments()
        self.segments.wanted = any(shipment.job.takes_results for shipment in shipments)
        self.segments.tasks_in_flight = DEPTH * self.size
        for worker in list(self._workers.values()):
            for shipment in shipments:
                worker.load(shipment)
            if (worker.leaving or worker.worker_id >= self.size) and all(task.done() for task in worker.tasks.values()):
                worker.hang_up()
                self._remove(worker)
        for worker_id in range(self.size):
            if worker_id not in self._workers and None not in self._broken:
                worker = WorkerHandle(
                    worker_id, self.size, shipments if self._fork else None, self._timeout, self.segments
                )
                self._workers[worker_id] = worker
                worker.late = self._served
                worker.channel.on_shortage = self._shortages.append
                for shipment in shipments:
                    worker.load(shipment)
        for waiter in waiters:
            waiter.set()

    def _remove(self, worker: WorkerHandle) -> None:
        del self._workers[worker.worker_id]
        self._ending.append((worker.process, time.monotonic() + _GRACE))
        worker.close()

    def _recall_cancelled(self) -> None:
        """Keep cancelled tasks from starting. Permits come back oldest first, so others may come with them."""
        for worker in self._workers.values():
            if any(task.cancelled for serial, task in worker.tasks.items() if serial != worker.page.task[0]):
                while (task := worker.take_back()) is not None:
                    self._enqueue(task)

    def _dispatch(self) -> None:
        self._take_arrivals()
        for worker_id in [worker_id for worker_id, queue in self._queues.items() if queue and worker_id is not None]:
            while (task := self._oldest(worker_id)) is not None and worker_id in self._workers:
                if not self._give(self._workers[worker_id], task):
                    break
        while (task := self._oldest()) is not None or self._rebalance():
            if task is None:
                continue
            worker = min(
                self._open_workers(), key=lambda worker: (len(worker.tasks), len(worker.loading)), default=None
            )
            if worker is None or len(worker.tasks) >= DEPTH:
                return
            self._give(worker, task)

    def _give(self, worker: WorkerHandle, task: Task) -> bool:
        """Send the oldest task of its queue. It fails for a forked worker that has to make way for a newer one."""
        worker.load(self.shipments[task.number - 1])
        if (parcel := task.payload) is not None and (worker.leaving or not worker.give(task, parcel)):
            if task.worker is None or not worker.tasks:
                self.wake()
            return False
        self._sent(task)
        while self._shortages:
            self._warn(task, "memory", self._shortages.pop())
        return True

    def _open_workers(self) -> list[WorkerHandle]:
        return [
            worker
            for worker in self._workers.values()
            if worker.worker_id < self.size and not worker.leaving and not (worker.late and worker.loading)
        ]

    def _rebalance(self) -> bool:
        """When a worker has run dry, take back a task that waits behind another's slow task or slow start."""
        if any(not worker.tasks and not worker.loading for worker in self._open_workers()):
            crowded = [
                worker
                for worker in self._workers.values()
                if len(worker.tasks) > (0 if worker.loading else 1)
                and all(task.worker is None for task in worker.tasks.values())
            ]
            for worker in sorted(crowded, key=lambda worker: min(task.order for task in worker.tasks.values())):
                self._enqueue(worker.take_back())
                if self._queues[None]:
                    return True
        return False

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._wake_receiver, select.POLLIN)
        workers = {worker.channel.socket.fileno(): worker for worker in self._workers.values()}
        for fd, worker in workers.items():
            poll.register(fd, select.POLLIN | (select.POLLOUT if worker.channel.unsent else 0))
        busy = self._ending or any(worker.tasks or worker.loading for worker in workers.values())
        for fd, events in poll.poll(1000 * look_interval(self._timeout) if busy else None):
            if fd not in workers:
                self._wake_receiver.recv(4096)
                continue
            if events & select.POLLOUT:
                workers[fd].channel.flush()
            try:
                if events & ~select.POLLOUT and (message := workers[fd].channel.receive()) is not None:
                    self._handle(workers[fd], message)
            except EOFError:
                self._replace(workers[fd])

    def _handle(self, worker: WorkerHandle, message: Message) -> None:
        if message.kind == Kind.READY:
            worker.loading.popleft()
            if not worker.loading:
                del self._false_starts[worker.worker_id]
        elif message.kind == Kind.NOTICE:
            self._notice(worker.tasks[message.serial], *message.value())
        elif message.kind == Kind.BLOCK:
            worker.blocks.append(message.data)
        else:
            self._served = True
            message, worker.blocks = message._replace(blocks=tuple(worker.blocks)), []
            task = worker.remove(message.serial)
            assert task is not None
            task.answer(
                message.kind == Kind.RESULT,
                message.value,
                message.number,
                sum(map(len, (message.data, *message.blocks))),
            )

    def _inspect(self) -> None:
        now = time.monotonic()
        if now - self._looked < look_interval(self._timeout) / 2:
            return
        self._looked = now
        for worker in list(self._workers.values()):
            if worker.process.has_ended():  # a process that it forked may keep its socket open
                self._replace(worker)
            elif worker.stays_stopped():
                worker.process.kill()
                self._replace(worker)
            elif worker.stuck_in_fork():
                worker.process.kill()
                self._replace(worker, cause='it hung after the fork, which start_method="spawn" avoids')
            elif (stall := worker.stalled()) is not None:
                self._replace(worker, stall)
            elif worker.abandoned():
                worker.process.kill()
                self._retry(worker.tasks.values(), "was busy with a pass that had been closed")
                self._remove(worker)
        for process, deadline in self._ending:
            if now > deadline:
                process.kill()
        self._ending = [ending for ending in self._ending if not ending[0].has_ended()]

    def _replace(self, worker: WorkerHandle, stall: tuple[Task, Lost] | None = None, cause: str = "") -> None:
        """Take the last results of a dead or stalled worker, find what is to blame, and queue its tasks again."""
        if stall is not None or not wait_for([worker.process], _GRACE):
            worker.process.kill()
            wait_for([worker.process], _GRACE)
        with contextlib.suppress(EOFError):
            while (message := worker.channel.receive()) is not None:
                self._handle(worker, message)
        self._on_restart()
        cause = cause or worker.process.cause_of_death()
        running = worker.tasks.get(worker.page.task[0])
        if stall is not None:
            stall[0].fail(stall[1])
        elif running is None and worker.loading:
            self._count_false_start(worker.worker_id, worker.loading[0], cause)
        elif (task := running or next(iter(worker.tasks.values()), None)) is not None:
            task.blame(worker.page.beacon, cause)
        self._retry(worker.tasks.values(), cause)
        self._remove(worker)

    def _shut_down(self) -> None:
        for worker in list(self._workers.values()):
            for task in worker.tasks.values():
                self._refuse(task)
            worker.hang_up()
            self._remove(worker)
        processes = [process for process, _ in self._ending]
        wait_for(processes, _GRACE)
        for process in processes:
            process.kill()
        wait_for(processes, _GRACE)
        self._wake_sender.close()
        self._wake_receiver.close()
