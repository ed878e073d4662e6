"""Which host runs which lane."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from feedline.workers.remote import RemotePool


class Assignment:
    """Spreads one run's lanes evenly over the workers that a pool has, which on a cluster come and go."""

    def __init__(self, pool: RemotePool) -> None:
        self.pool = pool
        self._workers: dict[object, int] = {}
        self._loads: Counter[int] = Counter()
        self.unstarted: dict[object, Callable[[], None]] = {}
        """For each lane that is open and has asked for nothing yet, the function that asks."""

    def start_all(self) -> None:
        """Set all lanes to work, so that they fill their buffers side by side, and not each in its turn."""
        for start in list(self.unstarted.values()):
            start()

    @property
    def lanes(self) -> int:
        return max(1, len(self._workers) + len(self.unstarted))

    def assign(self, lane: object) -> int:
        self.release(lane)
        worker = self._workers[lane] = min(self.pool.usable_workers(), key=self._loads.__getitem__)
        self._loads[worker] += 1
        return worker

    def release(self, lane: object) -> None:
        self.unstarted.pop(lane, None)
        if (worker := self._workers.pop(lane, None)) is not None:
            self._loads[worker] -= 1

    def would_move(self, lane: object) -> bool:
        """Whether a worker has joined that has at least two lanes fewer than this lane's."""
        own = self._loads[self._workers[lane]]
        return own > 1 and own - min(map(self._loads.__getitem__, self.pool.usable_workers())) > 1
