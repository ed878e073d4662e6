"""What `Loader.stats` reports, and the progress bar."""

from __future__ import annotations

from time import perf_counter

from feedline.core import events
from feedline.core.run_state import Resources
from feedline.run.driver import Driver


class Meter:
    """Adds up the passes of one loader. It only reads what the driver keeps anyway, so it costs nothing per item."""

    def __init__(self, resources: Resources, progress: bool) -> None:
        self._resources, self._progress = resources, progress
        self._items = 0
        self._seconds = self._waited = 0.0
        self._retries_before = events.counted("retries")
        self._restarts: dict[object, int] = {}
        self._current: tuple[Driver, float | None] | None = None

    def watch(self, driver: Driver) -> None:
        self._current = driver, None
        driver.on_mark = self._start_clock
        driver.on_end.insert(0, self._add)
        if self._progress:
            from feedline.loader.progress import show_progress

            show_progress(driver)

    def _start_clock(self, driver: Driver) -> None:
        """A pass counts from when its first item was asked for, which after `advance` may be much later."""
        driver.on_mark = None
        if self._current is not None and self._current[0] is driver:
            self._current = driver, perf_counter() - driver.waited

    def _totals(self) -> tuple[int, float, float]:
        if (current := self._current) is None:
            return self._items, self._seconds, self._waited
        driver, began = current
        seconds = 0.0 if began is None else perf_counter() - began
        return self._items + driver.handed, self._seconds + seconds, self._waited + driver.waited

    def _add(self, driver: Driver) -> None:
        if self._current is not None and self._current[0] is driver:
            (self._items, self._seconds, self._waited), self._current = self._totals(), None
        self.settle()

    def settle(self) -> None:
        """Note the pools' restarts, which are gone once the pools close."""
        self._restarts |= {pool: pool.restarts for pool in self._resources.values() if hasattr(pool, "restarts")}

    def read(self) -> dict[str, float]:
        self.settle()
        items, seconds, waited = self._totals()
        return {
            "items": items,
            "seconds": seconds,
            "items_per_second": items / seconds if seconds else 0.0,
            "wait_share": min(1.0, waited / seconds) if seconds else 0.0,
            "retries": events.counted("retries") - self._retries_before,
            "worker_restarts": sum(self._restarts.values()),
        }
