"""Timeouts. A worker has stalled when its beacon has stood still for too long."""

import time
from collections.abc import Sequence

from feedline.workers.pool import UNTIMED, Lost

_LONGEST_INTERVAL = 0.25
# A longer gap between two looks means that the watcher was suspended, and most likely the worker with it.
_LONGEST_GAP = 1.0


def look_interval(timeout: float | None) -> float:
    """How often to look at the beacons."""
    return _LONGEST_INTERVAL if timeout is None else min(timeout / 8, _LONGEST_INTERVAL)


class StallClock:
    """Measures for how long one worker's beacon has not changed."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._seen: object = None
        self._looked = 0.0
        self._still = 0.0

    def lasts(self, condition: object) -> bool:
        """Note the present condition, and return whether it has held for too long. `None` never has."""
        now = time.monotonic()
        self._still = self._still + min(now - self._looked, _LONGEST_GAP) if condition == self._seen else 0.0
        self._seen, self._looked = condition, now
        return condition is not None and self._still > self._timeout

    def look(self, task: object, beacon: Sequence[int]) -> Lost | None:
        """Note what the worker is at while it runs `task`, and return the error if it has been at that too long."""
        place = tuple(beacon)
        if not self.lasts((task, place)) or not place or place[1] == UNTIMED:
            return None
        return Lost.at(place, f"ran for more than timeout={self._timeout:g} s", timed_out=True)
