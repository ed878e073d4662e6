"""What every pool offers: it takes payloads for a job, and answers each with a ticket."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

#: How often an item may kill its worker before it is given up.
MAX_DEATHS = 3

#: A beacon's value until the job's function writes to it.
UNSET = (-1, -1, -1)

#: The step that a job writes to its beacon while it does work of its own, which `timeout` does not cover.
UNTIMED = -2


class Job:
    """A function `fn(payload, beacon)` that each worker receives once. Jobs are compared by identity.

    Before each call of user code, `fn` writes the element's index in the payload, the step and the item's number to
    `beacon[0]`, `[1]` and `[2]`. That is how a pool tells progress from a hang, and finds the item behind a crash.

    If `fn` has a `prepare()` method, each worker calls it before its first payload, outside the timeout. A true
    `fn.seeds_globals` silences the warning about global random generators. `parts` are the `(stage label, object)`
    pairs inside `fn`, so that an error can name the stage that cannot be sent. `takes_results` says that its
    payloads hold results of the same pool, whose arrays are then worth forwarding.
    """

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        label: str,
        parts: Sequence[tuple[str, object]] = (),
        takes_results: bool = False,
    ) -> None:
        self.fn = fn
        self.label = label
        self.parts = tuple(parts)
        self.takes_results = takes_results

    def __repr__(self) -> str:
        return f"Job({self.label})"


def prepare(fn: object) -> None:
    """Let a job's function do its one-off work."""
    if (method := getattr(fn, "prepare", None)) is not None:
        method()


class Lost(Exception):
    """A payload has no result. `element` is `None` when no single element is known to be the cause."""

    def __init__(
        self,
        element: int | None,
        step: int,
        number: int,
        reason: str,
        timed_out: bool = False,
        unsendable: bool = False,
    ) -> None:
        super().__init__(element, step, number, reason, timed_out, unsendable)
        self.element = element
        self.step = step
        self.number = number
        self.reason = reason
        self.timed_out = timed_out
        self.unsendable = unsendable

    def __str__(self) -> str:
        return self.reason

    @classmethod
    def at(cls, beacon: Sequence[int], reason: str, *, timed_out: bool = False) -> Lost:
        element, step, number = beacon
        return cls(None if element < 0 else element, step, number, reason, timed_out)

    @classmethod
    def in_transit(cls, what: str, error: BaseException) -> Lost:
        return cls(None, -1, -1, f"{what} ({type(error).__name__}: {error})", unsendable=True)


class WorkerGone(Exception):
    """The one worker that could run a payload has died. `place` is its beacon, if it was at work on this payload."""

    def __init__(self, cause: str, place: tuple[int, ...] | None = None) -> None:
        super().__init__(cause, place)
        self.cause = cause
        self.place = place


class Cancelled(Exception):
    """The ticket was cancelled, or its pool was closed."""


class Ticket(Protocol):
    """The claim to one payload's result.

    After `result()`, `seconds` is the time inside `fn`, and `nbytes` the larger of payload and result (0 if unknown).
    """

    seconds: float
    nbytes: int

    def done(self) -> bool: ...

    def result(self) -> Any:
        """Wait for the result. Raises `Lost`, `Cancelled`, `WorkerError`, or what `fn` or its `prepare()` raised."""

    def cancel(self) -> None:
        """Give the result up, from any thread. A waiting `result()` raises `Cancelled` at once."""


class Pool(Protocol):
    """Workers that serve payloads first in, first out. Payloads and results are pickled if `remote`."""

    size: int
    restarts: int
    remote: bool
    handover: float
    """Roughly the seconds that one payload costs the caller, whatever its size. 0 if that is too little to plan for."""

    def start(self, jobs: Sequence[Job]) -> None:
        """Serialise `jobs` now, so that errors come early, without waiting for workers. More jobs may follow."""

    def submit(self, job: Job, payload: Any) -> Ticket:
        """Queue a payload, from any thread, without blocking."""

    def resize(self, size: int) -> None: ...

    def close(self) -> None:
        """Cancel what is pending and end the workers. It is quick, and may be called again."""


@runtime_checkable
class PoolSpec(Protocol):
    """A recipe for a pool, as `Loader(workers=)` takes it.

    One that makes a `RemotePool` may have a method `_divide(lanes) -> Division | None`, to have it run whole lanes.
    """

    def create(self, timeout: float | None) -> Pool: ...


class Division(NamedTuple):
    """How a loader's workers are shared out among the lanes of its rank."""

    hosts: PoolSpec
    """The workers that run whole lanes."""
    helpers: PoolSpec
    """The pool that each of those starts for its slow functions."""
    helpers_each: int
    """The size of that pool. One of a single worker would gain nothing, and is not started."""
    exclusive: bool = False
    """They reserve what the loader's pool would, so a cluster may have no room for that pool beside them."""
