"""Classes that a worker cannot import, such as those of `__main__`, a notebook or a function's body.

Each is sent once, by value, under a token, and both sides then name it by that token. Sent back by value, it would
overwrite the methods of the caller's class with the worker's copies, in every result.
"""

import contextlib
import functools
import os
import sys
import weakref

import cloudpickle

_classes: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
_tokens: dict[int, bytes] = {}  # by id(), since a metaclass may forbid hashing
_received: list[type] = []


def token_of(kind: type) -> bytes | None:
    token = _tokens.get(id(kind))
    return token if token is not None and _classes.get(token) is kind else None


def enrol(kind: type) -> bytes:
    """Return the token of a class that this process is about to share."""
    if (token := token_of(kind)) is None:
        token = os.urandom(12)
        _classes[token] = kind
        _tokens[id(kind)] = token
    return token


def receive(tokens: list[tuple[bytes, type]]) -> None:
    """Remember classes that have just arrived by value."""
    for token, kind in tokens:
        _classes[token] = kind
        _tokens[id(kind)] = token
        _received.append(kind)


def resolve(token: bytes) -> type:
    return _classes[token]


def enrol_all() -> set[bytes]:
    """Before a fork: enrol every class that cannot be imported, since the child inherits them all."""
    seen: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        for kind in subclasses:
            if id(kind) not in seen:
                seen[id(kind)] = kind
                pending.append(kind)
    for kind in seen.values():
        module = vars(kind).get("__module__")
        if isinstance(module, str) and not (importable(module) and _is_global(kind, module)):
            enrol(kind)
    return set(_classes)


def _is_global(kind: type, module: str) -> bool:
    return getattr(sys.modules.get(module), "__dict__", {}).get(kind.__qualname__) is kind


@functools.cache
def importable(name: str) -> bool:
    """Whether a fresh interpreter with this `sys.path` would find the module. One loaded from a path is not found."""
    if name == "__main__":
        return False
    top = name.partition(".")[0]
    file = str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))
    if not file.endswith(".py") or top in sys.stdlib_module_names:
        return True
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            if (spec := finder.find_spec(top, None)) is not None:
                return top != name or spec.origin is None or os.path.samefile(spec.origin, file)
    return False


def send_by_value_if_needed(name: object) -> None:
    if isinstance(name, str) and name != "__main__" and name in sys.modules and not importable(name):
        cloudpickle.register_pickle_by_value(sys.modules[name])
