"""What the threads that feed remote workers have in common: tasks, their queue, and how they fail."""

from __future__ import annotations

import abc
import heapq
import os
import threading
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from feedline.core import events
from feedline.core.errors import WorkerError
from feedline.workers.pool import MAX_DEATHS, Job, Lost, WorkerGone
from feedline.workers.tickets import Promise

#: One task to work on and one to go on with, so that a worker never waits for the caller's GIL.
DEPTH = 2

#: How long a worker may go on with a pinned task that was cancelled. Later tasks cannot get round it.
ABANDONED_SECONDS = 2.0

_STOP_SECONDS = 3.0
# Once workers have served, one that dies while starting is more likely a victim than broken.
_MAX_FAILED_RESTARTS = 10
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


class Shipment(NamedTuple):
    """A job as workers get it, numbered from 1. A forked worker inherits the function, and `data` is empty."""

    number: int
    job: Job
    data: bytes
    is_initializer: bool = False


class Task(Promise):
    """A ticket whose payload is a parcel. Its result is unpickled by the thread that asks for it.

    A task with a `worker` is *pinned*: it needs what that worker remembers, so it is never sent to another one.
    """

    __slots__ = ("_on_cancel", "_value", "classes", "deaths", "number", "order", "suspect", "warnings", "worker")

    def __init__(self, shipment: Shipment, order: int, on_cancel: Callable[[], None] | None) -> None:
        super().__init__(shipment.job, None, os.getpid())
        self.number = shipment.number
        self.order = order
        self.worker: int | None = None
        #: It has lost a worker before, so its beacon is worth keeping even where that is slow.
        self.suspect = False
        #: The definitions that a worker needs before it can unpickle the payload, by token.
        self.classes: dict[bytes, bytes] = {}
        self.deaths: Counter[tuple[int, ...]] = Counter()
        self.warnings: list[str] = []
        self._on_cancel = on_cancel
        self._value: list[Any] = []

    def answer(self, succeeded: bool, unpack: Callable[[], Any], seconds: float, nbytes: int) -> None:
        self.seconds, self.nbytes = seconds, max(self.nbytes, nbytes)
        self.succeed((succeeded, unpack))

    def blame(self, beacon: Iterable[int], cause: str, unplaced: int = 0) -> None:
        """Count a death at a place. `unplaced` earlier ones, whose place is unknown, count as if they were there."""
        place = tuple(beacon)
        if self.worker is not None:
            return self.fail(WorkerGone(cause, place))
        self.deaths[place[:2]] += 1
        if self.deaths[place[:2]] + unplaced >= MAX_DEATHS:
            self.fail(Lost.at(place, f"killed its worker {MAX_DEATHS} times (last: {cause})"))

    def result(self) -> Any:
        succeeded, unpack = super().result()
        while self.warnings:
            warnings.warn(self.warnings.pop(), RuntimeWarning, stacklevel=2)
        if not (value := self._value):
            try:
                value.append(unpack())
            except Exception as error:
                raise Lost.in_transit("gave a result that cannot be unpickled", error) from error
        if not succeeded:
            raise value[0].restore()
        return value[0]

    def cancel(self) -> None:
        pending = not self.done()
        super().cancel()
        self._value = []
        if pending and self._on_cancel is not None:
            self._on_cancel()


class Dispatcher(abc.ABC):
    """The one thread that talks to a pool's workers.

    Other threads only `put` tasks, append to `shipments`, set `size` and `wake` it, so nothing is locked.
    """

    def __init__(self, size: int, shipments: list[Shipment], on_restart: Callable[[], None]) -> None:
        self.pid = os.getpid()
        self.size = size
        self.shipments = shipments
        self._on_restart = on_restart
        self._stopping = self._served = False
        self._arrivals: deque[Task] = deque()
        #: A heap for each worker's pinned tasks, and under `None` one for the tasks that any worker may run.
        self._queues: defaultdict[int | None, list[tuple[int, Task]]] = defaultdict(list)
        self._false_starts: Counter[int] = Counter()
        self._broken: dict[int | None, str] = {}  # by job number; `None` is every job
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._main, name="feedline-dispatcher", daemon=True)

    def begin(self) -> None:
        self._thread.start()

    @abc.abstractmethod
    def wake(self) -> None:
        """Have the thread look at what has changed. Safe in a finalizer or a signal handler."""

    @abc.abstractmethod
    def _serve(self) -> None:
        """Work until `_stopping`."""

    @abc.abstractmethod
    def _shut_down(self) -> None:
        """Refuse the tasks that workers hold, and end the workers."""

    def usable_workers(self) -> list[int]:
        """The workers that a task can be pinned to. Safe on any thread."""
        return list(range(self.size))

    def put(self, task: Task) -> None:
        self._arrivals.append(task)
        if self._stopping:
            self._refuse(task)
        self.wake()

    def dismiss(self) -> None:
        self._stopping = True
        self.wake()

    def stop(self) -> None:
        self.dismiss()
        if self.pid == os.getpid() and self._thread is not threading.current_thread():
            self._thread.join(_STOP_SECONDS)

    def _main(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            self._broken[None] = f"The pool of workers failed: {type(error).__name__}: {error}"
        finally:
            self._stopping = True
            self._take_arrivals()
            for queue in self._queues.values():
                for _, task in queue:
                    self._refuse(task)
            self._shut_down()

    def _enqueue(self, task: Task | None) -> None:
        if task is not None:
            heapq.heappush(self._queues[task.worker], (task.order, task))

    def _retry(self, tasks: Iterable[Task], cause: str) -> None:
        """Queue the tasks of a lost worker again, and fail those that were pinned to it."""
        for task in tasks:
            if task.worker is None:
                self._enqueue(task)
            else:
                task.fail(WorkerGone(cause))

    def _take_arrivals(self) -> None:
        for _ in range(len(self._arrivals)):
            self._enqueue(self._arrivals.popleft())

    def _oldest(self, worker_id: int | None = None) -> Task | None:
        """The next task to send to any worker, or that is pinned to one. It stays in its queue until `_sent`."""
        self._take_arrivals()
        queue = self._queues[worker_id]
        while queue:
            task = queue[0][1]
            if not task.done():
                if None not in self._broken and task.number not in self._broken:
                    return task
                self._refuse(task)
            self._sent(task)
        return None

    def _sent(self, task: Task) -> None:
        heapq.heappop(self._queues[task.worker])

    def _sound_shipments(self) -> list[Shipment]:
        return [shipment for shipment in self.shipments if shipment.number not in self._broken]

    def _refuse(self, task: Task) -> None:
        if (problem := self._broken.get(None) or self._broken.get(task.number)) is None:
            task.cancel()
        else:
            task.fail(WorkerError(problem))

    def _notice(self, task: Task, topic: str, detail: Any) -> None:
        """Act on what a worker has to say beside a task's result."""
        if topic == "retries":
            for _ in range(detail):
                events.count(topic)
        else:
            self._warn(task, topic, detail)

    def _warn(self, task: Task, topic: str, detail: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            task.warnings.append(_WARNINGS[topic].format(label=task.job.label, detail=detail))

    def _count_false_start(self, worker_id: int, shipment: Shipment | None, cause: str) -> None:
        """A worker died while it loaded `shipment`, or before. After too many in a row, that job or the pool fails."""
        self._false_starts[worker_id] += 1
        if (count := self._false_starts[worker_id]) < (_MAX_FAILED_RESTARTS if self._served else MAX_DEATHS):
            return
        self._false_starts.clear()
        doing = "starting" if shipment is None else f"setting up {shipment.job.label}"
        self._broken[None if shipment is None or shipment.is_initializer else shipment.number] = (
            f"Workers could not start: {count} in a row died while {doing} (last: {cause}).\n"
            "Look for their own message on standard error. SIGKILL usually means that memory ran out."
        )
