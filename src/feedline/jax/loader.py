"""`feedline.jax.Loader`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import jax

import feedline
from feedline.core import checks
from feedline.core.buffers import BufferSpec
from feedline.core.extras import require
from feedline.core.stage import Stage, Trait, anywhere, transparent
from feedline.jax.arrays import ToGlobal, over_all_devices, processes_by_rank
from feedline.jax.transport import StoreTransport
from feedline.pipe.base import stage_of
from feedline.run.compile import Compiled
from feedline.run.lanes import Layout
from feedline.stages.maps import Map
from feedline.stages.prefetch import Prefetch


class Loader(feedline.Loader[Any]):
    """A `feedline.Loader` that finds its JAX process, and yields global `jax.Array`s that are placed ahead of time.

    The pipe makes one process's batches, of NumPy arrays. The global batch has the rows of all data-parallel processes.

    >>> import feedline.jax
    >>> loader = feedline.jax.Loader(fl.items(range(6)).batch(2).collate())
    >>> next(iter(loader))
    Array([0, 1], dtype=int32)

    Args:
        sharding: How each array is laid out. Its first axis says which processes read the same rows, and an array with
            fewer axes takes its start. By default the rows are split over all devices.
        depth: How many batches a thread places ahead of the consumer. With 0 there is no thread.
        uneven: `"drop"`, or `"pad"` for `(batch, is_padding)`, where a short batch is filled up and `is_padding` is a
            global array with a flag for each row.
        options: Those of `feedline.Loader`, except `rank`, `world_size` and `group`.
    """

    def __init__(
        self,
        pipe: feedline.Pipe[Any],
        workers: Any = 0,
        seed: int | None = None,
        *,
        sharding: jax.sharding.Sharding | None = None,
        depth: int = 2,
        uneven: Literal["drop", "pad"] = "drop",
        **options: Any,
    ) -> None:
        if taken := sorted(options.keys() & {"rank", "world_size", "group"}):
            raise TypeError(f"feedline.jax.Loader takes its {taken[0]} from the sharding.\nLeave {taken[0]}= out.")
        if sharding is not None and not isinstance(sharding, jax.sharding.Sharding):
            raise TypeError(
                f"sharding must be a jax.sharding.Sharding, not {sharding!r:.60}.\n"
                'Pass, for instance, NamedSharding(mesh, PartitionSpec("data")).'
            )
        checks.one_of("uneven", uneven, ("drop", "pad"))
        self._depth = checks.non_negative("depth", depth)
        sharding = over_all_devices() if sharding is None else sharding
        ranks, process = processes_by_rank(sharding), jax.process_index()
        if (rank := next((rank for rank, peers in enumerate(ranks) if process in peers), None)) is None:
            raise ValueError(
                f"The sharding has no device of process {process}.\nBuild the loader only on its processes."
            )
        # Of the processes that share a rank, the first agrees with the other ranks' first, and so on.
        group = StoreTransport([peers[ranks[rank].index(process)] for peers in ranks], rank)
        self._to_global = ToGlobal(sharding, len(ranks), _batch_size(stage_of("pipe", pipe)), uneven == "pad")
        super().__init__(pipe, workers, seed, group=group, uneven=uneven, **options)

    def _compile(self, layout: Layout) -> Compiled:
        # Above the lanes and the agreement, so that the devices hold only `depth` batches.
        compiled = super()._compile(layout)
        root: Stage = Map(compiled.root, self._to_global, "jax", inline=True)
        if self._depth and not anywhere(Trait.SEEDS_GLOBALS, compiled.root):
            root = Prefetch(root, BufferSpec(self._depth))
        return replace(compiled, root=root)

    def save_args(self) -> Any:
        """The loader as an item for Orbax to save, at the last batch handed over. Every process has to save it.

        >>> import feedline.jax, os, orbax.checkpoint as ocp
        >>> loader, resumed = (feedline.jax.Loader(fl.items(range(4)).batch(2).collate()) for _ in range(2))
        >>> _ = next(iter(loader))
        >>> with ocp.CheckpointManager(os.path.abspath("run")) as manager:
        ...     _ = manager.save(1, args=ocp.args.Composite(data=loader.save_args()))
        ...     manager.wait_until_finished()
        ...     _ = manager.restore(1, args=ocp.args.Composite(data=resumed.restore_args()))
        >>> list(resumed)
        [Array([2, 3], dtype=int32)]
        """
        return _handler().SaveLoader(self.state_dict())

    def restore_args(self, *, allow_changes: bool = False) -> Any:
        """The loader as an item for Orbax to restore in place, on any number of processes. See `save_args`."""
        return _handler().RestoreLoader(self, allow_changes)


def _handler() -> Any:
    require("orbax.checkpoint", "orbax", "Saving a loader with Orbax")
    from feedline.jax import checkpoint

    return checkpoint


def _batch_size(plan: Stage) -> int | None:
    """The size of a full batch, if the plan ends in batches of one size and maps over them."""
    while transparent(plan):
        (plan,) = plan.inputs
    size: int | None = plan.shape()["n"] if plan.name == "batch" else None
    return size
