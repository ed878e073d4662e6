"""Runs the parsers on generated files, beside a reference library: `python -m tests.io.fuzz [--seconds 600]`.

A parser may give the right records or an error that names the file, within a cap on time and on memory. Each case
follows from its number, so `--only csv_text --first 123 --cases 1` repeats a failure.
"""

import argparse
import logging
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from itertools import count, islice
from pathlib import Path

from tests.io.fuzz import archives, braces, states, tables, texts, token_files

CHECKS = {
    check.__name__: check
    for check in (
        archives.tar,
        archives.tfrecord,
        archives.example,
        texts.json_document,
        texts.json_lines,
        tables.csv_text,
        tables.csv_layout,
        braces.braces,
        token_files.megatron,
        token_files.npy,
        token_files.mds,
        token_files.arrow,
        token_files.parquet,
        states.state,
        states.released_state,
    )
}
CPU_SECONDS_FOR_A_CASE = 5
EXTRA_BYTES = 1 << 29


def out_of_time(*_):
    raise TimeoutError(f"The case took more than {CPU_SECONDS_FOR_A_CASE} s.")


def cap_memory():
    """Only Linux tells the present size and enforces the limit."""
    if sys.platform == "linux":
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + EXTRA_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, help="how many to run for each parser")
    parser.add_argument("--seconds", type=float, default=600, help="stop after this long, unless --cases is given")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGVTALRM, out_of_time)
    warnings.simplefilter("ignore")
    indexes = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = indexes.name
    for name in options.only:  # Libraries load, and reserve their address space, before the caps apply.
        CHECKS[name](random.Random(0))
    cap_memory()
    deadline, done, failures = time.monotonic() + options.seconds, 0, 0
    for number in islice(count(options.first), options.cases):
        if failures >= 10 or (options.cases is None and time.monotonic() > deadline):
            break
        for name in options.only:
            signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS_FOR_A_CASE)
            try:
                CHECKS[name](random.Random(f"{name} {number}"))
            except Exception:
                failures += 1
                print(f"--only {name} --first {number} --cases 1\n{traceback.format_exc(-2)[-1500:]}")
        done += 1
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(f"{done:,} cases for each of {len(options.only)} parsers, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
