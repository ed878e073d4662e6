"""Sizing a pool while it runs. The stream does not depend on the size, so a wrong guess costs only time."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from feedline.workers.pool import Pool

_PERIOD = 0.04
_STARVED = 0.1
"""The share of the consumer's time spent waiting for the pool, above which more workers are wanted."""
_IDLE_SECONDS = 20.0
"""How long a pool has to be mostly idle before it shrinks. Workers may take seconds to come back."""
_SHORTEST_REST, _LONGEST_REST = 2, 128


class Period(NamedTuple):
    seconds: float
    wait_per_item: float
    starved: bool
    busy: float
    """The mean number of workers that were inside the function."""
    cpus: float
    """The mean number of CPUs that this process used."""


class Tuner:
    """Grows a pool of processes, up to `most`, while all are busy and the consumer waits. Shrinks an idle one."""

    def __init__(self, pool: Pool, most: int) -> None:
        self._pool, self._most = pool, most
        self._idle = 0.0
        self._unsettled = 0
        self._begin()

    def _begin(self) -> None:
        self._began, self._cpu_began = time.perf_counter(), time.process_time()
        self._chunks = self._items = 0
        self._worked = self._waited = 0.0

    def observe(self, items: int, worked: float, waited: float) -> None:
        """Take note of a chunk: the seconds that a worker spent on it, and those that the consumer waited for it."""
        if self._unsettled > 0:
            self._unsettled -= 1
            self._begin()
            return
        self._chunks += 1
        self._items += items
        self._worked += worked
        self._waited += waited
        if self._chunks >= 2 * self._pool.size and (seconds := time.perf_counter() - self._began) >= _PERIOD:
            period = Period(
                seconds,
                self._waited / max(1, self._items),
                self._waited > _STARVED * seconds,
                self._worked / seconds,
                (time.process_time() - self._cpu_began) / seconds,
            )
            self._begin()
            self._adjust(period)

    def _resize(self, size: int) -> None:
        size = max(1, min(size, self._most))
        if size != self._pool.size:
            self._unsettled = self._pool.size  # the chunks under way ran at the old size
            self._pool.resize(size)

    def _adjust(self, period: Period) -> None:
        # Just after a doubling at most half are busy, so this also waits for the new ones to start.
        if period.starved and period.busy > 0.6 * self._pool.size:
            self._resize(2 * self._pool.size)
        self._shrink_if_idle(period)

    def _shrink_if_idle(self, period: Period) -> None:
        idle = not period.starved and period.busy < 0.3 * self._pool.size
        # One long pause, such as a validation pass, says little.
        self._idle = self._idle + min(period.seconds, _IDLE_SECONDS / 4) if idle else 0.0
        if self._idle >= _IDLE_SECONDS:
            self._idle = 0.0
            self._resize(math.ceil(self._pool.size / 2))


class ThreadTuner(Tuner):
    """A thread that waits for the GIL looks as busy as one that works, so each change is a trial.

    It stands if it shortens the consumer's wait. After one that fails, the next comes twice as late.
    """

    def __init__(self, pool: Pool, most: int, cpus: int) -> None:
        super().__init__(pool, most)
        self._cpus = cpus
        self._trial: tuple[int, Period] | None = None
        """The size before the change that is on trial, and the last period at that size."""
        self._rest, self._pause = 0, _SHORTEST_REST
        self._needed_for = 0
        """The periods for which this size counts as needed, since a trial with too few threads is costly."""

    def _adjust(self, period: Period) -> None:
        if self._trial is not None and not self._judge(period, *self._trial):
            return
        self._needed_for -= 1
        if self._rest > 0:
            self._rest -= 1
        elif period.starved:
            self._try(period)
        self._shrink_if_idle(period)

    def _judge(self, period: Period, old_size: int, old: Period) -> bool:
        self._trial = None
        growth = self._pool.size / old_size
        more_are_better = _pays(old, period, growth) if growth > 1 else _pays(period, old, 1 / growth)
        if more_are_better:
            self._needed_for = _LONGEST_REST
        if more_are_better == (growth > 1):
            self._pause = _SHORTEST_REST
            return True
        self._resize(old_size)
        self._rest, self._pause = self._pause, min(2 * self._pause, _LONGEST_REST)
        return False

    def _try(self, period: Period) -> None:
        size = self._pool.size
        cpus_to_spare = period.cpus < 0.85 * self._cpus
        # Threads that mostly wait cost nothing, and neither do those that have a CPU each.
        if size > 1 and self._needed_for <= 0 and period.cpus > 0.7 and (size > self._cpus or cpus_to_spare):
            self._resize(size // 2)
        elif size < self._cpus or cpus_to_spare:
            # With little CPU in use, neither the GIL nor the cores can be in the way of a long stride.
            stride = max(2.0, min(8.0, 1 / max(period.cpus, 0.01))) if self._pause == _SHORTEST_REST else 2.0
            within_cpus = max(self._cpus, size + 1, round(size * self._cpus / max(period.cpus, 0.01)))
            self._resize(min(round(size * stride), within_cpus))
        if self._pool.size != size:
            self._trial = size, period


def _pays(fewer: Period, more: Period, factor: float) -> bool:
    """Whether `factor` times the threads were worth it. Twice as many have to cut the wait by a tenth.

    A machine's speed drifts by more than that. A real gain also shows as more CPU in use, so a small one needs both.
    """
    gain = fewer.wait_per_item / max(more.wait_per_item, 1e-12)
    return bool(gain >= factor**0.7 or (gain >= factor**0.15 and more.cpus >= 1.05 * fewer.cpus))
