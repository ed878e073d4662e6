"""Datapipes that a `flatmap` function returns. Lanes and resumes need them to repeat, so the run gives their seed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feedline.core import seeds
from feedline.core.stage import function_name
from feedline.datapipes.base import IterDataPipe
from feedline.datapipes.stages import Reseeded
from feedline.pipe import Pipe
from feedline.stages.columns import Columns
from feedline.stages.flatten import Flatten
from feedline.stages.maps import Map, Step


class Seeded:
    """Takes a function's fields and then a seed, with which the result is read if it is a datapipe."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.__name__ = fn, function_name(fn)

    def __call__(self, *arguments: Any) -> Any:
        return _with_seed(self.fn(*arguments[:-1]), arguments[-1])


class Steady(Seeded):
    """Takes the fields alone, and reads a datapipe alike in every pass."""

    def __call__(self, *arguments: Any) -> Any:
        return _with_seed(self.fn(*arguments), 0)


def _with_seed(result: Any, seed: int) -> Any:
    if not issubclass(type(result), IterDataPipe):
        return result
    return Pipe(Reseeded(result.__feedline_pipe__()._stage, seed >> 16))


class _SeedingStep(Step):
    def call_randomly(self, item: Any, key: int, number: int) -> Any:
        # Few functions return a datapipe, and building a generator would cost the others more than they take.
        return self.call(item, seeds.draw(key, number))


@dataclass(frozen=True, eq=False, repr=False)
class _SeedingMap(Map):
    @property
    def step(self) -> Step:
        return _SeedingStep(self.label, self.fn, self.columns, self.random, expands=True)


def seeded_flatmap(pipe: Pipe[Any], fn: Callable[..., Any], fields: Columns | None, inline: bool) -> Pipe[Any]:
    """`flatmap` with a seed for each item and epoch."""
    parts = _SeedingMap(pipe._stage, Seeded(fn), "flatmap", fields, "rng", inline, expands=True)
    return Pipe(Flatten(parts, title=parts.label))
