"""Reading services. The built-in ones only choose a `Loader`'s arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from feedline.core import checks
from feedline.core.extras import require
from feedline.dataloader2.random import SeedGenerator
from feedline.dataloader2.utils import WorkerInfo
from feedline.datapipes.base import DataPipe
from feedline.datapipes.graph import copy_graph
from feedline.datapipes.iter import IterableWrapper
from feedline.workers.global_seeds import preserved_globals

if TYPE_CHECKING:
    from feedline.workers.pool import Pool

InitFn = Callable[[Any, WorkerInfo], Any]
ResetFn = Callable[[Any, WorkerInfo, SeedGenerator], Any]

_ALONE = WorkerInfo(num_workers=1, worker_id=0)


@dataclass
class Setup:
    """What the services ask of the native loader."""

    workers: int = 0
    start_method: Any = "spawn"
    prefetch: int | None = None
    group: Any = None
    """With a group, the data is split over its ranks."""
    timeout: float | None = None
    in_workers: list[Callable[[WorkerInfo], object]] = field(default_factory=list)
    """Called in each new worker."""
    reset: ResetFn | None = None
    """Called before each epoch."""


class ReadingServiceInterface(ABC):
    """The base of a user's reading service, which changes the graph that a `DataLoader2` then runs."""

    @abstractmethod
    def initialize(self, datapipe: Any) -> Any:
        """Return the datapipe to run. Called once, before the first epoch."""

    def finalize(self) -> None:  # noqa: B027 - optional
        """Called when the loader shuts down."""

    def initialize_iteration(  # noqa: B027
        self, seed_generator: SeedGenerator, iter_reset_fn: Callable[[Any], Any] | None = None
    ) -> Callable[[Any], Any] | None:
        """Called before each epoch."""

    def finalize_iteration(self) -> None:  # noqa: B027
        """Called after each whole epoch."""

    def _configure(self, setup: Setup) -> None:  # noqa: B027
        pass


class CheckpointableReadingServiceInterface(ReadingServiceInterface):
    """A reading service with a state of its own, which the loader's state holds."""

    @abstractmethod
    def checkpoint(self) -> bytes: ...

    @abstractmethod
    def restore(self, datapipe: Any, serialized_state: bytes) -> Any:
        """Takes the place of `initialize` after a state was loaded."""


def adapted(name: str, datapipe: Any) -> Any:
    """What a user's function returned, as a datapipe."""
    if isinstance(datapipe, DataPipe):
        return datapipe
    if not hasattr(type(datapipe), "__iter__"):
        raise TypeError(f"{name} must return a datapipe or another iterable, and returned {datapipe!r}.")
    return IterableWrapper(datapipe, deepcopy=False)


def _optional(name: str, fn: Any) -> Any:
    return None if fn is None else checks.function(name, fn)


class InProcessReadingService(ReadingServiceInterface):
    """Runs the graph in this process, `prefetch_cnt` items ahead.

    >>> from feedline.dataloader2 import DataLoader2
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(DataLoader2(IterableWrapper("ab"), reading_service=InProcessReadingService(prefetch_cnt=2)))
    ['a', 'b']

    Args:
        init_fn: Takes the datapipe and a `WorkerInfo` before the first epoch, and returns a datapipe.
        reset_fn: The same before each epoch, with a `SeedGenerator` too.
    """

    def __init__(self, prefetch_cnt: int = 0, init_fn: InitFn | None = None, reset_fn: ResetFn | None = None) -> None:
        self.prefetch_cnt = checks.non_negative("prefetch_cnt", prefetch_cnt)
        self.init_fn, self.reset_fn = _optional("init_fn", init_fn), _optional("reset_fn", reset_fn)

    def initialize(self, datapipe: Any) -> Any:
        return datapipe if self.init_fn is None else adapted("init_fn", self.init_fn(datapipe, _ALONE))

    def _configure(self, setup: Setup) -> None:
        setup.prefetch, setup.reset = self.prefetch_cnt, self.reset_fn


class MultiProcessingReadingService(ReadingServiceInterface):
    """Runs the graph's maps and filters on `num_workers` processes. The stream is the same for any number.

    >>> from feedline.dataloader2 import DataLoader2
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> with DataLoader2(IterableWrapper("ab").map(str.upper), reading_service=MultiProcessingReadingService(1)) as dl:
    ...     list(dl)
    ['A', 'B']

    Args:
        multiprocessing_context: Workers are forked with `"fork"`, and spawned otherwise.
        worker_prefetch_cnt, main_prefetch_cnt: Their sum is how far the loader reads ahead.
        worker_init_fn: Called in this process as worker 0 of 1, for the datapipe that it returns, and in each worker
            for what else it does.
        worker_reset_fn: The same before each epoch, for which the workers are started again.
    """

    def __init__(
        self,
        num_workers: int = 0,
        multiprocessing_context: str | None = None,
        worker_prefetch_cnt: int = 10,
        main_prefetch_cnt: int = 10,
        worker_init_fn: InitFn | None = None,
        worker_reset_fn: ResetFn | None = None,
    ) -> None:
        self.num_workers = checks.non_negative("num_workers", num_workers)
        contexts = (None, "fork", "forkserver", "spawn")
        self.multiprocessing_context = checks.one_of("multiprocessing_context", multiprocessing_context, contexts)
        self.worker_prefetch_cnt = checks.non_negative("worker_prefetch_cnt", worker_prefetch_cnt)
        self.main_prefetch_cnt = checks.non_negative("main_prefetch_cnt", main_prefetch_cnt)
        self.worker_init_fn = _optional("worker_init_fn", worker_init_fn)
        self.worker_reset_fn = _optional("worker_reset_fn", worker_reset_fn)
        self._before_init: Any = None

    def initialize(self, datapipe: Any) -> Any:
        if self.worker_init_fn is None:
            return datapipe
        self._before_init = copy_graph(datapipe)
        with preserved_globals() if self.num_workers else nullcontext():  # Its seeds are meant for a worker.
            return adapted("worker_init_fn", self.worker_init_fn(datapipe, _ALONE))

    def _configure(self, setup: Setup) -> None:
        setup.workers, setup.reset = self.num_workers, self.worker_reset_fn
        setup.start_method = "fork" if self.multiprocessing_context == "fork" else "spawn"
        setup.prefetch = self.worker_prefetch_cnt + self.main_prefetch_cnt if self.num_workers else 0
        if self.worker_init_fn is not None:
            setup.in_workers.append(partial(self.worker_init_fn, self._before_init))


class PrototypeMultiProcessingReadingService(MultiProcessingReadingService):
    """The older name of `MultiProcessingReadingService`."""


class DistributedReadingService(ReadingServiceInterface):
    """Splits the data over torch.distributed's ranks at the graph's `sharding_filter`, if it has one.

    The ranks share rank 0's seed, and end together within `timeout`.
    """

    def __init__(self, timeout: float = 1800) -> None:
        self.timeout = checks.seconds("timeout", timeout)
        self._group: Any = None

    def initialize(self, datapipe: Any) -> Any:
        distributed = require("torch.distributed", "torch", "DistributedReadingService")
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError(
                "DistributedReadingService needs a process group.\nCall torch.distributed.init_process_group first."
            )
        self._group = distributed.new_group(backend="gloo", timeout=timedelta(seconds=self.timeout))
        return datapipe

    def finalize(self) -> None:
        distributed = require("torch.distributed", "torch", "DistributedReadingService")
        group, self._group = self._group, None
        if group is not None and distributed.is_initialized():
            distributed.destroy_process_group(group)

    def _configure(self, setup: Setup) -> None:
        setup.group, setup.timeout = self._group, self.timeout


class SequentialReadingService(CheckpointableReadingServiceInterface):
    """Several services together, such as the distributed one and then the multiprocessing one.

    >>> from feedline.dataloader2 import DataLoader2
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(DataLoader2(IterableWrapper("ab"), reading_service=SequentialReadingService(InProcessReadingService())))
    ['a', 'b']
    """

    def __init__(self, *reading_services: ReadingServiceInterface) -> None:
        self.reading_services = tuple(map(check_service, reading_services))

    def initialize(self, datapipe: Any) -> Any:
        return self.restore(datapipe, b"")

    def finalize(self) -> None:
        for service in reversed(self.reading_services):
            service.finalize()

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: Callable[[Any], Any] | None = None
    ) -> Callable[[Any], Any] | None:
        for service in self.reading_services:
            iter_reset_fn = service.initialize_iteration(seed_generator, iter_reset_fn) or iter_reset_fn
        return iter_reset_fn

    def finalize_iteration(self) -> None:
        for service in reversed(self.reading_services):
            service.finalize_iteration()

    def checkpoint(self) -> bytes:
        """The services' states in hex, each followed by a comma."""
        return b"".join(checkpoint_of(service).hex().encode() + b"," for service in self.reading_services)

    def restore(self, datapipe: Any, serialized_state: bytes) -> Any:
        states = iter(serialized_state.split(b","))
        for service in self.reading_services:
            datapipe = start(service, datapipe, bytes.fromhex(next(states, b"").decode()))
        return datapipe

    def _configure(self, setup: Setup) -> None:
        for service in self.reading_services:
            service._configure(setup)


def check_service(service: Any) -> ReadingServiceInterface:
    if not isinstance(service, ReadingServiceInterface):
        raise TypeError(f"Expected one of feedline's reading services, or a subclass, and got {service!r}.")
    return service


def checkpoint_of(service: ReadingServiceInterface) -> bytes:
    return service.checkpoint() if isinstance(service, CheckpointableReadingServiceInterface) else b""


def start(service: ReadingServiceInterface, datapipe: Any, state: bytes) -> Any:
    if state and isinstance(service, CheckpointableReadingServiceInterface):
        method, result = "restore", service.restore(datapipe, state)
    else:
        method, result = "initialize", service.initialize(datapipe)
    return adapted(f"{type(service).__name__}.{method}", result)


@dataclass(frozen=True)
class InitializedWorkers:
    """A `Loader`'s worker processes, each of which first calls the services' functions."""

    size: int
    start_method: str
    calls: tuple[Callable[[WorkerInfo], object], ...]

    def create(self, timeout: float | None) -> Pool:
        from feedline.workers.processes import ProcessPool

        return ProcessPool(self.size, timeout, self.start_method, self._initialize)

    def _initialize(self, worker_id: int, size: int) -> None:
        for call in self.calls:
            call(WorkerInfo(size, worker_id))
