"""`DataLoader`: torch's class, on feedline's engine."""

from __future__ import annotations

import copy
import multiprocessing
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any, TypeVar

import torch
from torch.utils.data.graph import traverse_dps
from torch.utils.data.graph_settings import get_all_graph_pipes

from feedline import Loader, Pipe, StateError, per_worker
from feedline.core import seeds
from feedline.core.stage import Stage
from feedline.run.driver import Driver, Run
from feedline.run.lanes.merge import taking_apart
from feedline.run.ranks.place import default_group
from feedline.stages.devices import Pin, with_index
from feedline.stages.maps import Map
from feedline.stages.sources import has_state
from feedline.torch.hosting import Batches, HostedDataset
from feedline.torch.randomness import draw_seeds
from feedline.torch.sampling import Fetch, Sampled, restore_samplers, save_samplers
from feedline.torch.worker import NumberedProcesses, become_worker, collate_for_sending
from feedline.workers.placement import Placement, StartMethod, Threads

T_co = TypeVar("T_co", covariant=True)

VERSION = 1

_TORCH_PREFETCH_FACTOR = 2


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
    """

    # There is no `__init__`, so the signature is that of the installed torch, which Lightning inspects.

    _seeds: list[int] | None = None
    _engine: Loader[Any] | None = None
    """Runs the latest pass."""
    _pass: tuple[int, list[dict[str, Any]]] | None = None
    """That pass's epoch, and its samplers as they were before it."""
    _loaded: dict[str, Any] | None = None
    _resumed: tuple[dict[str, Any], Driver] | None = None
    """The latest pass and its state, if it began in mid-epoch."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        loaded, self._loaded = self._loaded, None
        if loaded is None and self._resumed is not None and not (self._resumed[1].handed or self._resumed[1].finished):
            # A framework may call `iter` more than once before it reads. That must not cost the rest of the epoch.
            loaded = self._resumed[0]
        self._draw_seeds()
        if loaded is None:
            epoch = 0 if self._pass is None else self._pass[0] + 1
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
            run._driver.on_end.append(lambda ended: ended.run.resources.close())
        self._engine, self._pass = engine, (epoch, samplers)
        self._resumed = (loaded, run._driver) if loaded is not None and loaded["pass"]["position"] else None
        return _Iterator(self, run)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over, as plain JSON."""
        drawn = self._draw_seeds()
        if self._loaded is not None:
            position, samplers = self._loaded["pass"], self._loaded["samplers"]
        else:
            position = (self._engine or self._new_engine(0)).state_dict()
            during = self._pass is not None and self._pass[0] == position["epoch"]
            samplers = self._pass[1] if during and self._pass else save_samplers(self._order)
        return copy.deepcopy({"feedline.torch": VERSION, "seeds": drawn, "samplers": samplers, "pass": position})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state. Raises `StateError`, and changes nothing, if it does not fit."""
        if not isinstance(state, Mapping) or "feedline.torch" not in state:
            raise StateError("This is not the state of a feedline.torch.DataLoader.\nLoad what its state_dict() gave.")
        if state["feedline.torch"] != VERSION:
            raise StateError(
                f"The state has format version {state['feedline.torch']!r}, and this feedline reads version {VERSION}."
                "\nUpgrade feedline."
            )
        with taking_apart():
            loaded = copy.deepcopy({name: state[name] for name in ("seeds", "samplers", "pass")})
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
        self._seeds, self._loaded, self._engine = loaded["seeds"], loaded, None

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
        return twin._new_engine(0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None, "_resumed": None}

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
            pin = Pin(with_index(torch.device("cuda")), arrays=False)
            thread = Placement(Threads(1), 2) if self.num_workers and torch.cuda.is_available() else None
            plan = Map(plan, pin, "pin_memory", inline=True, pool=thread)
        timeout = self.timeout or None if self.num_workers and self._order is not None else None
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
        batches = Batches(
            self.dataset, self.collate_fn, self.batch_size, self.drop_last, self.worker_init_fn, drawn, first_epoch
        )
        ahead = self.prefetch_factor or _TORCH_PREFETCH_FACTOR
        return HostedDataset(batches, self.num_workers, ahead, self.timeout or None, self._start_method)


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
    """A pass with the `len()` that torch's iterators have."""

    def __init__(self, loader: DataLoader[Any], run: Run[Any]) -> None:
        self._loader, self._run = loader, run

    def __next__(self) -> Any:
        return next(self._run)

    def __len__(self) -> int:
        return len(self._loader)
