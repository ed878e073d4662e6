"""The global generators of `random`, NumPy and torch, for user code that draws from them.

None of the three is imported here. One that user code imports later is seeded the moment its import ends, so draws do
not depend on whether a worker had it loaded already.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from feedline.workers.own_generators import ALBUMENTATIONS, GeneratorWatch, adapt_albumentations, seeding_transforms

_WORD = 0xFFFF_FFFF
_WATCHED_CALLS = 16


class _Generator(NamedTuple):
    seed: Callable[[Any, int], object]
    save: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]
    comparable: Callable[[Any], object]


_GENERATORS = {
    "random": _Generator(
        lambda random, key: random.seed(key),
        lambda random: random.getstate(),
        lambda random, state: random.setstate(state),
        lambda state: state,
    ),
    "numpy.random": _Generator(
        # Without the third word NumPy would draw the very numbers that `random` draws.
        lambda random, key: random.seed([key & _WORD, key >> 32, 1]),
        lambda random: random.get_state(legacy=False),
        lambda random, state: random.set_state(state),
        lambda state: [getattr(value, "tobytes", lambda value=value: value)() for value in state["state"].values()],
    ),
    "torch": _Generator(
        # Its generator reads only the low word. torch.manual_seed() would reseed every GPU as well.
        lambda torch, key: torch.default_generator.manual_seed((key ^ key >> 32) & _WORD),
        lambda torch: torch.default_generator.get_state(),
        lambda torch, state: torch.default_generator.set_state(state),
        lambda state: state.numpy().tobytes(),
    ),
}


class _Thread(threading.local):
    key: int | None = None


class _LateImports:
    """An import hook that seeds a generator which is first imported after `seed_globals`."""

    def __init__(self) -> None:
        self.unseeded: dict[str, Any] = {}
        self.seeded: dict[str, Any] = {}
        self._finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (name not in _GENERATORS and name != ALBUMENTATIONS) or self._finding or _thread.key is None:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            spec.loader = _SeedingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _SeedingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        others = _save()
        self._loader.exec_module(module)
        _restore(others)  # what the import itself drew must not shift the item's draws
        if module.__name__ == ALBUMENTATIONS:
            adapt_albumentations()
        elif _thread.key is not None:
            name = module.__name__
            generator = _GENERATORS[name]
            _late.unseeded[name] = generator.save(module)
            generator.seed(module, _thread.key)
            _late.seeded[name] = generator.save(module)


_thread = _Thread()
_late = _LateImports()


def _loaded() -> list[tuple[str, _Generator, Any]]:
    return [
        (name, generator, module)
        for name, generator in _GENERATORS.items()
        if (module := sys.modules.get(name)) is not None and not getattr(module.__spec__, "_initializing", False)
    ]


def _save() -> dict[str, Any]:
    return {name: generator.save(module) for name, generator, module in _loaded()}


def _restore(states: dict[str, Any]) -> None:
    for name, state in states.items():
        _GENERATORS[name].restore(sys.modules[name], state)


def seed_globals(key: int) -> None:
    """Seed `random`, NumPy's legacy generator and torch's CPU generator from a 64-bit key."""
    _thread.key = key
    loaded = _loaded()
    for _, generator, module in loaded:
        generator.seed(module, key)
    if _late not in sys.meta_path:
        sys.meta_path.insert(0, _late)


class SeededCalls:
    """Calls a function with all the generators that we know seeded, and warns if it draws from another."""

    def __init__(self, fn: Callable[[Any], Any], label: str) -> None:
        self._fn, self._label = fn, label
        self._watch: GeneratorWatch | None = None
        self._calls_to_watch = _WATCHED_CALLS

    def __call__(self, item: Any, key: int) -> Any:
        if self._calls_to_watch and self._watch is None:
            self._watch = GeneratorWatch((self._fn, item) if isinstance(item, Iterator) else self._fn)
        seed_globals(key)
        with seeding_transforms(key):
            result = self._fn(item)
        if self._calls_to_watch and self._watch is not None:
            self._calls_to_watch -= 1
            if generator := self._watch.drawn_from():
                self._calls_to_watch = 0
                warnings.warn(
                    f"{self._label} draws from a {generator} of its own, which seed_globals=True does not seed. Unless "
                    "the function seeds it for each item, workers repeat each other's draws and a resume gives others. "
                    "Use random_map, and seed it from the rng that comes with each item.",
                    stacklevel=1,
                )
        return result


@contextlib.contextmanager
def preserved_globals() -> Iterator[None]:
    """Put the three generators back as they were. One imported inside the block ends as its import left it."""
    key, states = _thread.key, _save()
    try:
        yield
    finally:
        _thread.key = key
        _restore(_late.unseeded | states)


class OwnGlobals:
    """States of the three generators, seeded from `key`, that are in place only during each `call`."""

    def __init__(self, key: int) -> None:
        self._key = key
        self._states: dict[str, Any] = {}

    def call(self, fn: Callable[[], Any]) -> Any:
        with preserved_globals():
            _thread.key = self._key
            if any(name not in self._states for name, _, _ in _loaded()):
                seed_globals(self._key)
            _restore(self._states)
            try:
                return fn()
            finally:
                self._states = _save()

    def digests(self) -> dict[str, int]:
        """For each generator that is loaded, a number that stands for its state."""
        self.call(lambda: None)
        return {
            name: zlib.crc32(repr(_GENERATORS[name].comparable(state)).encode()) for name, state in self._states.items()
        }


def seed_one_global(name: str, key: int) -> None:
    """Seed the generator that `OwnGlobals.digests` calls `name`."""
    _GENERATORS[name].seed(importlib.import_module(name), key)


class DrawDetector:
    """Tells which global generators were drawn from since it was made."""

    def __init__(self) -> None:
        self._before = _save()

    def drawn(self) -> list[str]:
        before = _late.seeded | self._before
        return [
            name
            for name, state in _save().items()
            if name in before and _GENERATORS[name].comparable(state) != _GENERATORS[name].comparable(before[name])
        ]
