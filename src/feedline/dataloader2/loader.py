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
from feedline.dataloader2.seeding import EpochSeeds, calls_user_code_here, seeding_each_call
from feedline.dataloader2.utils import WorkerInfo
from feedline.datapipes.base import IterDataPipe, MapDataPipe
from feedline.datapipes.graph import copy_graph, reachable, streams_read_by
from feedline.datapipes.planning import Planner
from feedline.datapipes.running import applied_share, marks_rank_split, sources_outside_rank_split
from feedline.loader import Loader
from feedline.run.driver import LoadedState, Run
from feedline.run.state_format import check_format
from feedline.workers.global_seeds import OwnGlobals, seed_globals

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
        self._loaded: LoadedState[Mapping[str, Any]] = LoadedState()
        self._epochs = EpochSeeds()
        self._asked_to_repeat = False
        """Whether `seed` had been called when `_loader` was built."""
        self._globals: OwnGlobals | None = None
        """In an epoch that is to repeat, the global generators for the part of the graph that runs in this process."""
        self._iterator: weakref.ref[DataLoader2Iterator[T_co]] | None = None
        self._shut = False

    def seed(self, seed: int) -> None:
        """Seed the next epoch and those after it. An epoch that a loaded state is in the middle of keeps its seed."""
        self._epochs.seed(checks.non_negative("seed", seed))

    def _set_up(self) -> Setup:
        if self._shut:
            raise RuntimeError("This DataLoader2 has been shut down.\nMake a new one.")
        if self.datapipe is None:
            raise RuntimeError("This DataLoader2 has no datapipe.\nCall load_state_dict before iterating.")
        if self._setup is None:
            loaded = self._loaded.waiting
            saved = b"" if loaded is None else bytes.fromhex(loaded["reading_service_state"])
            self.datapipe = services.start(self.reading_service, self.datapipe, saved)
            self._setup = Setup()
            self.reading_service._configure(self._setup)
        return self._setup

    def _next_epoch(self, setup: Setup, loaded: Mapping[str, Any] | None) -> int:
        if loaded is not None and (loaded["loader"].get("position") is not None or not self._epochs.has_new_seed):
            return self._epochs.resume(int(loaded["loader"]["epoch"]))
        epoch = self._epochs.next()
        return epoch if setup.group is None else dist_share_seed(epoch, setup.group)

    def _native(self, setup: Setup, epoch: int) -> Loader[T_co]:
        datapipe, calls = self.datapipe, list(setup.in_workers)
        own, fixed = OwnGlobals(seeds.key(epoch, "globals")), {}
        if setup.reset is not None:
            calls.append(partial(_reset_worker, setup.reset, copy_graph(datapipe), epoch))
            reset = partial(setup.reset, copy_graph(datapipe), WorkerInfo(1, 0), SeedGenerator(epoch))
            before = own.digests()
            datapipe = services.adapted("reset_fn", own.call(reset) if setup.workers else reset())
            fixed = {
                name: digest for name, digest in own.digests().items() if setup.workers and digest != before.get(name)
            }
        stream = datapipe.to_iter_datapipe() if isinstance(datapipe, MapDataPipe) else datapipe
        pipe, share = Planner(stream, "loader")(stream), applied_share(stream)
        place: dict[str, Any] = {"rank": share.lane, "world_size": share.lanes, "uneven": "keep"}
        if setup.group is not None:
            if share != WHOLE:
                raise ValueError("DistributedReadingService splits by itself.\nLeave the call of apply_sharding out.")
            pipe, place = pipe.fullsync(setup.timeout or 1800), _place_among_ranks(stream, setup.group)
        workers: Any = setup.workers
        # One worker takes the items in order, so its draws can go on from the seeds that reset_fn has set.
        if workers > 1 or (workers and not fixed):
            pipe = seeding_each_call(pipe, fixed)
        self._asked_to_repeat = self._epochs.seeded
        repeats_here = workers and (self._epochs.seeded or fixed) and calls_user_code_here(pipe)
        self._globals = own if repeats_here else None
        if workers and calls:
            workers = services.InitializedWorkers(workers, setup.start_method, tuple(calls))
        # A thread that read ahead would draw from the trainer's generators.
        prefetch = 0 if repeats_here else setup.prefetch or 0
        return Loader(pipe, workers, prefetch=prefetch, start_method=setup.start_method, **place)

    def __iter__(self) -> DataLoader2Iterator[T_co]:
        """Start the next epoch, or go on from a loaded state. An earlier iterator stops working."""
        setup = self._set_up()
        self._retire_iterator()
        loaded = self._loaded.for_next_run()
        epoch = self._next_epoch(setup, loaded)
        self.reading_service.initialize_iteration(SeedGenerator(epoch))
        may_change = setup.reset is not None or not _only_built_in(self.reading_service)
        if self._loader is None or may_change or self._asked_to_repeat != self._epochs.seeded:
            self._close_loader()
            self._loader = self._native(setup, epoch)
        elif self._globals is not None:
            self._globals = OwnGlobals(seeds.key(epoch, "globals"))
        if loaded is not None:
            self._loader.load_state_dict(loaded["loader"])
        self._loader.set_epoch(epoch)
        self._epochs.last = epoch
        run = iter(self._loader) if self._globals is None else self._globals.call(self._loader.__iter__)
        self._loaded.began(run)
        iterator = DataLoader2Iterator(self, run, self._globals)
        self._iterator = weakref.ref(iterator)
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
        if self._loaded.waiting is not None:
            return dict(self._loaded.waiting)
        if self._loader is None:
            setup = self._set_up()
            self._epochs.last = (epoch := self._next_epoch(setup, None)) - 1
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
        self._loaded.load(dict(state_dict))
        self._epochs.drop_new_seed()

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
    seed_globals(seeds.key(epoch, "globals", worker.worker_id))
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

    def __init__(self, dataloader: DataLoader2[T_co], run: Run[T_co], own_globals: OwnGlobals | None = None) -> None:
        self.dataloader, self._run = dataloader, run
        self._step = partial(next, run) if own_globals is None else partial(own_globals.call, partial(next, run))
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
            item: T_co = self._step()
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
