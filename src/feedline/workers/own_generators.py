"""Random generators that a function keeps for itself, which seeding the global ones does not reach.

Every worker gets a copy of such a generator, so the workers repeat each other's draws, and a resume starts it afresh.
Those of albumentations are replaced for each item. Of any other we can only warn.
"""

from __future__ import annotations

import functools
import gc
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

ALBUMENTATIONS = "albumentations.core.composition"
"""The module whose import defines all that `adapt_albumentations` needs."""

_MOST_OBJECTS = 10_000
_MOST_PARTS = 200
"""A container with more parts than this is data."""


class _Item(threading.local):
    """The item that this thread is working on, under `seed_globals=True`."""

    key: int | None = None
    generators: tuple[Any, Any] | None = None
    seeded: dict[int, Any]
    """The transforms that have their generators for this item, by id."""


_item = _Item()


@contextmanager
def seeding_transforms(key: int) -> Iterator[None]:
    """Give each albumentations transform that is called within the block generators that depend only on `key`."""
    if ALBUMENTATIONS in sys.modules:
        adapt_albumentations()
    outer = vars(_item).copy()
    _item.key, _item.generators, _item.seeded = key, None, {}
    try:
        yield
    finally:
        vars(_item).clear()
        vars(_item).update(outer)


@functools.cache
def adapt_albumentations() -> None:
    """Wrap its classes' methods, since a transform can be anywhere. Outside a seeded item they act as before."""
    module = sys.modules[ALBUMENTATIONS]
    classes = [module.BaseCompose, module.BasicTransform]
    if not hasattr(module.BaseCompose, "set_random_state"):  # Older releases draw from the global generators.
        return
    for kind in classes:
        classes += [subclass for subclass in kind.__subclasses__() if subclass not in classes]
        for name, wrap in (("__call__", _seeding_first), ("set_random_seed", _noting), ("set_random_state", _noting)):
            if name in vars(kind):
                setattr(kind, name, functools.wraps(vars(kind)[name])(wrap(vars(kind)[name])))


def _seeding_first(call: Callable[..., Any]) -> Callable[..., Any]:
    def seeded(transform: Any, *args: Any, **kwargs: Any) -> Any:
        if _item.key is not None and id(transform) not in _item.seeded:
            import random

            import numpy as np

            # Other seeds than the global generators have, which the same function may draw from.
            _item.generators = _item.generators or (
                np.random.default_rng([_item.key, 2]),
                random.Random(_item.key + 2**64),
            )
            transform.set_random_state(*_item.generators)
        return call(transform, *args, **kwargs)

    return seeded


def _noting(seed: Callable[..., Any]) -> Callable[..., Any]:
    """A transform that the function seeds by itself for this item keeps that seed."""

    def noted(transform: Any, *args: Any, **kwargs: Any) -> Any:
        if _item.key is not None and any(value is not None for value in (*args, *kwargs.values())):
            _item.seeded[id(transform)] = transform
        return seed(transform, *args, **kwargs)

    return noted


class GeneratorWatch:
    """Finds the generators that a function holds or names, and tells whether it has drawn from one since."""

    def __init__(self, fn: object) -> None:
        self._before = [(found, state) for found in _reachable(fn) if (state := _state(found)) is not None]

    def drawn_from(self) -> str | None:
        """The class of a generator that has moved on."""
        moved = (type(found) for found, state in self._before if _state(found) != state)
        return next((f"{kind.__module__.partition('.')[0]} {kind.__name__}" for kind in moved), None)


def _state(value: Any) -> object:
    """What changes with each draw, or `None` if `value` is no generator or is a global one."""
    import pickle

    kind = type(value)
    random, numpy, torch = (sys.modules.get(name) for name in ("random", "numpy.random", "torch"))
    if random and issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return None if value is random.random.__self__ else value.getstate()
    if numpy and kind in (numpy.Generator, numpy.RandomState):
        return None if value is numpy.mtrand._rand else pickle.dumps(value)
    if torch and kind is getattr(torch, "Generator", None) and value is not torch.default_generator:
        return value.get_state().numpy().tobytes()
    return None


def _reachable(root: object) -> Iterator[object]:
    """The objects nearest to `root`, without going into modules or classes."""
    seen, waiting = {id(root)}, deque([root])
    while waiting:
        yield (value := waiting.popleft())
        if type(value) is types.FunctionType:
            named = map(value.__globals__.get, value.__code__.co_names)
            parts = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *named]
        elif issubclass(type(value), type | types.ModuleType) or _is_data(value):
            continue
        else:
            parts = gc.get_referents(value)
        for part in parts:
            if id(part) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(part))
                waiting.append(part)


def _is_data(value: Any) -> bool:
    return type(value) in (list, tuple, dict, set) and len(value) > _MOST_PARTS
