"""What happens beside the items: effects that wait for the consumer, and counts for statistics.

A stage that reads ahead meets a skipped record before the consumer does. It gathers the effects that stages report
meanwhile, and reports them again when it hands on the item that they came with.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

Effect: TypeAlias = Callable[[], None]


class _Reading(threading.local):
    effects: list[Effect] | None = None
    """Where effects gather. With `None` they take place at once."""
    ahead: bool = False
    """Nobody has asked yet for the item that this thread is reading."""
    congested: bool = False
    """Set by a stage that would have raised for a full buffer, had the item been asked for. Reading ahead stops."""


reading = _Reading()


def report(effect: Effect) -> None:
    """Call `effect` when the consumer reaches the item that is being read."""
    if reading.effects is None:
        effect()
    else:
        reading.effects.append(effect)


_counts: Counter[str] = Counter()


def count(name: str) -> None:
    """Count something for the whole process, from any thread."""
    _counts[name] += 1


def counted(name: str) -> int:
    return _counts[name]
