"""What happens beside the items: effects that wait for the consumer, and counts for statistics.

A stage that reads ahead meets a bad record before the consumer does. If the skip were counted then, a checkpoint
would hold a skip that lies beyond its position. So stages `report` such effects, whoever reads ahead collects them, and
it reports them again when it hands on the item that they came with.

The stage that reports may be far below the one that reads ahead, with generators in between that take no arguments. So
this is the one place where state is kept for each thread. Only `ReadAheadChunk` and the functions here change it.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeAlias

Effect: TypeAlias = Callable[[], None]


class Effects(Protocol):
    def append(self, effect: Effect, /) -> None: ...


class _Reading(threading.local):
    effects: Effects | None = None
    """Where effects are collected. With `None` they take place at once."""
    ahead: bool = False
    """Nobody has asked yet for the item that this thread is reading."""
    congested: bool = False
    """`stop_reading_ahead` has been called."""


reading = _Reading()


def report(effect: Effect) -> None:
    """Call `effect` when the consumer reaches the item that is being read."""
    if reading.effects is None:
        effect()
    else:
        reading.effects.append(effect)


@contextmanager
def effects_into(effects: Effects | None) -> Iterator[None]:
    """Within the block, collect what is reported in a list, or with `None` let it take place at once."""
    outer, reading.effects = reading.effects, effects
    try:
        yield
    finally:
        reading.effects = outer


def demanded() -> bool:
    """Whether the consumer is waiting for the item that this thread is reading."""
    return not reading.ahead


def stop_reading_ahead() -> None:
    """End the chunk that is being read ahead after this item. A fork asks for that when its buffer is full."""
    reading.congested = reading.effects is not None


_counts: Counter[str] = Counter()


def count(name: str) -> None:
    """Count something for the whole process, from any thread."""
    _counts[name] += 1


def counted(name: str) -> int:
    return _counts[name]
