"""What each kind of server has to offer: one request at a time, with no retries of its own."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

CHUNK = 1 << 20

File = tuple[str, int | None]
"""A URL, and its size if the server tells it."""


class Info(NamedTuple):
    """What a server says of an object. `None` is unknown."""

    size: int | None = None
    tag: str | None = None
    modified: str | None = None
    is_folder: bool = False
    decoded: bool = False
    """It is stored compressed and served unpacked, so `size` and ranges count other bytes than those that are read."""


class Response(NamedTuple):
    """An object's bytes from `start` to `stop` or the end. If the server ignored the range, `start` is 0."""

    info: Info
    start: int
    chunks: Iterator[bytes]
    stop: int | None = None


class Child(NamedTuple):
    name: str
    url: str
    info: Info


class Cancelled(Exception):
    """Nobody wants the result any more."""


class Cancellation:
    """Lets one thread break off the waits of another."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._lock = threading.RLock()  # A signal handler may cancel the thread that it has interrupted.
        self._interrupts: list[Callable[[], object]] = []

    def cancel(self) -> None:
        with self._lock:
            self._event.set()
            for interrupt in self._interrupts:
                interrupt()

    def check(self) -> None:
        if self._event.is_set():
            raise Cancelled

    def sleep(self, seconds: float) -> None:
        if self._event.wait(seconds):
            raise Cancelled

    @contextmanager
    def through(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Within the block, cancelling calls `interrupt`."""
        with self._lock:
            self.check()
            self._interrupts.append(interrupt)
        try:
            yield
        finally:
            with self._lock:
                self._interrupts.remove(interrupt)


class Endpoint(ABC):
    """One URL on one kind of server. A request that fails raises `Fault`."""

    may_decode = False
    """Whether an object can be `Info.decoded`, so that a listed size cannot be trusted before the first reply."""

    @abstractmethod
    def stat(self, cancellation: Cancellation) -> Info: ...

    @abstractmethod
    def children(self, cancellation: Cancellation) -> list[Child]:
        """List this folder, one level deep."""

    def sizes(self, names: Collection[str], cancellation: Cancellation) -> dict[str, int]:
        """Return the sizes of those files in this folder that it can tell more cheaply than by asking for each."""
        return {}

    @abstractmethod
    def get(self, offset: int, stop: int | None, cancellation: Cancellation) -> AbstractContextManager[Response]:
        """Ask for the bytes from `offset` to `stop`, or to the end."""


def range_header(offset: int, stop: int | None) -> str:
    return f"bytes={offset}-{'' if stop is None else stop - 1}"
