"""`register`: a loader in a loop that is written with Accelerate."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from accelerate.utils import broadcast_object_list, gather_object, send_to_device
from torch.utils.data import DistributedSampler, IterableDataset

from feedline import Loader, StateError
from feedline.huggingface.prepared import Prepared, as_tensors
from feedline.huggingface.ranks import check_split, merged_state
from feedline.torch import DataLoader

VERSION = 1


def register(accelerator: Accelerator, loader: Loader[Any] | DataLoader[Any], *, allow_changes: bool = False) -> Any:
    """Make a loader part of `prepare`, `save_state` and `load_state`. Returns what `prepare(loader)` then gives.

    That yields tensors on the accelerator's device. With `uneven="pad"` it yields the batches without their flags, and
    `gather_for_metrics` leaves the padding out.

    >>> from accelerate import Accelerator
    >>> accelerator = Accelerator(cpu=True)
    >>> batches = register(accelerator, fl.Loader(fl.items(range(6)).batch(2).collate()))
    >>> next(iter(batches))
    tensor([0, 1])
    >>> _ = accelerator.save_state("step-1")
    >>> accelerator.load_state("step-1")
    >>> list(batches)
    [tensor([2, 3]), tensor([4, 5])]

    Args:
        loader: A `feedline.Loader`, or a `feedline.torch.DataLoader`, whose batches are dealt to the processes in turn.
        allow_changes: Passed to `Loader.load_state_dict`.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"register takes an accelerate.Accelerator and a loader, not {accelerator!r:.60} first.")
    if not isinstance(loader, Loader | DataLoader):
        raise TypeError(
            f"register takes a feedline.Loader or a feedline.torch.DataLoader, not a {type(loader).__name__}."
        )
    registered = _registry(accelerator)
    if id(loader) in registered:
        raise ValueError("This loader is registered with the accelerator already.")
    if isinstance(loader, Loader):
        prepared: Prepared = PreparedLoader(accelerator, loader, allow_changes)
    elif allow_changes:
        raise ValueError("allow_changes is for a feedline.Loader. A DataLoader resumes only as it was built.")
    else:
        prepared = PreparedDataLoader(accelerator, loader)
    accelerator.register_for_checkpointing(prepared)
    registered[id(loader)] = loader, prepared
    return prepared


def _registry(accelerator: Accelerator) -> dict[int, tuple[Any, Prepared]]:
    """The accelerator's registered loaders by `id`. From the first call on, `prepare` gives their stand-ins."""
    if "_feedline_loaders" not in vars(accelerator):
        original = accelerator.prepare

        def prepare(*objects: Any, **options: Any) -> Any:
            known = accelerator._feedline_loaders
            return original(*(known[id(each)][1] if id(each) in known else each for each in objects), **options)

        accelerator._feedline_loaders, accelerator.prepare = {}, prepare
    registered: dict[int, tuple[Any, Prepared]] = accelerator._feedline_loaders
    return registered


def _data_parallel_size(accelerator: Accelerator) -> int:
    peers = getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1)
    return int(accelerator.num_processes // peers)


def _placing(accelerator: Accelerator) -> Any:
    if not accelerator.device_placement:
        return as_tensors
    return lambda batch: send_to_device(as_tensors(batch), accelerator.device, non_blocking=accelerator.non_blocking)


def _saved(state: Any, name: str) -> Any:
    if not isinstance(state, Mapping) or "feedline.accelerate" not in state or name not in state:
        raise StateError(
            "The checkpoint holds another object's state in this loader's place.\n"
            "Call register and register_for_checkpointing in the order of the job that saved it."
        )
    if state["feedline.accelerate"] != VERSION:
        raise StateError(
            f"The state has format version {state['feedline.accelerate']!r}, and this feedline reads version "
            f"{VERSION}.\nUpgrade feedline."
        )
    return state[name]


class PreparedLoader(Prepared):
    """What `register` returns for a `Loader`."""

    def __init__(self, accelerator: Accelerator, loader: Loader[Any], allow_changes: bool) -> None:
        check_split(loader, _data_parallel_size(accelerator))
        super().__init__(
            accelerator, loader, _placing(accelerator), lambda: accelerator.gradient_accumulation_steps > 1
        )
        self._allow_changes = allow_changes

    @property
    def epoch(self) -> int:
        """As `Loader.epoch`."""
        return int(self.own_state()["epoch"])

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`."""
        self._loader.set_epoch(epoch)
        self._state_behind = None

    def state_dict(self) -> dict[str, Any]:
        """All ranks' states, merged. Like `save_state`, it has to be called on every process."""
        return {"feedline.accelerate": VERSION, "state": merged_state(self.own_state())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.load_own_state(_saved(state, "state"), allow_changes=self._allow_changes)


class PreparedDataLoader(Prepared):
    """What `register` returns for a `feedline.torch.DataLoader`. Each process has a state of its own."""

    def __init__(self, accelerator: Accelerator, loader: DataLoader[Any]) -> None:
        self.dataset, self.batch_size, self.sampler = loader.dataset, loader.batch_size, loader.sampler
        own = loader
        if accelerator.num_processes > 1 and not isinstance(loader.sampler, DistributedSampler):
            own = self._share_of(accelerator, loader)
            if own.batch_size and not own.drop_last:
                # The last step is filled up with repeats, which `gather_for_metrics` cuts off.
                per_step = own.batch_size * (1 if accelerator.split_batches else accelerator.num_processes)
                self.remainder = len(own.sampler) % per_step  # type: ignore[arg-type]
        super().__init__(accelerator, own, _placing(accelerator), lambda: True)
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose what the `set_epoch` of the sampler and of the dataset is told before the next pass."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        # Programs for Accelerate leave these calls to it.
        for part in (self.sampler, self.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)
        yield from super().__iter__()
        self._epoch += 1

    @staticmethod
    def _share_of(accelerator: Accelerator, loader: DataLoader[Any]) -> DataLoader[Any]:
        """A copy of the loader that takes this process's batches, as `prepare` deals them."""
        processes = accelerator.num_processes
        unbatched = isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None
        if unbatched or _data_parallel_size(accelerator) != processes:
            raise ValueError(
                "register can split a DataLoader only if it batches a map-style dataset, and every process is a "
                "data-parallel rank.\nRegister fl.Loader(fl.items(dataset).batch(...).collate()) instead."
            )
        share = BatchSamplerShard(
            loader.batch_sampler,
            processes,
            accelerator.process_index,
            accelerator.split_batches,
            accelerator.even_batches,
        )
        share.sampler = loader.batch_sampler  # The attribute through which a DataLoader finds the samplers to save.
        own = copy.copy(loader)
        vars(own)["batch_sampler"] = share
        # The processes deal out one order, so they need the same seeds.
        own.load_state_dict(broadcast_object_list([own.state_dict()])[0])
        return own

    def state_dict(self) -> dict[str, Any]:
        """Every process's state. Like `save_state`, it has to be called on all of them."""
        return {"feedline.accelerate": VERSION, "processes": gather_object([self.own_state()])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        states, processes = _saved(state, "processes"), self._accelerator.num_processes
        if len(states) != processes:
            raise StateError(
                f"The DataLoader was saved on {len(states)} processes, and cannot resume on {processes}.\n"
                "Resume on as many. A feedline.Loader resumes on any number."
            )
        own = states[self._accelerator.process_index]
        self.load_own_state(own)
        self._epoch = own["pass"]["epoch"]
