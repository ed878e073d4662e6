"""Ways to run a function on a pool, and to watch processes from outside."""

import subprocess
import sys
import textwrap
import time

import psutil

from feedline.workers.pool import Job


def call(function, beacon):
    beacon[0], beacon[1], beacon[2] = 4, 1, 77
    return function()


CALL = Job(call, "call")


def run(pool, function):
    return pool.submit(CALL, function).result()


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return True


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def script(source, **options):
    """Start a program that has no `__main__` guard, in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def output_of(source, **options):
    with script(source, **options) as program:
        out, err = program.communicate()
    assert (program.returncode, err) == (0, "")
    return out.splitlines()


def is_shared(array):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:feedline" in line]
    return any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in spans)
