"""Finding this process's data-parallel rank, without importing torch."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

from feedline.core import checks
from feedline.run.ranks.gloo import GlooTransport
from feedline.run.ranks.transport import Transport


def in_torch_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def default_group() -> Any:
    """torch.distributed's group of all processes, or `None` if there is none yet."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist is not None and dist.is_available() and dist.is_initialized() else None


def find_transport(group: Any = None) -> Transport | None:
    """The way to the other ranks of a loader's `group`, or else of torch.distributed's default group."""
    if isinstance(group, Transport):
        return group
    group = group or default_group()
    return None if group is None else GlooTransport(group)


def check_group(group: Any) -> Any:
    dist = sys.modules.get("torch.distributed")
    if not (group is None or isinstance(group, Transport) or (dist and isinstance(group, dist.ProcessGroup))):
        raise TypeError(
            f"group must be a torch.distributed process group that this process belongs to, not {group!r}.\n"
            'From a device mesh, pass mesh.get_group("dp").'
        )
    return group


def find_place(rank: int | None = None, world_size: int | None = None, group: Any = None) -> tuple[int, int]:
    """The rank and the world size: from the arguments, else from torch.distributed, else from torchrun's variables."""
    rank = None if rank is None else checks.non_negative("rank", rank)
    world_size = None if world_size is None else checks.positive("world_size", world_size)
    if check_group(group) is not None and (peers := find_transport(group)) is not None:
        if rank not in (None, peers.rank) or world_size not in (None, peers.size):
            raise ValueError(
                f"rank={rank} and world_size={world_size} contradict group, where this process is rank {peers.rank} "
                f"of {peers.size}.\nPass the group alone."
            )
        return peers.rank, peers.size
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


def warn_if_one_of_many_jax_processes() -> None:
    """For a loader that was told no rank and found none. It starts no JAX backend, which would wait for the others."""
    job = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    processes = getattr(job, "num_processes", None) or 1
    backends = sys.modules.get("jax._src.xla_bridge")
    if backends is not None and getattr(backends, "backends_are_initialized", bool)():
        processes = backends.process_count()
    if processes > 1:
        warnings.warn(
            f"This is one of {processes:,} JAX processes, and the loader has no rank, so each of them reads all the "
            "data. Use feedline.jax.Loader, or pass rank=jax.process_index() and world_size=jax.process_count(). "
            "To read it all on purpose, pass world_size=1.",
            stacklevel=3,
        )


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
