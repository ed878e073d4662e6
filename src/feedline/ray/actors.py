"""What runs on the cluster. The classes are plain; the dispatcher makes actors of them."""

from __future__ import annotations

from typing import Any, NamedTuple

from feedline.core.extras import require
from feedline.workers.pickling import unpack
from feedline.workers.pool import UNSET
from feedline.workers.serving import Server
from feedline.workers.shipping import unpack_job


class ActorResult(NamedTuple):
    succeeded: bool
    data: Any
    seconds: float
    notices: list[tuple[str, Any]]


def as_array(data: bytes | bytearray) -> Any:
    """Ray moves a NumPy array without pickling it again."""
    import numpy as np

    return np.frombuffer(data, np.uint8)


class BeaconStore:
    """An actor that keeps the beacons of tasks that may be killing their workers, whose own memory dies with them."""

    def __init__(self) -> None:
        self._beacons: dict[int, tuple[int, ...]] = {}

    def note(self, order: int, beacon: tuple[int, ...]) -> None:
        self._beacons[order] = beacon

    def recall(self, order: int) -> tuple[int, ...]:
        return self._beacons.pop(order, UNSET)


class _StoredBeacon(list[int]):
    def __init__(self, store: Any, order: int) -> None:
        super().__init__(UNSET)
        self._beacon_store = store
        self._order = order
        self._ray = require("ray", "ray", "RayWorkers")

    def __setitem__(self, index: Any, value: Any) -> None:
        if self[index] == value:
            return
        super().__setitem__(index, value)
        if self._beacon_store is not None:
            try:
                self._ray.get(self._beacon_store.note.remote(self._order, tuple(self)))
            except self._ray.exceptions.RayError:  # the task can go on without
                self._beacon_store = None


class Worker:
    """Runs tasks one at a time. `look` is answered by a second thread."""

    def __init__(self) -> None:
        self._timed = [0]
        self._notices: list[tuple[str, Any]] = []
        self._server = Server(self._timed, lambda *notice: self._notices.append(notice))
        self._running: tuple[int, list[int]] | None = None
        self._defined: set[bytes] = set()

    def load(self, number: int, data: bytes) -> None:
        self._server.load(number, lambda: unpack_job(data))

    def run(self, order: int, number: int, payload: Any, classes: dict[bytes, bytes], store: Any) -> ActorResult:
        for token in classes.keys() - self._defined:
            self._server.define(classes[token])
            self._defined.add(token)
        beacon = list(UNSET) if store is None else _StoredBeacon(store, order)
        self._running = order, beacon
        succeeded, parcel, seconds = self._server.run(number, lambda: unpack(memoryview(payload), copy=True), beacon)
        notices, self._notices = self._notices, []
        return ActorResult(succeeded, as_array(parcel.tobytes()), seconds, notices)

    def look(self) -> tuple[int, tuple[int, ...]] | None:
        """The task whose function is running, and its beacon."""
        running = self._running
        return (running[0], tuple(running[1])) if running is not None and self._timed[0] else None
