"""Making a feedline worker look to a dataset like one of torch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

# The one private part of torch in use: `get_worker_info()` reads a variable of this module.
from torch.utils.data._utils import worker as torch_worker

from feedline.stages.parallel.pools import StartMethod
from feedline.torch.randomness import seed_each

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


def swap_worker_info(info: Any) -> Any:
    """Set what `get_worker_info()` gives, and return what it gave."""
    before, torch_worker._worker_info = torch_worker._worker_info, info
    return before


def become_worker(dataset: Any, init: Callable[[int], object] | None, seeds: Sequence[int], epoch: int) -> None:
    worker_id, size = _identity
    torch.set_num_threads(1)
    seed_each(seeds, "worker", worker_id, epoch)
    swap_worker_info(
        torch_worker.WorkerInfo(id=worker_id, num_workers=size, seed=torch.initial_seed(), dataset=dataset)
    )
    _collate_in_private_memory()
    if init is not None:
        init(worker_id)


def _collate_in_private_memory() -> None:
    """In a worker, `default_collate` maps new shared memory for each batch, which only torch's transport needs."""
    from torch.utils.data._utils.collate import default_collate_fn_map

    stack = default_collate_fn_map[torch.Tensor]

    def collate(batch: Any, **options: Any) -> Any:
        info = swap_worker_info(None)
        try:
            return stack(batch, **options)
        finally:
            swap_worker_info(info)

    default_collate_fn_map[torch.Tensor] = collate
