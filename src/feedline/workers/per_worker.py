"""Functions that each worker builds for itself."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from feedline.core import checks

P = ParamSpec("P")
R = TypeVar("R")


class _Thread(threading.local):
    in_pool = False


_thread = _Thread()
_by_key: weakref.WeakValueDictionary[bytes, PerWorker[Any, Any]] = weakref.WeakValueDictionary()


def become_pool_thread() -> None:
    """Make the calling thread a worker of its own. All other threads of a process count as one."""
    _thread.in_pool = True


class PerWorker(Generic[P, R]):
    """What `per_worker` returns."""

    def __init__(self, factory: Callable[[], Callable[P, R]], key: bytes) -> None:
        self.factory = factory
        self.__name__ = getattr(factory, "__name__", type(factory).__name__)
        self._key = key
        # By process id: a forked child neither uses nor finalises what its parent built.
        self._built: dict[int, tuple[threading.Lock, threading.local, dict[str, Any]]] = {}
        _by_key[key] = self

    def prepare(self) -> Callable[P, R]:
        """Build this worker's function, unless it has one, and return it."""
        pid = os.getpid()
        lock, of_thread, of_process = self._built.get(pid) or self._built.setdefault(
            pid, (threading.Lock(), threading.local(), {})
        )
        home = of_thread.__dict__ if _thread.in_pool else of_process
        if not home:
            with threading.Lock() if _thread.in_pool else lock:
                if not home:
                    home["fn"] = self._build()
        fn: Callable[P, R] = home["fn"]
        return fn

    def _build(self) -> Callable[P, R]:
        try:
            if not callable(fn := self.factory()):
                raise TypeError(f"{self!r} built {fn!r}, which is not callable.\nReturn the function for each item.")
        except Exception as error:
            # Inside another function it is built by the first item, and would pass for that item's fault.
            vars(error)["skippable"] = False
            raise
        return fn

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.prepare()(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.factory, self._key)

    def __repr__(self) -> str:
        return f"per_worker({self.__name__})"


def _arrive(factory: Callable[[], Any], key: bytes) -> PerWorker[Any, Any]:
    """Stages that share one `per_worker` in the plan share it in the worker too, though they travel apart."""
    return _by_key.get(key) or PerWorker(factory, key)


def per_worker(factory: Callable[[], Callable[P, R]]) -> PerWorker[P, R]:
    """Make a function that each worker builds once, by calling `factory()`.

    Use it for what is slow to build, cannot be pickled or must not be shared: a tokenizer, a model, a connection.
    Each worker process and each pool thread has its own; with no workers there is one. Building does not count
    towards `timeout`, and `on_error` never skips its failure.

    >>> import re
    >>> words = per_worker(lambda: re.compile("[a-z]+").findall)
    >>> words("to be, or not")
    ['to', 'be', 'or', 'not']
    """
    return PerWorker(checks.function("factory", factory), os.urandom(16))
