"""The datapipes that concern workers, ranks and devices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any, Self

from feedline.core import checks
from feedline.core.buffers import BufferSize
from feedline.core.stage import WHOLE, Share
from feedline.datapipes import utils
from feedline.datapipes.base import T_co
from feedline.datapipes.planning import Input, Planned, Planner, datapipe
from feedline.pipe import Pipe

_DEFAULT_GROUP, _RANKS_GROUP = 1, 2
"""The values of torch's `SHARDING_PRIORITIES`."""


@datapipe("sharding_filter")
class ShardingFilter(Planned[T_co]):
    """`Pipe.sharding_filter`: the place where a loader splits the stream.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> shard = IterableWrapper(range(5)).sharding_filter()
    >>> shard.apply_sharding(2, 1)
    >>> list(shard)
    [1, 3]
    """

    source_datapipe: Input
    sharding_group_filter: Any = None

    _groups: Any = field(default=None, init=False)
    _seed: int | None = field(default=None, init=False)

    def apply_sharding(self, num_of_instances: int, instance_id: int, sharding_group: Any = _DEFAULT_GROUP) -> None:
        """Make a `for` loop over any datapipe that contains this one yield one shard. Groups subdivide each other."""
        count = checks.positive("num_of_instances", num_of_instances)
        if checks.non_negative("instance_id", instance_id) >= count:
            raise ValueError(f"instance_id must be below num_of_instances={count}, not {instance_id}.")
        groups = {**(self._groups or {}), int(sharding_group): Share(instance_id, count)}
        if len(groups) > 1 and _DEFAULT_GROUP in groups:
            raise RuntimeError(
                "This datapipe would be split twice: in the default sharding group, and in another.\n"
                "Leave the call of apply_sharding out: torch's DataLoader makes it."
            )
        self._groups = groups

    @property
    def share(self) -> Share:
        whole = WHOLE
        for group, part in sorted((self._groups or {}).items()):
            if self.sharding_group_filter in (None, group):
                whole = Share(whole.lane * part.lanes + part.lane, whole.lanes * part.lanes)
        return whole

    @property
    def splits_ranks(self) -> bool:
        return self.sharding_group_filter in (None, _RANKS_GROUP)

    def set_seed(self, seed: int) -> Self:
        """Take the seed of the next pass, which all shards must have in common."""
        self._seed = seed
        return self

    def set_shuffle(self, shuffle: bool = True) -> Self:
        """Does nothing. torch gives its seed only to datapipes that have this method."""
        return self

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.source_datapipe).sharding_filter()

    def __len__(self) -> int:
        return int(self.share.of(super().__len__()) or 0)


@datapipe("sharding_round_robin_dispatch")
class ShardingRoundRobinDispatcher(Planned[T_co]):
    """Passes its input on. A loader reads the source in one process anyway, and deals the work to its workers.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").sharding_round_robin_dispatch())
    ['a', 'b']
    """

    source_datapipe: Input
    sharding_group_filter: Any = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.source_datapipe)


@datapipe("fullsync")
class FullSync(Planned[T_co]):
    """`Pipe.fullsync`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").fullsync())
    ['a', 'b']
    """

    datapipe: Input
    timeout: float = 1800

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.datapipe).fullsync(self.timeout)


@datapipe("prefetch")
class Prefetcher(Planned[T_co]):
    """`Pipe.prefetch`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").prefetch())
    ['a', 'b']
    """

    source_datapipe: Input
    buffer_size: BufferSize = 10

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.source_datapipe).prefetch(self.buffer_size)


def _pin(fn: Callable[[Any, Any], Any], device: Any, item: Any) -> Any:
    return fn(item, device)


@datapipe("pin_memory")
class PinMemory(Planned[T_co]):
    """`Pipe.pin_memory`, or `pin_memory_fn(item, device)` on a thread that runs ahead.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").pin_memory(pin_memory_fn=lambda item, device: item * 2))
    ['aa', 'bb']
    """

    source_datapipe: Input
    device: Any = None
    pin_memory_fn: Callable[[Any, Any], Any] = utils.pin_memory_fn

    def _plan(self, plan: Planner) -> Pipe[Any]:
        pipe, fn = plan(self.source_datapipe), checks.function("pin_memory_fn", self.pin_memory_fn)
        if fn is utils.pin_memory_fn:
            return pipe.pin_memory()
        return pipe.map(partial(_pin, fn, self.device), inline=True).prefetch(2)
