"""Agreeing between JAX processes, through the key-value store of the job's coordination service.

A collective on the devices would have to be ordered with the trainer's own. The store is apart from them, and exists
wherever `jax.distributed.initialize()` has been called. Rank 0 collects each exchange and posts its result.
"""

from __future__ import annotations

import contextlib
import json
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from feedline.core import seeds
from feedline.core.errors import FeedlineError
from feedline.run.ranks.transport import Operation, Reduce, Transport, poll

_connections: Counter[str] = Counter()
"""By name, how many connections this process has made."""
_connecting = threading.Lock()


def _client() -> Any:
    # JAX has no public way to the store. Orbax reaches it here too.
    from jax._src.distributed import global_state

    if global_state.client is None:
        raise FeedlineError(
            "This pipe's length is not known, so the JAX processes have to agree on where the epoch ends.\n"
            "Call jax.distributed.initialize() first."
        )
    return global_state.client


def _entries(client: Any, folder: str) -> dict[str, Any]:
    return {key.rpartition("/")[2]: json.loads(value) for key, value in client.key_value_dir_get(folder)}


def _post(client: Any, key: str, value: Any) -> None:
    client.key_value_set(key, json.dumps(value), allow_overwrite=True)


class StoreTransport(Transport):
    def __init__(self, processes: Sequence[int], rank: int) -> None:
        """`processes` has the JAX process of each rank."""
        self.rank, self.size = rank, len(processes)
        self._prefix = f"feedline/{seeds.key(*processes):x}"

    def connect(self, name: str, given_up: Callable[[], bool]) -> Reduce:
        client, name = _client(), f"{self._prefix}/{name}"
        with _connecting:
            while True:
                folder = f"{name}/{_connections[name]}"
                joined = self._meet(client, folder, given_up)
                _connections[name] += 1
                connection = _Connection(client, folder, self.rank, self.size)
                if joined:
                    return connection.reduce
                # The others counted an attempt of ours just as it was given up. Dropping it tells them so.
                del connection

    def _meet(self, client: Any, folder: str, given_up: Callable[[], bool]) -> bool:
        """Wait until all ranks have come, and return whether it was this attempt that rank 0 saw."""
        attempt, own = uuid.uuid4().hex, f"{folder}/waiting/{self.rank}"
        _post(client, own, attempt)

        def met() -> dict[str, Any]:
            if self.rank == 0 and len(waiting := _entries(client, f"{folder}/waiting")) == self.size:
                _post(client, f"{folder}/met/all", waiting)
            return _entries(client, f"{folder}/met")

        poll(lambda: bool(met()) or given_up(), 0.1)
        found = met()
        client.key_value_delete(own)
        if not found:
            raise ConnectionError("The pass ended before all the ranks had come.")
        return bool(found["all"][str(self.rank)] == attempt)


class _Connection:
    def __init__(self, client: Any, folder: str, rank: int, size: int) -> None:
        self._client, self._folder, self._rank, self._size = client, folder, rank, size
        self._exchanges = 0
        # At exit the service may be gone, and it tells the others itself when a process ends.
        weakref.finalize(self, _leave, client, f"{folder}/left/{rank}").atexit = False

    def reduce(self, values: list[int], operation: Operation) -> list[int]:
        client, step = self._client, f"{self._folder}/steps/{self._exchanges}"
        _post(client, f"{step}/given/{self._rank}", values)
        if self._rank:
            result: list[int] = self._wait(f"{step}/result", 1)[0]
        else:
            combine: Any = min if operation == "MIN" else sum
            result = [combine(column) for column in zip(*self._wait(f"{step}/given", self._size), strict=True)]
            _post(client, f"{step}/result/all", result)
            # Every rank has come to this exchange, so all have read the one before.
            client.key_value_delete(f"{self._folder}/steps/{self._exchanges - 1}/")
        self._exchanges += 1
        return result

    def _wait(self, folder: str, count: int) -> list[Any]:
        found: dict[str, Any] = {}

        def complete() -> bool:
            # In this order, since a rank posts all that it has to say before it leaves.
            left = _entries(self._client, f"{self._folder}/left")
            found.update(_entries(self._client, folder))
            awaited = {"0"} if self._rank else left.keys() - found.keys()
            if len(found) < count and (gone := awaited & left.keys()):
                raise RuntimeError(f"Rank {min(gone)} has left.")
            return len(found) == count

        poll(complete, 0.05)
        return list(found.values())


def _leave(client: Any, key: str) -> None:
    with contextlib.suppress(RuntimeError):  # The service has shut down, so nobody is waiting.
        _post(client, key, True)
