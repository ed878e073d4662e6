"""Simulated work, for tests of what measures time.

`work` returns at once and moves the calling thread's clocks on by far more than a test may take. So whatever the
machine really spends, on the test or on other processes, cannot change a verdict.
"""

import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from feedline.insight.measuring import hosts, jobs, recording, tracks
from feedline.loader import meter
from feedline.run import driver

LONG = 10_000.0

_wall, _cpu, _gil = Counter(), Counter(), Counter()


def work(seconds=LONG, *, cpu=False, gil=False):
    if tracks.perf_counter is not _perf_counter:  # In a worker process.
        install(pytest.MonkeyPatch())
    for clock, moves in (_wall, True), (_cpu, cpu or gil), (_gil, gil):
        clock[threading.current_thread()] += seconds * moves


def _perf_counter():
    return time.perf_counter() + _wall[threading.current_thread()]


def _thread_time():
    return time.thread_time() + _cpu[threading.current_thread()]


def _time():
    return time.time() + _wall[threading.current_thread()]


def _whole_run():
    """Threads work side by side, but hold the GIL in turn."""
    return time.perf_counter() + max([*_wall.copy().values(), sum(_gil.copy().values())])


def install(patch):
    for clock in _wall, _cpu, _gil:
        clock.clear()
    for module in tracks, driver, meter:
        patch.setattr(module, "perf_counter", _perf_counter)
    patch.setattr(tracks, "thread_time", _thread_time)
    for module in jobs, hosts:
        patch.setattr(module, "time", SimpleNamespace(perf_counter=_perf_counter, thread_time=_thread_time, time=_time))
    patch.setattr(recording, "time", SimpleNamespace(perf_counter=_whole_run, time=time.time))
    patch.setattr(recording.Recording, "gil_seconds", property(lambda _: sum(_gil.copy().values())))
