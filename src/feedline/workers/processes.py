"""A pool of worker processes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from feedline.core import checks
from feedline.core.errors import WorkerError
from feedline.workers.dispatch import Shipment
from feedline.workers.pool import Job
from feedline.workers.remote import RemotePool

if TYPE_CHECKING:
    from feedline.workers.supervisor import Supervisor

START_METHODS = ("spawn", "fork")


class ProcessPool(RemotePool):
    """`size` persistent processes. One that dies is replaced, and its payloads are sent again.

    "spawn" starts fresh interpreters, which never import `__main__`, and pickles each job once. "fork" copies this
    process, so jobs need not be picklable. `initializer(worker_id, size)` runs in each new worker. A worker whose
    beacon stands still for `timeout` seconds is killed.
    """

    _dispatcher: Supervisor | None

    def __init__(
        self,
        size: int,
        timeout: float | None = None,
        start_method: str = "spawn",
        initializer: Callable[[int, int], object] | None = None,
    ) -> None:
        if os.name != "posix":
            raise WorkerError(
                "Worker processes need Linux, macOS or another POSIX system.\nUse workers=0 with threadpool_map()."
            )
        super().__init__(
            size,
            None if initializer is None else Job(initializer, "The workers' initializer"),
            inherits=checks.one_of("start_method", start_method, START_METHODS) == "fork",
        )
        self._timeout = timeout

    def _new_dispatcher(self, shipments: list[Shipment], on_restart: Callable[[], None]) -> Supervisor:
        from feedline.workers.supervisor import Supervisor

        return Supervisor(self.size, shipments, on_restart, self._timeout, self._inherits)

    def start(self, jobs: Sequence[Job]) -> None:
        super().start(jobs)
        if self._inherits and self._dispatcher is not None:
            self._dispatcher.wait_for_launch()

    def bytes_spared(self, value: object) -> int:
        """The bytes that this process need not copy if a worker rearranges a value, less those that it then has to.

        Arrays that came from these workers are forwarded. All else is copied on the way out and on the way back.
        """
        from feedline.workers.pickling import Parcel

        try:
            parcel = Parcel(value, reply=False)
        except Exception:
            return 0
        segments = self._dispatcher and self._dispatcher.segments
        forwarded = sum(array.nbytes for array in parcel.arrays if segments and segments.find(array))
        return int(forwarded - 2 * (parcel.nbytes - forwarded))
