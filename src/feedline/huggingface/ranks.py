"""What a loader's ranks do together under Accelerate: join their states, and gather results without the padding."""

from __future__ import annotations

from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from feedline import Loader, merge_states
from feedline.loader import compiled_of


def check_split(loader: Loader[Any], world_size: int) -> None:
    """Refuse a loader that does not give each of the job's `world_size` data-parallel ranks a part of its own."""
    if (own := compiled_of(loader).layout.world_size) != world_size:
        raise ValueError(
            f"The job has {world_size} data-parallel ranks, and the loader has world_size={own}.\n"
            "Build the loader after the Accelerator or the TrainingArguments, without rank= and world_size=. Under "
            "tensor or context parallelism, pass it the data-parallel process group as group=."
        )


def merged_state(own: dict[str, Any]) -> dict[str, Any]:
    """The state of the whole job, which loads on any number of ranks. Every process has to call this."""
    return merge_states(gather_object([own]))


def gather_real(accelerator: Any, data: Any, rank: int, is_padding: bool, *, as_objects: bool = False) -> Any:
    """Gather one step's results from all processes, in the order of the loader's ranks, with each example once.

    Unlike `Accelerator.gather`, it takes batches of different sizes. It leaves out the batches that are only padding,
    and those of tensor-parallel peers, who have the same `rank` and so the same batch.
    """
    if as_objects or not _only_tensors(data):
        parts = dict(gather_object([(rank, [] if is_padding else data)]))
        return [item for rank in sorted(parts) for item in parts[rank]]

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor if tensor.ndim else tensor[None]
        sizes = accelerator.gather(torch.tensor([[rank, len(tensor), is_padding]], device=tensor.device)).tolist()
        longest = max(rows for _, rows, _ in sizes)
        filler = tensor.new_zeros((longest - len(tensor), *tensor.shape[1:]))
        gathered = accelerator.gather(torch.cat([tensor, filler])).unflatten(0, (len(sizes), longest))
        parts = {
            rank: part[: 0 if padding else rows] for (rank, rows, padding), part in zip(sizes, gathered, strict=True)
        }
        return torch.cat([parts[rank] for rank in sorted(parts)])

    return recursively_apply(gather, data)


def _only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
