"""A junction as its consumer has met it, when its branches are read ahead.

Workers and prefetching read each branch early, and by amounts that depend on timing. The ledger goes through the same
reads later, in the order of a run that reads nothing ahead. So the limit is passed, and a skipped error is reported, at
the same item in both.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from feedline.core.context import Pass
from feedline.core.events import Effect
from feedline.core.marks import Position
from feedline.core.traces import Trace
from feedline.stages.branching.junction import Junction
from feedline.stages.branching.limit import Limit, Queue

Place: TypeAlias = "tuple[int, Trace, Position, int]"
"""An item's index in the input, its trace, a position of the input at or before it, and its size if that counts."""


class Ledger:
    def __init__(self, junction: Junction, run: Pass, readers: Iterable[Queue], reached: Place | None) -> None:
        self._run, self._limit = run, Limit(junction)
        self._lock = threading.RLock()
        self._coming: deque[tuple[int, Place | None, Sequence[Queue], list[Effect]]] = deque()
        self._accounts = {reader: Queue(reader.branch) for reader in readers}
        for reader, account in self._accounts.items():
            account.waiting.extend(place for place, _ in reader.waiting.copy())
            account.bytes_put = sum(place[3] for place in account.waiting)
        self.reached = reached
        """The furthest item that the consumer's demand has made the junction read."""

    def expect(self, index: int, place: Place | None, owners: Sequence[Queue], effects: list[Effect]) -> None:
        """Note a read of the input. The one that met its end, or an error, has no place."""
        self._coming.append((index, place, owners, effects))

    def reach(self, reader: Queue | None, index: int) -> None:
        """The consumer has come to where `reader` had read the input up to `index`, and taken what was its own."""
        coming, limit = self._coming, self._limit
        with self._lock:
            accounts = self._accounts
            leader = None if reader is None else accounts.get(reader)
            while coming and coming[0][0] <= index:
                _, place, owners, effects = coming.popleft()
                for effect in effects:
                    effect()
                if place is None:
                    continue
                owed = [accounts[owner] for owner in owners if owner in accounts]
                limit.room -= 1
                error = None
                if limit.room < 0 and limit.blocks(leader, owed, accounts.values()) and not self._run.replaying:
                    error = leader and limit.error(leader, accounts.values())
                for account in owed:
                    account.waiting.append(place)
                    account.bytes_put += place[3]
                self.reached = place
                if error:
                    raise error
                if leader is not None and leader.waiting:
                    leader.bytes_taken += leader.waiting.popleft()[3]
            while leader is not None and leader.waiting and leader.waiting[0][0] <= index:
                leader.bytes_taken += leader.waiting.popleft()[3]

    def forget(self, reader: Queue) -> None:
        self._accounts = {other: account for other, account in self._accounts.items() if other is not reader}
