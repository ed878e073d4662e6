"""What one thread spent its time on."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from time import perf_counter, thread_time

MOST_SPANS = 200_000
"""For a whole profile. After that the totals go on, and the timeline ends."""


class Tally:
    __slots__ = ("cpu", "importing", "importing_cpu", "seconds", "turns")

    def __init__(self) -> None:
        self.seconds = self.cpu = 0.0
        self.importing = self.importing_cpu = 0.0
        """The part that went to turns in which a module was imported. That happens once, so it is no bottleneck."""
        self.turns = 0

    def add(self, other: Tally) -> None:
        self.seconds += other.seconds
        self.cpu += other.cpu
        self.importing += other.importing
        self.importing_cpu += other.importing_cpu
        self.turns += other.turns


class Track:
    """A thread works for one thing at a time, so the time between two switches is that thing's own."""

    __slots__ = ("_cpu", "_modules", "_since", "current", "name", "room", "spans", "tallies")

    def __init__(self, name: str, room: list[int]) -> None:
        self.name = name
        self.room = room
        """How many more spans may be kept, in a list so that tracks can share it."""
        self.tallies: dict[Hashable, Tally] = {}
        self.spans: list[tuple[Hashable, float, float]] = []
        self.current: Hashable = None
        self._since = self._cpu = 0.0
        self._modules = 0

    def switch(self, key: Hashable) -> Hashable:
        """Work for `key` from now on, or for nothing if it is `None`. Return what the thread worked for so far."""
        now, cpu, modules, previous = perf_counter(), thread_time(), len(sys.modules), self.current
        if previous is not None:
            if (tally := self.tallies.get(previous)) is None:
                tally = self.tallies[previous] = Tally()
            tally.seconds += now - self._since
            tally.cpu += cpu - self._cpu
            tally.turns += 1
            if modules != self._modules:
                tally.importing += now - self._since
                tally.importing_cpu += cpu - self._cpu
            if self.room[0] > 0:
                self.room[0] -= 1
                self.spans.append((previous, self._since, now))
        self.current, self._since, self._cpu, self._modules = key, now, cpu, modules
        return previous
