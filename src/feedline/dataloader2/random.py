"""Seeds for reading services and the functions that they call."""

from __future__ import annotations

from typing import Any

from feedline.core import checks, seeds
from feedline.core.extras import require
from feedline.datapipes.pytorch import fresh_seed

__all__ = ["SeedGenerator", "dist_share_seed"]


class SeedGenerator:
    """Two sequences of 64-bit seeds: one that all workers and ranks share, and one that `spawn` makes a worker's own.

    >>> a, b = SeedGenerator(7).spawn(0), SeedGenerator(7).spawn(1)
    >>> a.generate_shared_seed() == b.generate_shared_seed(), a.generate_seed() == b.generate_seed()
    (True, False)
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Start again from `seed`, or from a random one."""
        base = fresh_seed() if seed is None else checks.non_negative("seed", seed)
        self._shared, self._own = seeds.key(base, "shared"), seeds.key(base, "own")

    def generate_shared_seed(self) -> int:
        self._shared = seeds.draw(self._shared, 0)
        return self._shared

    def generate_seed(self) -> int:
        self._own = seeds.draw(self._own, 0)
        return self._own

    def spawn(self, worker_id: int, inplace: bool = False) -> SeedGenerator:
        """The generator of one worker."""
        own = seeds.key(self._own, checks.non_negative("worker_id", worker_id))
        child = self if inplace else SeedGenerator(0)
        child._shared, child._own = self._shared, own
        return child


def dist_share_seed(seed: int, process_group: Any = None) -> int:
    """Rank 0's seed. Outside torch.distributed, the one given.

    >>> dist_share_seed(7)
    7
    """
    distributed = require("torch.distributed", "torch", "dist_share_seed")
    if not (distributed.is_available() and distributed.is_initialized()):
        return seed
    shared = [seed]
    distributed.broadcast_object_list(shared, group=process_group)
    return shared[0]
