"""`DataLoader`: torch's class, on feedline's engine."""

from __future__ import annotations

import copy
import inspect
import multiprocessing
import warnings
from collections.abc import Iterator, Mapping, Sized
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch.utils.data.graph import traverse_dps
from torch.utils.data.graph_settings import get_all_graph_pipes

from feedline import Loader, Pipe, StateError, per_worker
from feedline.core import checks, seeds
from feedline.core.stage import Stage
from feedline.run.driver import LoadedState, Run
from feedline.run.ranks.place import default_group
from feedline.run.state_format import taking_apart
from feedline.stages.devices import Pin
from feedline.stages.maps import Map
from feedline.stages.sources import has_state
from feedline.torch.copies import DatasetCopies, carries_state
from feedline.torch.hosting import DatasetBatches, HostedDataset
from feedline.torch.in_turn import Fetcher, FetchInTurn
from feedline.torch.randomness import draw_seeds
from feedline.torch.sampling import Fetch, Sampled, restore_samplers, save_samplers
from feedline.torch.worker import DatasetWorkers, NumberedProcesses, become_worker, collate_for_sending
from feedline.workers.placement import Placement, StartMethod, Threads

T_co = TypeVar("T_co", covariant=True)

VERSION = 2
"""It adds the key `dataset`. A state with no need of that key is written as version 1."""

_TORCH_PREFETCH_FACTOR = 2


def _signature() -> inspect.Signature:
    """That of the installed torch, with TorchData's argument. Lightning reads it to build a loader again."""
    torchs = inspect.signature(torch.utils.data.DataLoader.__init__)
    added = inspect.Parameter("snapshot_every_n_steps", inspect.Parameter.KEYWORD_ONLY, default=1)
    return torchs.replace(parameters=[*torchs.parameters.values(), added])


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Takes the arguments and datasets of `torch.utils.data.DataLoader`, resumes exactly, and survives dead workers.

    >>> from feedline.torch import DataLoader
    >>> loader = DataLoader(range(6), batch_size=2)
    >>> next(iter(loader))
    tensor([0, 1])
    >>> resumed = DataLoader(range(6), batch_size=2)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed)
    [tensor([2, 3]), tensor([4, 5])]

    Args:
        snapshot_every_n_steps: After how many of its batches a worker takes an iterable dataset's state. A resume reads
            again from there, so it is exact all the same. With `None` or 0 it reads again from the start of the pass.
    """

    snapshot_every_n_steps: int | None = 1

    _seeds: list[int] | None = None
    _engine: Loader[Any] | None = None
    """Runs the latest pass."""
    _pass: tuple[int, list[dict[str, Any]]] | None = None
    """That pass's epoch, and its samplers as they were before it."""

    def __init__(self, *arguments: Any, snapshot_every_n_steps: int | None = 1, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if snapshot_every_n_steps is not None:
            checks.non_negative("snapshot_every_n_steps", snapshot_every_n_steps)
        self.snapshot_every_n_steps = snapshot_every_n_steps

    __init__.__signature__ = _signature()  # type: ignore[attr-defined]

    @cached_property
    def _loaded(self) -> LoadedState[dict[str, Any]]:
        return LoadedState()

    @cached_property
    def _copies(self) -> DatasetCopies:
        return DatasetCopies(self.persistent_workers)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        loaded = self._loaded.for_next_run()
        self._draw_seeds()
        if loaded is None:
            epoch = 0 if self._pass is None else self._pass[0] + 1
            if not self.persistent_workers:
                self._copies.in_workers = {}
        else:
            epoch = loaded["pass"]["epoch"]
            # Between passes the epoch is for the user's loop to set, as it would in an unbroken run.
            restore_samplers(self._order, loaded["samplers"], epochs=loaded["pass"]["position"] is not None)
        samplers = save_samplers(self._order)
        if self.generator is not None:
            # torch draws its workers' seed here, so a sampler that shares the generator keeps the order it has there.
            torch.empty((), dtype=torch.int64, device=self.generator.device).random_(generator=self.generator)
        engine = self._engine if self.persistent_workers and self._engine is not None else self._new_engine(epoch)
        if loaded is None:
            engine.set_epoch(epoch)
        else:
            engine.load_state_dict(loaded["pass"])
        run = iter(engine)
        if not self.persistent_workers:
            run.driver.close_pools_at_end()
        self._engine, self._pass = engine, (epoch, samplers)
        self._loaded.began(run)
        return _Iterator(self, run)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over, as plain JSON."""
        drawn = self._draw_seeds()
        if (state := self._loaded.waiting) is None:
            position = (self._engine or self._new_engine(0)).state_dict()
            during = self._pass is not None and self._pass[0] == position["epoch"]
            samplers = self._pass[1] if during and self._pass else save_samplers(self._order)
            state = {"seeds": drawn, "samplers": samplers, "pass": position}
            if own := self._copies.saved(self.dataset, self.num_workers, mid_pass=position["position"] is not None):
                state["dataset"] = own
        return copy.deepcopy({"feedline.torch": VERSION if "dataset" in state else 1, **state})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state. Raises `StateError`, and changes nothing, if it does not fit."""
        if not isinstance(state, Mapping) or "feedline.torch" not in state:
            raise StateError("This is not the state of a feedline.torch.DataLoader.\nLoad what its state_dict() gave.")
        if state["feedline.torch"] not in (1, VERSION):
            raise StateError(
                f"The state has format version {state['feedline.torch']!r}, and this feedline reads version {VERSION}."
                "\nUpgrade feedline."
            )
        names = ["seeds", "samplers", "pass"] + ["dataset"] * (state["feedline.torch"] > 1)
        with taking_apart():
            loaded = copy.deepcopy({name: state[name] for name in names})
            self._new_engine(0, loaded["seeds"]).load_state_dict(loaded["pass"])
            saved, own = (
                [sorted(entry) for entry in each] for each in (loaded["samplers"], save_samplers(self._order))
            )
        if saved != own:
            raise StateError(
                f"The state's samplers have {saved}, and this loader's {own}.\n"
                "Build the loader with the same sampler and generator arguments."
            )
        self.close()
        with taking_apart():
            self._copies.restore(self.dataset, self.num_workers, loaded.get("dataset", {}))
        self._seeds, self._engine = loaded["seeds"], None
        self._loaded.load(loaded)

    def close(self) -> None:
        """End the latest pass and its workers. The state can still be read, and a later pass starts new workers."""
        if self._engine is not None:
            self._engine.close()

    def __feedline_loader__(self) -> Loader[Any]:
        """A loader for `feedline.profile`. It has samplers of its own, so this one's order stays as it is."""
        dataset = self.dataset
        if self._order is None and not self.num_workers and (has_state(dataset) or isinstance(dataset, Iterator)):
            raise ValueError(
                f"{type(dataset).__name__} keeps its own position, so a profile would use up the loader's items.\n"
                "Profile a loader with num_workers above 0, whose workers read copies of it."
            )
        self._draw_seeds()
        twin = copy.copy(self)
        samplers = {"sampler": self.sampler, "batch_sampler": self.batch_sampler}
        vars(twin).update(copy.deepcopy(samplers, {id(dataset): dataset}))
        twin._copies = DatasetCopies(self.persistent_workers)
        return twin._new_engine(0)

    def __getstate__(self) -> dict[str, Any]:
        loaded: LoadedState[dict[str, Any]] = LoadedState()
        loaded.waiting = self._loaded.waiting
        return vars(self) | {"_engine": None, "_loaded": loaded, "_copies": copy.copy(self._copies)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(waiting := state.get("_loaded"), LoadedState):  # Pickled by feedline 0.1.
            self._loaded = LoadedState()
            self._loaded.waiting = waiting

    @property
    def _order(self) -> Any:
        if isinstance(self.dataset, torch.utils.data.IterableDataset):
            return None
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def _start_method(self) -> StartMethod:
        context = self.multiprocessing_context
        method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
        return "fork" if (method or multiprocessing.get_all_start_methods()[0]) == "fork" else "spawn"

    def _draw_seeds(self) -> list[int]:
        if self._seeds is None:
            generator = self.generator and torch.Generator(self.generator.device).set_state(self.generator.get_state())
            self._seeds = draw_seeds(generator)
        return self._seeds

    def _new_engine(self, epoch: int, drawn: list[int] | None = None) -> Loader[Any]:
        drawn = drawn or self._draw_seeds()
        first_epoch = 0 if self.persistent_workers else epoch
        plan = self._iterable(drawn, first_epoch) if self._order is None else self._map_style(drawn, first_epoch)
        if self.pin_memory:
            pin = Pin(arrays=False).for_current_device()
            # A thread would take batches early, and the states of a map-style dataset's copies with them.
            in_step = self._order is not None and carries_state(self.dataset)
            thread = Placement(Threads(1), 2) if self.num_workers and pin.device is not None and not in_step else None
            plan = Map(plan, pin, "pin_memory", inline=True, pool=thread)
        pooled = self.num_workers and self._order is not None and not carries_state(self.dataset)
        timeout = self.timeout or None if pooled else None
        return Loader(Pipe(plan), seed=seeds.key(drawn[-1]) >> 12, timeout=timeout, rank=0, world_size=1)

    def _map_style(self, drawn: list[int], first_epoch: int) -> Stage:
        dataset, init = self.dataset, self.worker_init_fn
        arguments = {
            "length": len(dataset) if isinstance(dataset, Sized) else None,
            "batch_size": self.batch_size or getattr(self.batch_sampler, "batch_size", None),
            "drop_last": self.drop_last,
        }
        indices = Sampled(self._order, drawn, arguments)
        fetch = Fetch(dataset, self.collate_fn, batched=self.batch_sampler is not None)
        if not self.num_workers:
            return Map(indices, fetch, "DataLoader", random="globals")

        if fetch.collate is torch.utils.data.default_collate and fetch.batched and not hasattr(dataset, "__getitems__"):
            fetch = Fetch(dataset, collate_for_sending, batched=True)

        if carries_state(dataset):
            fetcher = Fetcher(fetch, init, drawn, first_epoch)
            return FetchInTurn(indices, self._workers(fetcher), self._copies)

        def in_worker() -> Fetch:
            become_worker(dataset, init, drawn, first_epoch)
            return fetch

        in_worker.__name__ = fetch.__name__
        # Left at torch's default, the window sizes itself, and sends small batches several at a time.
        ahead = None if self.prefetch_factor in (None, _TORCH_PREFETCH_FACTOR) else self.prefetch_factor
        pool = Placement(NumberedProcesses(self.num_workers, self._start_method), ahead and ahead * self.num_workers)
        return Map(indices, per_worker(in_worker), "DataLoader", random="globals", pool=pool)

    def _iterable(self, drawn: list[int], first_epoch: int) -> Stage:
        if isinstance(self.dataset, torch.utils.data.IterDataPipe):
            _warn_if_meant_for_ranks(self.dataset)
        batches = DatasetBatches(
            self.dataset,
            self.collate_fn,
            self.batch_size,
            self.drop_last,
            self.worker_init_fn,
            drawn,
            first_epoch,
            self.snapshot_every_n_steps if self.num_workers else 1,
            self._copies,
        )
        return HostedDataset(batches, self._workers(batches))

    def _workers(self, reader: Any) -> DatasetWorkers:
        label, ahead = f"DataLoader({type(self.dataset).__name__})", self.prefetch_factor or _TORCH_PREFETCH_FACTOR
        return DatasetWorkers(reader, label, self.num_workers, ahead, self.timeout or None, self._start_method)


def _warn_if_meant_for_ranks(datapipe: Any) -> None:
    if (group := default_group()) is None or group.size() == 1:
        return
    if any(hasattr(type(each), "apply_sharding") for each in get_all_graph_pipes(traverse_dps(datapipe))):
        warnings.warn(
            "This DataLoader splits a datapipe's sharding_filter over its workers only, so every rank gets all the "
            "records. Use feedline.Loader or DataLoader2 to split over ranks too.",
            stacklevel=5,
        )


class _Iterator(Iterator[Any]):
    """A pass with the `len()` that torch's iterators have, and the `state_dict` of TorchData's."""

    def __init__(self, loader: DataLoader[Any], run: Run[Any]) -> None:
        self._loader, self._run = loader, run

    def __next__(self) -> Any:
        return next(self._run)

    def __len__(self) -> int:
        return len(self._loader)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()
