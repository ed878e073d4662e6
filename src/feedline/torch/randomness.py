"""Global generators for samplers and datasets that draw from them, apart from the trainer's own."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from feedline.core import seeds

T = TypeVar("T")


def draw_seeds(generator: torch.Generator | None = None) -> list[int]:
    """One seed from each of `random`, NumPy and torch.

    Each generator is later seeded from its own, so one that the user seeded alike on all ranks stays alike.
    """
    from_torch = torch.empty((), dtype=torch.int64, device="cpu" if generator is None else generator.device)
    from_numpy = np.random.randint(2**62, dtype=np.int64)
    return [random.getrandbits(62), int(from_numpy), int(from_torch.random_(generator=generator))]


def seed_each(sources: Sequence[int], *parts: Any) -> None:
    for_random, for_numpy, for_torch = (seeds.key(at, source, *parts) for at, source in enumerate(sources))
    random.seed(for_random)
    np.random.seed(divmod(for_numpy, 2**32))
    torch.default_generator.manual_seed(for_torch >> 1)


def _swap(states: tuple[Any, Any, Any] | None) -> tuple[Any, Any, Any]:
    before = random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()
    if states is not None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.default_generator.set_state(states[2])
    return before


class OwnGenerators:
    """Inside `in_use`, the global generators go on from where the last such block left them."""

    def __init__(self, seed: Callable[[], object]) -> None:
        trainers = _swap(None)
        try:
            seed()
        finally:
            self._states = _swap(trainers)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        trainers = _swap(self._states)
        try:
            yield
        finally:
            self._states = _swap(trainers)
