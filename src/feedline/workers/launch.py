"""Starting and ending one worker process.

Each worker leads a process group of its own. Signals for the trainer's group pass it by, and whatever programs it has
started end with it.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from feedline.workers import child, confinement
from feedline.workers.serving import flush_output

_BOOT = (
    "import sys; sys.path[:] = sys.argv[5:]; from feedline.workers.child import main; main(*map(int, sys.argv[1:5]))"
)


class Process:
    """A child of this process. Start it from a thread that outlives it: Linux ends it when that thread ends."""

    def __init__(self, fds: tuple[int, int, int], inherited: dict[int, Any] | None) -> None:
        self._popen = _spawn(fds) if inherited is None else None
        self.pid = self._popen.pid if self._popen is not None else _fork(fds, inherited)
        self._status: int | None = None
        #: Whether a signal has stopped it, as of the last call of `has_ended`.
        self.stopped = False

    def has_ended(self) -> bool:
        self._reap(os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        return self._status is not None

    def _reap(self, options: int) -> None:
        if self._status is not None:
            return
        try:
            pid, status = os.waitpid(self.pid, options)
        except ChildProcessError:  # the application reaps all children itself
            pid, status = self.pid, 0
        if pid and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
            self.stopped = os.WIFSTOPPED(status)
        elif pid:
            self._status = os.waitstatus_to_exitcode(status)
            if self._popen is not None:
                self._popen.returncode = self._status
            self._signal_group()

    def _signal_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def kill(self) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._signal_group()

    def cause_of_death(self) -> str:
        if self._status is None:
            return "closed its connection"
        if self._status >= 0:
            return f"exit status {self._status}"
        with contextlib.suppress(ValueError):
            return signal.Signals(-self._status).name
        return f"signal {-self._status}"


def wait_for(processes: Sequence[Process], seconds: float) -> bool:
    """Whether all have ended within that time. One that is stuck in the kernel may never end, even when killed."""
    deadline, pause = time.monotonic() + seconds, 0.0005
    while sum(not process.has_ended() for process in processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.01)
    return True


def _spawn(fds: tuple[int, int, int]) -> subprocess.Popen[bytes]:
    options = [f"-W{option}" for option in sys.warnoptions] + ["-O"] * sys.flags.optimize
    options += ["-B"] * sys.dont_write_bytecode + ["-Xutf8"] * bool(sys.flags.utf8_mode)
    arguments = [*map(str, (os.getpid(), *fds)), *map(str, sys.path)]
    return subprocess.Popen(
        [sys.executable, *options, "-c", _BOOT, *arguments],
        stdin=subprocess.DEVNULL,
        pass_fds=fds,
        env={**os.environ, **confinement.thread_limits(os.environ)},
        process_group=0,
    )


def _fork(fds: tuple[int, int, int], inherited: dict[int, Any] | None) -> int:
    parent = os.getpid()
    flush_output()  # or both processes would write what is buffered
    kept = _thread_local_values()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, of which the pool's own is one
        pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            gc.freeze()  # a collection would copy every page of the trainer's, and finalise its garbage
            child.main(parent, *fds, inherited)
        finally:
            os._exit(1)
    del kept
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    return pid


def _thread_local_values() -> list[Any]:
    """What every thread holds in the libraries' thread-local variables, to keep it alive through a fork.

    A child drops the values of all threads but the one that forked. A finaliser that waits for threads of its own, as
    that of PyAV's colour converter does, would then wait for ever, since a child has none of them.
    """
    variables = [
        value
        for module in list(sys.modules.values())
        if type(module) is ModuleType
        for value in list(vars(module).values())
        if type(value) is threading.local
    ]
    return [list(by_thread.values()) for by_thread in gc.get_referents(*variables) if type(by_thread) is dict]
