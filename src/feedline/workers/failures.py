"""Exceptions that cross from a worker to the caller, whatever they hold."""

from __future__ import annotations

import contextlib
import os
import pickle
from typing import Any


class WorkerTraceback(Exception):
    """The cause of an exception that came from another process. Its text is the traceback there."""


class Caught:
    """An exception as a value, which can always be pickled.

    Pickle rebuilds an exception by calling its class with its `args`, which fails or garbles the message when
    `__init__` takes other arguments. This one travels in pieces instead, and a piece that cannot travel is replaced
    by its `repr`.
    """

    def __init__(self, exception: BaseException) -> None:
        self._exception = exception

    def restore(self) -> BaseException:
        """The exception with its type and notes. If it was pickled, its `__cause__` shows the worker's traceback."""
        return self._exception

    def __reduce__(self) -> tuple[Any, ...]:
        import traceback

        error = self._exception
        text = "".join(traceback.format_exception(error)).rstrip()
        return _arrive, (_take_apart(error), f"in process {os.getpid()}\n{text}")


class _StandIn(str):
    """Prints as the value that could not travel."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class _Piece:
    """One value, pickled apart from the others so that it fails alone."""

    def __init__(self, value: Any) -> None:
        from feedline.workers.pickling import dumps_reply

        self.data = b""
        try:
            self.text = repr(value)[:1000]
        except Exception:
            self.text = f"<{type(value).__name__}>"
        with contextlib.suppress(Exception):
            self.data = dumps_reply(value)

    def load(self) -> Any:
        try:
            return pickle.loads(self.data)
        except Exception:
            return _StandIn(self.text)


def _builtin_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException))


def _take_apart(error: BaseException) -> dict[str, Any]:
    kind, base = type(error), _builtin_base(type(error))
    _, args, *rest = base.__reduce__(error)
    attributes = dict(rest[0] or {}) if rest else {}
    for ancestor in kind.__mro__:
        slots = vars(ancestor).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__") and hasattr(error, name):
                attributes[name] = getattr(error, name)
    members = None
    if isinstance(error, BaseExceptionGroup):
        args, members = (error.message,), [Caught(member) for member in error.exceptions]
    return {
        "whole": _Piece(error) if kind.__reduce__ is not base.__reduce__ else None,
        "kinds": [_Piece(ancestor) for ancestor in kind.__mro__ if issubclass(ancestor, BaseException)],
        "args": [_Piece(arg) for arg in args],
        "members": members,
        "attributes": {name: _Piece(value) for name, value in attributes.items()},
    }


def _put_together(pieces: dict[str, Any]) -> BaseException:
    if pieces["whole"] is not None and isinstance(whole := pieces["whole"].load(), BaseException):
        return whole
    args = [piece.load() for piece in pieces["args"]]
    if pieces["members"] is not None:
        args.append([member.restore() for member in pieces["members"]])
    for piece in pieces["kinds"]:  # a class that only the worker can import gives way to its nearest ancestor
        with contextlib.suppress(Exception):
            kind = piece.load()
            base = _builtin_base(kind)
            try:
                error: BaseException = base.__new__(kind, *args)
            except TypeError:  # an extension type, which insists on its own __new__
                return kind(*args)  # type: ignore[no-any-return]
            base.__init__(error, *args)
            return error
    return Exception(*args)


def _arrive(pieces: dict[str, Any], text: str) -> Caught:
    error = _put_together(pieces)
    for name, piece in pieces["attributes"].items():
        if name not in vars(error):
            with contextlib.suppress(Exception):
                object.__setattr__(error, name, piece.load())
    object.__setattr__(error, "__cause__", WorkerTraceback(text))
    return Caught(error)
