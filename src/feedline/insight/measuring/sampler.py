"""A thread that looks in on a run: is the GIL free, how full are the buffers, and is the time up?"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable

_NAP = 0.002


def _blocks() -> int:
    """How often this thread has blocked, or 0 where the system does not tell."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class Sampler:
    """Naps, and sees whether it has to queue for the GIL when it wakes.

    The nap blocks the thread once and the queue blocks it again, and unlike a delay, that count does not grow when the
    machine is busy. Without the count, only waits that last until the interpreter forces a switch are seen.
    """

    def __init__(self, look: Callable[[float], object]) -> None:
        self._look = look
        self._stopped = False
        self.gil_seconds = 0.0
        """For how long some other thread held the GIL."""
        self._thread = threading.Thread(target=self._run, name="feedline profile", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        self._stopped = True
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped:
            before, began = _blocks(), time.perf_counter()
            time.sleep(_NAP)
            blocks, now = _blocks() - before, time.perf_counter()
            if blocks > 1 or (not blocks and now - began > _NAP + 0.8 * sys.getswitchinterval()):
                self.gil_seconds += now - began
            self._look(now)
