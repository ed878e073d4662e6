"""Making a feedline worker look to a dataset like one of torch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import default_collate

# The one private part of torch in use: `get_worker_info()` reads a variable of this module.
from torch.utils.data._utils import worker as torch_worker

from feedline.core.context import Context
from feedline.core.seeds import key
from feedline.torch.randomness import seed_each
from feedline.workers.hosts import Factory, HostedIterator, Hosts
from feedline.workers.placement import StartMethod
from feedline.workers.stacks import deferred_stack, deferring

if TYPE_CHECKING:
    from feedline.workers.pool import Pool

_identity: list[int] = []


def note_identity(worker_id: int, size: int) -> None:
    _identity[:] = worker_id, size


@dataclass(frozen=True)
class NumberedProcesses:
    """Workers that know their number."""

    size: int
    start_method: StartMethod

    def create(self, timeout: float | None) -> Pool:
        from feedline.workers.processes import ProcessPool

        return ProcessPool(self.size, timeout, self.start_method, note_identity)


@dataclass(frozen=True, eq=False)
class DatasetWorkers:
    """Workers that know their number, and each run `reader` over a copy of the dataset. They start on first use."""

    reader: Factory
    label: str
    size: int
    ahead: int
    timeout: float | None
    start_method: StartMethod

    def open(self, ctx: Context, worker: int, mark: Any) -> HostedIterator:
        return ctx.run.resources.get(self, self._start).open(worker, mark)

    def _start(self) -> Hosts:
        return Hosts(
            self.reader,
            self.size,
            label=self.label,
            ahead=self.ahead,
            timeout=self.timeout,
            start_method=self.start_method,
            initializer=note_identity,
        )


def swap_worker_info(info: Any) -> Any:
    """Set what `get_worker_info()` gives, and return what it gave."""
    before, torch_worker._worker_info = torch_worker._worker_info, info
    return before


def become_worker(dataset: Any, init: Callable[[int], object] | None, seeds: Sequence[int], epoch: int) -> None:
    worker_id, size = _identity
    torch.set_num_threads(1)
    seed_each(seeds, "worker", worker_id, epoch)
    # Datasets take `seed - id` for a seed that all workers share, and split one shuffled order by it.
    torch.default_generator.manual_seed((key(seeds[-1], "workers", epoch) >> 2) + worker_id)
    swap_worker_info(
        torch_worker.WorkerInfo(id=worker_id, num_workers=size, seed=torch.initial_seed(), dataset=dataset)
    )
    _collate_in_private_memory()
    if init is not None:
        init(worker_id)


def collate_for_sending(samples: list[Any]) -> Any:
    """`default_collate`, but large tensors are stacked straight into the memory that the trainer reads."""
    # A lone sample may be a buffer that the dataset fills again for the next batch, before this one is sent.
    direct = len(samples) > 1 and _is_plain(samples[0])
    return (deferring(default_collate) if direct else default_collate)(samples)


def _is_plain(sample: Any) -> bool:
    """Whether collating it runs no code of the user's, which would expect real tensors."""
    if type(sample) in (dict, list, tuple):
        return all(map(_is_plain, sample.values() if type(sample) is dict else sample))
    return type(sample) in (torch.Tensor, np.ndarray, int, float, bool, str, bytes) or isinstance(sample, np.generic)


def _collate_in_private_memory() -> None:
    """In a worker, `default_collate` maps new shared memory for each batch, which only torch's transport needs."""
    from torch.utils.data._utils.collate import default_collate_fn_map

    stack = default_collate_fn_map[torch.Tensor]

    def collate(batch: Any, **options: Any) -> Any:
        alike = all(type(row) is torch.Tensor and row.shape == batch[0].shape for row in batch)
        if alike and (deferred := deferred_stack(batch, as_tensor=True)) is not None:
            return deferred
        info = swap_worker_info(None)
        try:
            return stack(batch, **options)
        finally:
            swap_worker_info(info)

    default_collate_fn_map[torch.Tensor] = collate
