"""Running jobs inside a worker that lives in another process, whatever carries its messages."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from feedline.core import events
from feedline.workers.failures import Caught
from feedline.workers.global_seeds import DrawDetector, seed_globals
from feedline.workers.pickling import Parcel, loads_definition
from feedline.workers.pool import Lost, prepare

# Looking for draws costs as much as a small task, so after the first few tasks it is done only now and then.
_WATCHED_TASKS = 16


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


class _Loaded:
    """A job in this worker. A failure to set it up is kept for the first task, and the next task tries again."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load: Callable[[], Any] | None = load
        self._fn: Any = None
        self._prepared = False
        self._failure: BaseException | None = None
        self.tasks = 0
        try:
            self.function()
        except BaseException as error:
            self._failure = error

    def function(self) -> Any:
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
        if self._load is not None:
            self._fn = self._load()
            self._load = None
        if not self._prepared:
            prepare(self._fn)
            self._prepared = True
        return self._fn


class Server:
    """A worker's jobs. `timed[0]` is 1 while one runs.

    `notify(topic, detail)` tells the caller of "retries" of network requests, and once of "draws" from a global random
    generator.
    """

    def __init__(self, timed: Any, notify: Callable[[str, Any], None]) -> None:
        seed_globals(int.from_bytes(os.urandom(8)))
        self._timed = timed
        self._notify = notify
        self._told_of_draws = False
        self._retries = events.counted("retries")
        self._jobs: dict[int, _Loaded] = {}
        self._failure: BaseException | None = None

    def initialize(self, initializer: Callable[[], object]) -> None:
        """If the initializer fails, so does every task."""
        try:
            initializer()
        except BaseException as error:
            self._failure = error

    def load(self, number: int, load: Callable[[], Any]) -> None:
        if self._failure is None:
            self._jobs[number] = _Loaded(load)

    def define(self, definition: bytes | memoryview) -> None:
        try:
            loads_definition(definition)
        except Exception:  # the payload that needs the class reports that it is missing
            sys.excepthook(*sys.exc_info())

    def run(self, number: int, unpack: Callable[[], Any], beacon: Any) -> tuple[bool, Parcel, float]:
        """Return whether the task succeeded, its result or `Caught` exception, and the seconds in the function."""
        try:
            result, seconds = self._call(number, unpack, beacon)
            try:
                return True, Parcel(result, reply=True), seconds
            except Exception as error:
                raise Lost.in_transit("gave a result that cannot be pickled", error) from None
        except BaseException as error:
            return False, Parcel(Caught(error), reply=True), 0.0
        finally:
            if more := events.counted("retries") - self._retries:
                self._retries += more
                self._notify("retries", more)
            flush_output()

    def _call(self, number: int, unpack: Callable[[], Any], beacon: Any) -> tuple[Any, float]:
        if self._failure is not None:
            raise self._failure
        job = self._jobs[number]
        fn = job.function()
        try:
            payload = unpack()
        except Exception as error:
            raise Lost.in_transit("cannot be unpickled in a worker", error) from None
        job.tasks += 1
        due = job.tasks <= _WATCHED_TASKS or job.tasks % _WATCHED_TASKS == 0
        detector = (
            DrawDetector() if due and not self._told_of_draws and not getattr(fn, "seeds_globals", False) else None
        )
        self._timed[0] = 1
        began = time.perf_counter()
        try:
            result = fn(payload, beacon)
        finally:
            seconds = time.perf_counter() - began
            self._timed[0] = 0
            beacon[0] = beacon[1] = beacon[2] = -1
        if detector is not None and (drawn := detector.drawn()):
            self._notify("draws", " and ".join(drawn))
            self._told_of_draws = True
        return result, seconds
