"""Ray actors as a loader's workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from feedline.core import checks
from feedline.core.errors import WorkerError
from feedline.core.extras import require
from feedline.workers.dispatch import Dispatcher, Shipment
from feedline.workers.pool import Pool
from feedline.workers.remote import RemotePool

_OWN_OPTIONS = ("max_restarts", "max_task_retries", "max_concurrency", "concurrency_groups", "lifetime", "name")


class RayWorkers:
    """`size` Ray actors, for `Loader(pipe, workers=RayWorkers(size))`. Call `ray.init()` before iterating.

    The stream and the state are the same as with local workers or none. An actor that is lost is replaced, and its
    items are sent again. Actors join as the cluster finds room for them; if it has room for none for `startup_timeout`
    seconds, the loader raises `WorkerError`. `actor_options` are Ray's own, such as `num_cpus` (1 by default),
    `resources` and `runtime_env`.

    >>> RayWorkers(8, num_cpus=2)
    RayWorkers(8, num_cpus=2)
    """

    runs_lanes = True

    def __init__(self, size: int, *, startup_timeout: float = 600, **actor_options: Any) -> None:
        self.size = checks.positive("size", size)
        self._startup_timeout = checks.seconds("startup_timeout", startup_timeout)
        for name in _OWN_OPTIONS:
            if name in actor_options:
                raise ValueError(f"RayWorkers does not take {name}, since it starts and replaces its actors itself.")
        self._options = actor_options

    def create(self, timeout: float | None) -> Pool:
        """Make the pool. `Loader` calls this."""
        if not require("ray", "ray", "RayWorkers").is_initialized():
            raise WorkerError("RayWorkers needs a Ray cluster.\nCall ray.init() first, to start one or to join one.")
        return _RayPool(self.size, timeout, self._startup_timeout, {"num_cpus": 1, **self._options})

    def __repr__(self) -> str:
        return f"RayWorkers({self.size}{''.join(f', {name}={value!r}' for name, value in self._options.items())})"


class _RayPool(RemotePool):
    handover = 1e-3
    same_machine = False

    def __init__(self, size: int, timeout: float | None, startup_timeout: float, options: dict[str, Any]) -> None:
        super().__init__(size)
        self._settings = timeout, startup_timeout, options

    def _new_dispatcher(self, shipments: list[Shipment], on_restart: Callable[[], None]) -> Dispatcher:
        from feedline.ray.dispatcher import RayDispatcher

        return RayDispatcher(self.size, shipments, on_restart, *self._settings)
