"""What a new worker process does first: signals, native threads, memory, and ending with its parent."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping

#: Meant for the trainer, which may want to save its state first. Schedulers send them to every process of a job.
TRAINER_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FOLLOW_OPENMP = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_INDEPENDENT = ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "OPENCV_FOR_THREADS_NUM", "RAYON_NUM_THREADS")


def thread_limits(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that hold native libraries to one thread, apart from what the user has decided."""
    names = _INDEPENDENT if "OMP_NUM_THREADS" in environment else _INDEPENDENT + _FOLLOW_OPENMP
    limits = {name: "1" for name in names if name not in environment}
    if "RAYON_NUM_THREADS" in limits and "TOKENIZERS_PARALLELISM" not in environment:
        limits["TOKENIZERS_PARALLELISM"] = "false"  # Handing each call to a pool of one thread only costs time.
    return limits


def limit_loaded_libraries() -> None:
    """After a fork, libraries have read their variables long ago."""
    limits = thread_limits(os.environ)
    os.environ.update(limits)
    if "OMP_NUM_THREADS" not in limits:
        return
    import threadpoolctl

    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        if library.user_api == "openmp" or f"{library.internal_api.upper()}_NUM_THREADS" in limits:
            library.set_num_threads(1)
    if "torch" in sys.modules and "MKL_NUM_THREADS" in limits:
        sys.modules["torch"].set_num_threads(1)


def keep_freed_memory() -> None:
    """Have glibc reuse one batch's memory for the next. It would hand it back, and fault it in again page by page."""
    tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if sys.platform == "linux" and not tuned and "_threshold" not in os.environ.get("GLIBC_TUNABLES", ""):
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def ignore_trainer_signals() -> None:
    """The worker is born with them blocked. A handler, unlike SIG_IGN, is not passed on to programs that it runs."""
    signal.set_wakeup_fd(-1)
    for number in TRAINER_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it prints from outside the terminal's foreground group
    os.register_at_fork(after_in_child=_heed_trainer_signals)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, TRAINER_SIGNALS)


def _heed_trainer_signals() -> None:
    for number in TRAINER_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def end_with(parent: int) -> None:
    """Die when the parent does. On Linux the kernel sees to it, even if this process is stuck with the GIL held."""
    by_kernel = False
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            by_kernel = ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) == 0
    if not by_kernel:
        threading.Thread(target=_watch, args=(parent,), name="feedline-parent", daemon=True).start()
    elif os.getppid() != parent:
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
