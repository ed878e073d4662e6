"""What ranks need of a framework in order to agree: the minimum or the sum of a few integers."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, TypeAlias

Operation: TypeAlias = Literal["MIN", "SUM"]

Reduce: TypeAlias = Callable[[list[int], Operation], list[int]]
"""Combines each of this rank's 64-bit integers with those of all the others, and waits for them as long as it takes.

All ranks call it equally often, with the same operation and as many values. It raises `RuntimeError` if it learns that
another rank has died or dropped its connection. Dropping the function is what closes the connection.
"""


class Transport(ABC):
    """This process's way to the other data-parallel ranks. A loader takes one as its `group`."""

    rank: int
    size: int

    @abstractmethod
    def connect(self, name: str, given_up: Callable[[], bool]) -> Reduce:
        """Make a connection that no other collective uses. It is called and used on a thread of its own.

        A rank may connect under one name many times, and its `n`-th connection meets the others' `n`-th. If `given_up`
        turns true while it waits for them, raise `ConnectionError` and leave that attempt uncounted.
        """


def poll(done: Callable[[], bool], longest_pause: float) -> None:
    """Wait without blocking inside a library, where a thread that wakes while Python exits can abort the process."""
    pause = 0.0005
    while not done():
        time.sleep(pause)
        pause = min(2 * pause, longest_pause)
