"""The ticket that all pools hand out."""

import os
import threading
from typing import Any

from feedline.core.errors import WorkerError
from feedline.workers.pool import Cancelled, Job

_CANCELLED = (False, None)


class Promise:
    """A result that is settled once.

    Settling and cancelling take no lock, because finalizers and signal handlers cancel tickets at any moment.
    """

    __slots__ = ("_gate", "_outcomes", "_pid", "cancelled", "job", "nbytes", "payload", "seconds")

    def __init__(self, job: Job, payload: Any, pid: int) -> None:
        self.job = job
        self.payload = payload
        self.seconds = 0.0
        self.nbytes = 0
        self.cancelled = False
        self._pid = pid
        self._outcomes: list[tuple[bool, Any]] = []
        self._gate = threading.Lock()
        self._gate.acquire()

    def done(self) -> bool:
        return bool(self._outcomes)

    def result(self) -> Any:
        if not self._outcomes:
            if self._pid != os.getpid():
                raise WorkerError(
                    f"{self.job.label} was under way when this process was forked, and its workers stayed with the "
                    "parent.\nStart a new pass in this process."
                )
            self._gate.acquire()
            self._open_gate()
        succeeded, value = self._outcomes[0]
        if self.cancelled:
            raise Cancelled(f"{self.job.label} was cancelled.")
        if succeeded:
            return value
        raise value

    def cancel(self) -> None:
        self.cancelled = True
        self._settle(_CANCELLED)

    def succeed(self, value: Any) -> None:
        self._settle((True, value))

    def fail(self, error: BaseException) -> None:
        self._settle((False, error))

    def _settle(self, outcome: tuple[bool, Any]) -> None:
        self._outcomes.append(outcome)
        self.payload = None
        if self.cancelled:
            self._outcomes[:] = [_CANCELLED]
        self._open_gate()

    def _open_gate(self) -> None:
        """It may be open already: a ticket can be settled twice, as when it fails and is then cancelled."""
        try:  # noqa: SIM105 - suppress() would cost more than the rest of the hand-over
            self._gate.release()
        except RuntimeError:
            pass
