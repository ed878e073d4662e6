"""The connection over which ranks agree: the thread that talks to the others through a `Transport`.

During a pass, ranks make *exchanges*, one at a time, each of which gives the minimum of some integers. The pass is over
at the first exchange in which any rank says that it has left. So ranks that stop after different numbers of exchanges
still make the same collective calls, and the next pass finds none left over.
"""

from __future__ import annotations

import queue
import threading
from functools import partial
from typing import NamedTuple

from feedline.run.ranks.transport import Operation, Reduce, Transport

NEVER = 2**62
"""Stands for infinity in an exchange."""

_CLOSING_SECONDS = 1.0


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
    """Serves one call after another on a thread, which alone touches the transport."""

    def __init__(self, transport: Transport, name: str) -> None:
        self._transport, self._name = transport, f"feedline/{name}"
        self._reduce: Reduce | None = None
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
                self._reduce = None
                call.answers.put(Answer(error=error.with_traceback(None)))
        self._reduce = None

    def _talk(self, call: Call) -> None:
        exchange: Reduce = partial(self._first_exchange, call)
        while isinstance(request := call.requests.get(), list):
            left, *least = exchange([NEVER, *request], "MIN")
            exchange = self._reduce or exchange
            if left != NEVER:
                call.answers.put(Answer(left=left))
                request = call.requests.get()
                break
            call.answers.put(Answer(least))
        else:
            exchange([self._transport.rank, *[NEVER] * call.width], "MIN")
        assert isinstance(request, int) and self._reduce is not None
        call.answers.put(Answer(total=self._reduce([request], "SUM")[0]))

    def _first_exchange(self, call: Call, values: list[int], operation: Operation) -> list[int]:
        if self._reduce is not None:
            try:
                return self._reduce(values, operation)
            except RuntimeError:
                # Another rank has closed its loader since the last pass, and now waits on a new channel.
                self._reduce = None
        self._reduce = self._transport.connect(self._name, lambda: call.left)
        return self._reduce(values, operation)
