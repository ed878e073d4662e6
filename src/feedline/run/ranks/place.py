"""Finding this process's data-parallel rank, without importing torch."""

from __future__ import annotations

import os
import sys
from typing import Any

from feedline.core import checks


def in_torch_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def default_group() -> Any:
    """torch.distributed's group of all processes, or `None` if there is none yet."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist is not None and dist.is_available() and dist.is_initialized() else None


def check_group(group: Any) -> Any:
    dist = sys.modules.get("torch.distributed")
    if group is not None and not (dist is not None and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group must be a torch.distributed process group that this process belongs to, not {group!r}.\n"
            'From a device mesh, pass mesh.get_group("dp").'
        )
    return group


def find_place(rank: int | None = None, world_size: int | None = None, group: Any = None) -> tuple[int, int]:
    """The rank and the world size: from the arguments, else from torch.distributed, else from torchrun's variables."""
    rank = None if rank is None else checks.non_negative("rank", rank)
    world_size = None if world_size is None else checks.positive("world_size", world_size)
    if check_group(group) is not None:
        if rank not in (None, group.rank()) or world_size not in (None, group.size()):
            raise ValueError(
                f"rank={rank} and world_size={world_size} contradict group, where this process is rank {group.rank()} "
                f"of {group.size()}.\nPass the group alone."
            )
        return group.rank(), group.size()
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found_rank, found_size = _launched_as()
        if rank is None and world_size not in (None, found_size):
            raise ValueError(f"world_size={world_size} needs a rank.\nPass rank= too, or a process group as group=.")
        rank, world_size = found_rank if rank is None else rank, world_size or found_size
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, but rank is {rank} and world_size is {world_size}.")
    return rank, world_size


def _launched_as() -> tuple[int, int]:
    if (group := default_group()) is not None:
        return group.rank(), group.size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if world_size in ("", "1"):
        return 0, 1
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise ValueError(
            f"The environment has WORLD_SIZE={world_size!r} and RANK={rank!r}, which do not say which rank this is.\n"
            "Call torch.distributed.init_process_group() first, or pass rank= and world_size=."
        )
    return int(rank), int(world_size)
