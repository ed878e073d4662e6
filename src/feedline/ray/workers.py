"""Ray actors as a loader's workers."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from feedline.core import checks
from feedline.core.errors import WorkerError
from feedline.core.extras import require
from feedline.workers.dispatch import Dispatcher, Shipment
from feedline.workers.placement import TOLERATED_IMBALANCE
from feedline.workers.pool import Division, Pool
from feedline.workers.remote import RemotePool

_OWN_OPTIONS = ("max_restarts", "max_task_retries", "max_concurrency", "concurrency_groups", "lifetime", "name")
_ACCELERATORS = ("TPU", "neuron_cores", "HPU", "NPU", "RBLN", "FURIOSA", "MBLT", "MLU", "TTNPU")
"""The resources for which Ray gives an actor devices of its own, as it does for GPUs."""


class RayWorkers:
    """`size` Ray actors, for `Loader(pipe, workers=RayWorkers(size))`. Call `ray.init()` before iterating.

    The stream and the state are the same as with local workers or none. The actors run whole lanes, and read the files
    themselves. One that is lost is replaced, and its work is done again. Actors join as the cluster finds room for
    them; if it has room for none for `startup_timeout` seconds, the loader raises `WorkerError`. `actor_options` are
    Ray's own, such as `num_cpus` (1 by default), `resources` and `runtime_env`.

    >>> RayWorkers(8, num_cpus=2)
    RayWorkers(8, num_cpus=2)
    """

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
        options = {"num_cpus": 1, **self._options}
        return _RayPool(self.size, timeout, self._startup_timeout, options, self._first_options() or options)

    def _first_options(self) -> dict[str, Any] | None:
        """Those of the first actor, if they are not the others'."""
        return None

    def _divide(self, lanes: int) -> Division | None:
        """The hosts and their helpers together reserve no more of the cluster than `size` actors would."""
        if lanes >= self.size:
            return Division(self, self, 0)
        if self._options.get("num_gpus") or any(map((self._options.get("resources") or {}).get, _ACCELERATORS)):
            return None  # A host and its first helper cannot share a device.
        # Lanes take turns, so a host with more lanes or fewer helpers than the others would hold them all up.
        even = (hosts for hosts in range(lanes, 0, -1) if lanes % hosts == 0)
        hosts = next(hosts for hosts in even if self.size % hosts <= TOLERATED_IMBALANCE * self.size)
        settings = {"startup_timeout": self._startup_timeout, **self._options}
        helpers = self.size // hosts
        return Division(RayWorkers(hosts, **settings), _Helpers(helpers, **settings), helpers, exclusive=True)

    def __repr__(self) -> str:
        return f"RayWorkers({self.size}{''.join(f', {name}={value!r}' for name, value in self._options.items())})"


class _Helpers(RayWorkers):
    """The actors that a host starts for its slow functions. Ray ends them with their host."""

    def _first_options(self) -> dict[str, Any]:
        """The host no longer calls the functions itself, so one helper runs beside it, on what it has reserved."""
        from ray import get_runtime_context
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(get_runtime_context().get_node_id(), soft=False)
        # Ray sets this variable from an actor's own CPUs. The rest of the host's environment is inherited.
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        return {"num_cpus": 0, "scheduling_strategy": here, "runtime_env": {"env_vars": threads}}


class _RayPool(RemotePool):
    handover = 1e-3
    same_machine = False

    def __init__(
        self,
        size: int,
        timeout: float | None,
        startup_timeout: float,
        options: dict[str, Any],
        first_options: dict[str, Any],
    ) -> None:
        super().__init__(size)
        self._settings = timeout, startup_timeout, options, first_options

    def _new_dispatcher(self, shipments: list[Shipment], on_restart: Callable[[], None]) -> Dispatcher:
        from feedline.ray.dispatcher import RayDispatcher

        return RayDispatcher(self.size, shipments, on_restart, *self._settings)
