"""The thread that feeds Ray actors, watches them, and replaces those that are lost."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from feedline.core.extras import require
from feedline.ray.actors import ActorResult, BeaconStore, Worker, as_array
from feedline.workers.dispatch import ABANDONED_SECONDS, DEPTH, Dispatcher, Shipment, Task
from feedline.workers.pickling import unpack
from feedline.workers.pool import UNSET, WorkerGone
from feedline.workers.stalls import StallClock, look_interval

_RECALL_SECONDS = 10
_ROOM_SECONDS = 10.0
"""How long a pinned task waits for its actor to start while other actors are running."""


class _Actor:
    def __init__(self, worker_id: int, handle: Any, timeout: float | None) -> None:
        self.worker_id = worker_id
        self.handle = handle
        self.started = False
        self.loading: Shipment | None = None
        self.jobs: set[int] = set()
        self.classes: set[bytes] = set()
        self.tasks: dict[int, Task] = {}
        self.clock = None if timeout is None else StallClock(timeout)
        self.abandoned_clock, self.unstarted_clock = StallClock(ABANDONED_SECONDS), StallClock(_ROOM_SECONDS)
        self.asked = False
        self.seen: tuple[int, tuple[int, ...]] | None = None


class RayDispatcher(Dispatcher):
    """Sends tasks to actors, and sends them again when an actor is lost.

    A lost actor cannot say which item it was at. So each of its tasks becomes a suspect, which runs again alone and
    copies its beacon to a `BeaconStore`. If that actor is lost too, the store names the item.
    """

    def __init__(
        self,
        size: int,
        shipments: list[Shipment],
        on_restart: Callable[[], None],
        timeout: float | None,
        startup_timeout: float,
        options: dict[str, Any],
        first_options: dict[str, Any],
    ) -> None:
        super().__init__(size, shipments, on_restart)
        self._ray = require("ray", "ray", "RayWorkers")
        self._timeout = timeout
        self._startup_timeout = startup_timeout
        self._options = options
        self._first_class, self._actor_class = (
            self._ray.remote(concurrency_groups={"watch": 1}, **each)(Worker) for each in (first_options, options)
        )
        self._events: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._actors: dict[int, _Actor] = {}
        self._stored: dict[int, Any] = {}
        self._beacon_store: Any = None
        self._last_had_actor = self._looked = time.monotonic()

    def wake(self) -> None:
        self._events.put(None)

    def usable_workers(self) -> list[int]:
        return [actor.worker_id for actor in list(self._actors.values()) if actor.started]

    def _serve(self) -> None:
        while not self._stopping:
            # Any call would otherwise start a new local cluster.
            if not self._ray.is_initialized():
                raise RuntimeError("Ray was shut down. Close the loader first.")
            self._adjust_actors()
            self._dispatch()
            self._inspect()
            busy = any(self._queues.values()) or any(actor.tasks for actor in self._actors.values())
            with contextlib.suppress(Empty):
                event = self._events.get(timeout=look_interval(self._timeout) if busy else None)
                if event is not None and self._ray.is_initialized():
                    event()
                del event

    def _expect(self, actor: _Actor, reference: Any, handle: Callable[[Any], None]) -> None:
        """Have this thread handle an actor's answer, or its loss."""

        def arrived(future: Future[Any]) -> None:
            if self._actors.get(actor.worker_id) is not actor:
                return
            if (error := future.exception()) is None:
                handle(future.result())
            else:
                self._lose(actor, error)

        reference.future().add_done_callback(lambda future: self._events.put(lambda: arrived(future)))

    def _adjust_actors(self) -> None:
        for actor in list(self._actors.values()):
            if actor.worker_id >= self.size and not actor.tasks:
                self._remove(actor)
            elif actor.started and actor.loading is None:
                self._load_next(actor)
        for worker_id in range(self.size):
            if worker_id not in self._actors and None not in self._broken:
                handle = (self._actor_class if worker_id else self._first_class).remote()
                actor = self._actors[worker_id] = _Actor(worker_id, handle, self._timeout)
                self._ask(actor)

    def _load_next(self, actor: _Actor) -> None:
        shipment = next((each for each in self._sound_shipments() if each.number not in actor.jobs), None)
        if shipment is None:
            del self._false_starts[actor.worker_id]
            return

        def loaded(_: None) -> None:
            actor.jobs.add(shipment.number)
            actor.loading = None

        if shipment.number not in self._stored:  # once for the cluster, however many actors there are
            self._stored[shipment.number] = self._ray.put(shipment.data)
        actor.loading = shipment
        self._expect(actor, actor.handle.load.remote(shipment.number, self._stored[shipment.number]), loaded)

    def _dispatch(self) -> None:
        for worker_id in (*range(self.size), None):
            while (task := self._oldest(worker_id)) is not None:
                able = [actor for actor in self._actors.values() if self._has_room(actor, task)]
                if not able:
                    break
                self._give(min(able, key=lambda actor: len(actor.tasks)), task)

    def _give(self, actor: _Actor, task: Task) -> None:
        self._sent(task)
        if (parcel := task.payload) is None:
            return
        # Ray may reorder calls, so definitions go with each task until one that carried them is answered.
        classes = {token: data for token, data in task.classes.items() if token not in actor.classes}
        store = self._get_beacon_store() if task.suspect else None
        reply = actor.handle.run.remote(task.order, task.number, as_array(parcel.tobytes()), classes, store)
        actor.tasks[task.order] = task
        self._expect(actor, reply, functools.partial(self._answer, actor, task.order))

    def _has_room(self, actor: _Actor, task: Task) -> bool:
        if task.worker not in (None, actor.worker_id):
            return False
        # Pinned tasks have to run in order, which Ray promises only if they are sent one at a time.
        alone = any(each.suspect or each.worker is not None for each in (task, *actor.tasks.values()))
        ready = actor.worker_id < self.size and actor.loading is None and task.number in actor.jobs
        return ready and len(actor.tasks) < (1 if alone else DEPTH)

    def _get_beacon_store(self) -> Any:
        if self._beacon_store is None:
            environment = self._options.get("runtime_env")
            self._beacon_store = self._ray.remote(num_cpus=0, max_restarts=-1, runtime_env=environment)(
                BeaconStore
            ).remote()
        return self._beacon_store

    def _answer(self, actor: _Actor, order: int, reply: ActorResult) -> None:
        task = actor.tasks.pop(order)
        self._served = True
        actor.classes.update(task.classes)
        for notice in reply.notices:
            self._notice(task, *notice)
        data = memoryview(reply.data)
        task.answer(reply.succeeded, lambda: unpack(data, copy=True), reply.seconds, len(data))

    def _ask(self, actor: _Actor) -> None:
        def answered(seen: tuple[int, tuple[int, ...]] | None) -> None:
            actor.started, actor.asked, actor.seen = True, False, seen

        actor.asked = True
        self._expect(actor, actor.handle.look.options(concurrency_group="watch").remote(), answered)

    def _inspect(self) -> None:
        now = time.monotonic()
        if not any(self._queues.values()) or any(actor.started for actor in self._actors.values()):
            self._last_had_actor = now
        elif now - self._last_had_actor > self._startup_timeout:
            raise TimeoutError(
                f"Ray found no room for an actor with {self._options} in {self._startup_timeout:g} s.\n"
                "Ask for fewer resources, add nodes, or raise startup_timeout. In a placement group, as in Tune, "
                'reserve room for the actors or pass scheduling_strategy="DEFAULT".'
            )
        if now - self._looked >= look_interval(self._timeout):
            self._looked = now
            for actor in list(self._actors.values()):
                self._check_pinned(actor)
                if actor.tasks and actor.loading is None and self._actors.get(actor.worker_id) is actor:
                    self._check_progress(actor)

    def _check_pinned(self, actor: _Actor) -> None:
        """Keep pinned tasks from waiting for an actor that the cluster has no room for, or that is stuck."""
        waiting = self._oldest(actor.worker_id)
        if actor.unstarted_clock.lasts((not actor.started and bool(self.usable_workers())) or None) and waiting:
            waiting.fail(WorkerGone("found no room on the cluster"))
        cancelled = (task for task in actor.tasks.values() if task.cancelled and task.worker is not None)
        if actor.abandoned_clock.lasts(next(cancelled, None)):
            self._retry(actor.tasks.values(), "was busy with a pass that had been closed")
            self._remove(actor)

    def _check_progress(self, actor: _Actor) -> None:
        if actor.clock is None:
            return
        # An actor that does not answer is stuck with the GIL held, or cut off: no better than one that stands still.
        order, beacon = (next(iter(actor.tasks)), UNSET) if actor.asked else actor.seen or (None, UNSET)
        if actor.asked and actor.seen is not None and actor.seen[0] in actor.tasks:
            order, beacon = actor.seen
        lost = actor.clock.look(order, beacon)
        if lost is not None and order in actor.tasks:
            if actor.asked:
                lost.element = None  # it may have moved on since its last answer
            actor.tasks[order].fail(lost)
            self._replace(actor, "timed out")
        elif not actor.asked:
            self._ask(actor)

    def _lose(self, actor: _Actor, error: BaseException) -> None:
        if not actor.tasks and (not actor.started or actor.loading is not None):
            self._count_false_start(actor.worker_id, actor.loading, str(error).strip().rpartition("\n")[2])
        for order, task in actor.tasks.items():
            if task.suspect:
                task.blame(self._last_beacon(order), type(error).__name__, unplaced=1)
            task.suspect = True
        self._replace(actor, type(error).__name__)

    def _last_beacon(self, order: int) -> tuple[int, ...]:
        with contextlib.suppress(self._ray.exceptions.RayError):
            return tuple(self._ray.get(self._beacon_store.recall.remote(order), timeout=_RECALL_SECONDS))
        return UNSET

    def _replace(self, actor: _Actor, cause: str) -> None:
        self._on_restart()
        self._retry(actor.tasks.values(), cause)
        self._remove(actor)
        self.wake()

    def _remove(self, actor: _Actor) -> None:
        del self._actors[actor.worker_id]
        self._kill(actor.handle)

    def _kill(self, handle: Any) -> None:
        if handle is not None and self._ray.is_initialized():
            with contextlib.suppress(Exception):  # the cluster may be gone, and the actor with it
                self._ray.kill(handle)

    def _shut_down(self) -> None:
        for actor in list(self._actors.values()):
            for task in actor.tasks.values():
                self._refuse(task)
            self._remove(actor)
        self._kill(self._beacon_store)
        self._stored.clear()
