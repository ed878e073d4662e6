"""The connection over which ranks agree: a gloo group of our own, apart from the trainer's collectives.

During a pass, ranks make *exchanges*, one at a time, each of which gives the minimum of some integers. The pass is over
at the first exchange in which any rank says that it has left. So ranks that stop after different numbers of exchanges
still make the same collective calls, and the next pass finds none left over.
"""

from __future__ import annotations

import importlib
import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

NEVER = 2**62
"""Stands for infinity in an exchange."""

# Waiting is timed where the consumer waits. An exchange may rightly stay open while every rank validates for hours.
_PATIENCE = timedelta(days=365)
_CONNECTING = timedelta(minutes=10)
_CLOSING_SECONDS = 1.0

_connecting = threading.Lock()
"""Keeps a rank from being counted twice at a rendezvous."""


class Answer(NamedTuple):
    least: list[int] | None = None
    left: int | None = None
    """A rank that has left the pass."""
    total: int | None = None
    """After the pass, the sum of what the ranks left with."""
    error: Exception | None = None


class Call:
    """One pass's use of a channel. Each `ask`, and then `leave`, puts one `Answer` into `answers`."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self.requests: queue.SimpleQueue[list[int] | int] = queue.SimpleQueue()
        self.left = False

    def ask(self, values: list[int]) -> None:
        self.requests.put(values)

    def leave(self, tally: int = 0) -> None:
        """Never blocks, so it is safe in a signal handler or a finaliser."""
        if not self.left:
            self.left = True
            self.requests.put(tally)


class RankChannel:
    """Serves one call after another on a thread, which alone touches gloo.

    The thread polls. One that waited inside gloo would abort the process if it woke while Python was exiting, and
    dropping a group with an exchange open would block until the other ranks answered.
    """

    def __init__(self, group: Any, name: str) -> None:
        self._store, self._rank, self._size = group.get_group_store(), group.rank(), group.size()
        self._name = f"feedline/{name}"
        self._gloo: Any = None
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._latest: Call | None = None
        self._thread = threading.Thread(target=self._serve, name="feedline agreement", daemon=True)
        self._thread.start()

    def call(self, width: int) -> Call:
        self._latest = Call(width)
        self._calls.put(self._latest)
        return self._latest

    def close(self) -> None:
        if self._latest is not None:
            self._latest.leave()
        self._calls.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(_CLOSING_SECONDS)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            try:
                self._talk(call)
            except Exception as error:
                self._gloo = None
                call.answers.put(Answer(error=error.with_traceback(None)))
        self._gloo = None

    def _talk(self, call: Call) -> None:
        exchange: Callable[[list[int]], list[int]] = partial(self._first_exchange, call)
        while isinstance(request := call.requests.get(), list):
            left, *least = exchange([NEVER, *request])
            exchange = self._reduce
            if left != NEVER:
                call.answers.put(Answer(left=left))
                request = call.requests.get()
                break
            call.answers.put(Answer(least))
        else:
            exchange([self._rank, *[NEVER] * call.width])
        assert isinstance(request, int)
        call.answers.put(Answer(total=self._reduce([request], "SUM")[0]))

    def _first_exchange(self, call: Call, values: list[int]) -> list[int]:
        if self._gloo is not None:
            try:
                return self._reduce(values)
            except RuntimeError:
                # Another rank has closed its loader since the last pass, and now waits on a new channel.
                self._gloo = None
        with _connecting:
            self._connect(call)
        return self._reduce(values)

    def _connect(self, call: Call) -> None:
        dist: Any = importlib.import_module("torch.distributed")

        # Connecting takes all the ranks, so they have all done it equally often, whatever each has tried alone.
        store, connections = self._store, f"{self._name}/connections of {self._rank}"
        name = f"{self._name}/{store.add(connections, 0)}"
        arrivals = f"{name}/arrivals"
        store.add(arrivals, 1)
        # gloo's own rendezvous could not be given up, and would keep the trainer from using the store meanwhile.
        _poll(lambda: call.left or store.add(arrivals, 0) >= self._size, 0.1)
        if store.add(arrivals, 0) < self._size:
            if store.add(arrivals, -1) < self._size - 1:
                raise ConnectionError("The pass ended before all the ranks had come.")
            store.add(arrivals, 1)
        store.add(connections, 1)
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore(name, store), self._rank, self._size, _CONNECTING)

    def _reduce(self, values: list[int], operation: str = "MIN") -> list[int]:
        import torch
        import torch.distributed as dist

        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = getattr(dist.ReduceOp, operation), _PATIENCE
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        work = self._gloo.allreduce([tensor], options)
        _poll(work.is_completed, 0.02)
        work.wait()
        return tensor.tolist()


def _poll(done: Callable[[], bool], longest_pause: float) -> None:
    pause = 0.0005
    while not done():
        time.sleep(pause)
        pause = min(2 * pause, longest_pause)
