"""`DataLoader2`."""

from __future__ import annotations

import copy
import pickle
import warnings
import weakref
from abc import ABC
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, Self, TypeVar

from feedline.core import checks, seeds
from feedline.core.errors import StateError
from feedline.core.stage import WHOLE
from feedline.dataloader2 import reading_service as services
from feedline.dataloader2.random import SeedGenerator, dist_share_seed
from feedline.dataloader2.reading_service import InProcessReadingService, ReadingServiceInterface, Setup
from feedline.dataloader2.utils import WorkerInfo
from feedline.datapipes.base import IterDataPipe, MapDataPipe
from feedline.datapipes.graph import copy_graph, reachable, streams_read_by
from feedline.datapipes.planning import Planner
from feedline.datapipes.pytorch import fresh_seed
from feedline.datapipes.running import applied_share, marks_rank_split, sources_outside_rank_split
from feedline.loader import Loader
from feedline.run.driver import Driver, Run
from feedline.run.state import check_format

T_co = TypeVar("T_co", covariant=True)
Adapters = Callable[[Any], Any] | Iterable[Callable[[Any], Any]] | None

VERSION = 1
_KEYS = ("feedline", "serialized_datapipe", "reading_service_state", "loader")


class PauseIteration(StopIteration):
    """Ends a loop at the iterator's `limit`, and not at the end of the data."""


class ShuffleSpec(ABC):  # noqa: B024
    """A base class with no behaviour, as in TorchData."""


class DataLoader2(Generic[T_co]):
    """Runs a copy of a datapipe epoch after epoch, as a reading service says, and resumes it exactly.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> loader = DataLoader2(IterableWrapper(range(9)).shuffle())
    >>> first = next(items := iter(loader))
    >>> list(DataLoader2.from_state(loader.state_dict())) == list(items)
    True
    """

    def __init__(
        self,
        datapipe: IterDataPipe[T_co] | MapDataPipe[T_co] | None,
        datapipe_adapter_fn: Adapters = None,
        reading_service: ReadingServiceInterface | None = None,
    ) -> None:
        if not isinstance(datapipe, IterDataPipe | MapDataPipe | None):
            raise TypeError(f"DataLoader2 takes a feedline datapipe, not a {type(datapipe).__name__}.\nUse fl.Loader.")
        service = InProcessReadingService() if reading_service is None else services.check_service(reading_service)
        self.reading_service = copy.deepcopy(service)
        self.datapipe: Any = None if datapipe is None else copy_graph(datapipe)
        if datapipe is not None:
            for adapt in [datapipe_adapter_fn] if callable(datapipe_adapter_fn) else datapipe_adapter_fn or ():
                self.datapipe = services.adapted("An adapter", adapt(self.datapipe))
        self._unserved: Any = None if datapipe is None else copy_graph(self.datapipe)
        self._serialized: list[bytes | None] = []
        self._setup: Setup | None = None
        self._loader: Loader[T_co] | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._resumed: tuple[Mapping[str, Any], Driver] | None = None
        """The latest pass and its state, if it began in mid-epoch."""
        self._seed: int | None = None
        self._epoch: int | None = None
        """The last pass's. Epochs stand in for seeds, because a new seed would need new workers."""
        self._iterator: weakref.ref[DataLoader2Iterator[T_co]] | None = None
        self._shut = False

    def seed(self, seed: int) -> None:
        """Seed the next epoch and those after it. An epoch that a loaded state is in the middle of keeps its seed."""
        self._seed = checks.non_negative("seed", seed)

    def _set_up(self) -> Setup:
        if self._shut:
            raise RuntimeError("This DataLoader2 has been shut down.\nMake a new one.")
        if self.datapipe is None:
            raise RuntimeError("This DataLoader2 has no datapipe.\nCall load_state_dict before iterating.")
        if self._setup is None:
            saved = b"" if self._loaded is None else bytes.fromhex(self._loaded["reading_service_state"])
            self.datapipe = services.start(self.reading_service, self.datapipe, saved)
            self._setup = Setup()
            self.reading_service._configure(self._setup)
        return self._setup

    def _next_epoch(self, setup: Setup) -> int:
        seed, self._seed = self._seed, None
        if self._loaded is not None and (seed is None or self._loaded["loader"].get("position") is not None):
            return int(self._loaded["loader"]["epoch"])
        if seed is None and self._epoch is not None:
            epoch = self._epoch + 1
        else:
            epoch = seeds.key(fresh_seed() if seed is None else seed) >> 34
        return epoch if setup.group is None else dist_share_seed(epoch, setup.group)

    def _native(self, setup: Setup, epoch: int) -> Loader[T_co]:
        datapipe, calls = self.datapipe, list(setup.in_workers)
        if setup.reset is not None:
            calls.append(partial(_reset_worker, setup.reset, copy_graph(datapipe), epoch))
            datapipe = services.adapted(
                "reset_fn", setup.reset(copy_graph(datapipe), WorkerInfo(1, 0), SeedGenerator(epoch))
            )
        stream = datapipe.to_iter_datapipe() if isinstance(datapipe, MapDataPipe) else datapipe
        pipe, share = Planner(stream, "loader")(stream), applied_share(stream)
        place: dict[str, Any] = {"rank": share.lane, "world_size": share.lanes, "uneven": "keep"}
        if setup.group is not None:
            if share != WHOLE:
                raise ValueError("DistributedReadingService splits by itself.\nLeave the call of apply_sharding out.")
            pipe, place = pipe.fullsync(setup.timeout or 1800), _place_among_ranks(stream, setup.group)
        workers: Any = setup.workers
        if workers and calls:
            workers = services.InitializedWorkers(workers, setup.start_method, tuple(calls))
        return Loader(pipe, workers, prefetch=setup.prefetch or 0, start_method=setup.start_method, **place)

    def __iter__(self) -> DataLoader2Iterator[T_co]:
        """Start the next epoch, or go on from a loaded state. An earlier iterator stops working."""
        setup = self._set_up()
        self._retire_iterator()
        if self._loaded is None and self._resumed is not None and not self._resumed[1].handed:
            # A framework may call `iter` more than once before it reads. That must not cost the rest of the epoch.
            self._loaded = None if self._resumed[1].finished else self._resumed[0]
        loaded, epoch = self._loaded, self._next_epoch(setup)
        self.reading_service.initialize_iteration(SeedGenerator(epoch))
        if self._loader is None or setup.reset is not None or not _only_built_in(self.reading_service):
            self._close_loader()
            self._loader = self._native(setup, epoch)
        if self._loaded is not None:
            self._loader.load_state_dict(self._loaded["loader"])
        self._loader.set_epoch(epoch)
        self._loaded, self._epoch = None, epoch
        iterator = DataLoader2Iterator(self, iter(self._loader))
        self._iterator = weakref.ref(iterator)
        self._resumed = (loaded, iterator._run._driver) if loaded and loaded["loader"]["position"] else None
        return iterator

    def _retire_iterator(self) -> None:
        if self._iterator is not None and (iterator := self._iterator()) is not None:
            iterator._run.close()
            iterator._retired = True

    def _close_loader(self) -> None:
        if self._loader is not None:
            self._loader.close()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item handed over, and the pickled graph, which only `from_state` needs."""
        if self._loaded is not None:
            return dict(self._loaded)
        if self._loader is None:
            setup = self._set_up()
            self._epoch = (epoch := self._next_epoch(setup)) - 1
            self._loader = self._native(setup, epoch)
            self._loader.set_epoch(epoch)
        if not self._serialized:
            self._serialized = [_pickled(self._unserved)]
        own = services.checkpoint_of(self.reading_service).hex()
        return dict(zip(_KEYS, (VERSION, self._serialized[0], own, self._loader.state_dict()), strict=True))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state. Its graph is unpickled only if this loader was given none."""
        if missing := [key for key in _KEYS if not isinstance(state_dict, Mapping) or key not in state_dict]:
            raise StateError(f"The state lacks the key {missing[0]!r}.\nLoad it whole, as state_dict() gave it.")
        if state_dict["feedline"] != VERSION:
            raise StateError(
                f"The state has format version {state_dict['feedline']!r}, and this feedline reads version {VERSION}.\n"
                "Upgrade feedline."
            )
        check_format(state_dict["loader"])
        if self.datapipe is None:
            if state_dict["serialized_datapipe"] is None:
                raise StateError("The state holds no datapipe.\nBuild the loader with one, and load the state into it.")
            self.datapipe = pickle.loads(state_dict["serialized_datapipe"])
            self._unserved = copy_graph(self.datapipe)
        self._retire_iterator()
        self._loaded, self._seed = dict(state_dict), None

    @classmethod
    def from_state(cls, state: Mapping[str, Any], reading_service: ReadingServiceInterface | None = None) -> Self:
        """A loader over the graph that a state holds. Unpickling runs code, so the state must be trusted."""
        loader = cls(None, None, reading_service)
        loader.load_state_dict(state)
        return loader

    def shutdown(self) -> None:
        """End the pass, the workers and the reading service. The state can still be read."""
        self._retire_iterator()
        self._close_loader()
        if not self._shut and self._setup is not None:
            self.reading_service.finalize()
        self._shut = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _place_among_ranks(datapipe: IterDataPipe[Any], group: Any) -> dict[str, Any]:
    """As in TorchData, a graph is split only if it says so: without a mark, the program may have split it by hand."""
    outside = sources_outside_rank_split(datapipe) if group.size() > 1 else []
    if not outside:
        return {"group": group}
    if not any(map(marks_rank_split, reachable([datapipe], streams_read_by))):
        warnings.warn(
            f"This datapipe has no sharding_filter for ranks, so each of the {group.size()} ranks reads all of it. "
            "Add sharding_filter(), unless each rank has built it over data of its own.",
            stacklevel=4,
        )
        return {"rank": 0, "world_size": 1}
    warnings.warn(
        f"The items of {outside[0]!r} pass no sharding_filter. feedline splits them over the ranks all the same, which "
        "loses records unless all ranks have the same ones there. Add sharding_filter() to that branch, or split all "
        "branches by hand and use none.",
        stacklevel=4,
    )
    return {"group": group}


def _only_built_in(service: Any) -> bool:
    """A user's service may change the graph before each epoch."""
    parts = getattr(service, "reading_services", ())
    return type(service).__module__ == services.__name__ and all(map(_only_built_in, parts))


def _reset_worker(reset: services.ResetFn, datapipe: Any, epoch: int, worker: WorkerInfo) -> None:
    reset(datapipe, worker, SeedGenerator(epoch).spawn(worker.worker_id))


def _pickled(datapipe: Any) -> bytes | None:
    import cloudpickle

    try:
        serialized: bytes = cloudpickle.dumps(datapipe)
    except (TypeError, pickle.PicklingError):
        return None
    return serialized


class DataLoader2Iterator(Iterator[T_co]):
    """One epoch of a `DataLoader2`."""

    def __init__(self, dataloader: DataLoader2[T_co], run: Run[T_co]) -> None:
        self.dataloader, self._run = dataloader, run
        self._retired = self._ended = False
        self._limit: int | None = None
        self._given = 0

    def __next__(self) -> T_co:
        if self._retired:
            raise RuntimeError(
                "This iterator's DataLoader2 has begun another pass, or has been shut down.\nUse its latest iterator."
            )
        if self._limit is not None and self._given >= self._limit:
            raise PauseIteration
        try:
            item = next(self._run)
        except StopIteration:
            if not self._ended:
                self._ended = True
                self.dataloader.reading_service.finalize_iteration()
            raise
        self._given += 1
        return item

    def limit(self, num_batches: int | None) -> None:
        """Pause after each `num_batches` items from here on, until `resume`. `None` removes the limit."""
        self._limit, self._given = None if num_batches is None else checks.non_negative("num_batches", num_batches), 0

    def resume(self) -> None:
        self._given = 0
