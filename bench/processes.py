"""Calls that need a process of their own: another TorchData, or a clean reading of memory."""

import functools
import multiprocessing
import re
import resource
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

TORCHDATA_09 = Path(sys.prefix, "torchdata-0.9")


def _prepare(folder: Path | None) -> None:
    # A spawned process would pass its start method on, and peers are to run with the platform's default.
    multiprocessing.set_start_method(None, force=True)
    if folder is not None:
        sys.path.insert(0, str(folder))
        warnings.filterwarnings("ignore", module="torchdata")


def _process(folder: Path | None = None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (folder,))


_lasting_process = functools.cache(_process)


def call_beside(folder: Path, fn: Callable[..., Any], *arguments: Any) -> Any:
    """Call `fn` in a lasting process whose imports look in `folder` first."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is missing. Run `make bench`, which installs the peers.")
    return _lasting_process(folder).submit(fn, *arguments).result()


def call_apart(fn: Callable[..., Any], *arguments: Any) -> Any:
    """Call `fn`, which must be module-level, in a new process."""
    with _process() as process:
        return process.submit(fn, *arguments).result()


def _peak_after(fn: Callable[..., Any], *arguments: Any) -> int:
    fn(*arguments)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux ru_maxrss starts at the parent's size.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory(fn: Callable[..., Any], *arguments: Any) -> int:
    """The peak resident bytes of a new process that calls `fn`, which must be module-level."""
    return call_apart(_peak_after, fn, *arguments)
