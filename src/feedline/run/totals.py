"""The length that a `len_fn` promises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from feedline.core import checks
from feedline.core.stage import ENDLESS, WHOLE, Length, Stage, Trait, walk
from feedline.run.alone import run_alone


class Total:
    """Adds up `len_fn` over a plan, once. There is no total if the plan's items may differ between epochs."""

    def __init__(self, plan: Stage, len_fn: Callable[[Any], int]) -> None:
        self._plan, self._len_fn = plan, len_fn
        self._by_length: dict[Length, int] = {}

    @property
    def known(self) -> int | None:
        """The total, if it has been added up since the source last changed its length."""
        return self._by_length.get(self._plan.length(WHOLE)) if self._by_length else None

    def __call__(self) -> int | None:
        length = self._plan.length(WHOLE)
        if length not in (None, ENDLESS, *self._by_length) and self._same_in_every_epoch():
            with run_alone(self._plan) as run:
                total = sum(checks.non_negative("The result of len_fn", self._len_fn(item)) for item in run)
            self._by_length = {length: total}
        return self.known

    def _same_in_every_epoch(self) -> bool:
        stage = self._plan
        while _keeps_the_total(stage):
            (stage,) = stage.inputs
        return not any(earlier.draws for earlier in walk(stage))


def _keeps_the_total(stage: Stage) -> bool:
    """Whether a stage makes the same set of outputs from the same set of inputs, in whatever order they come."""
    maps = (Trait.TRANSPARENT | Trait.ITEMWISE) in stage.traits and not stage.draws
    return maps or Trait.ONE_FOR_ONE in stage.traits
