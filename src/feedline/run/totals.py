"""The length that a `len_fn` promises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from feedline.core import checks
from feedline.core.stage import ENDLESS, WHOLE, Stage, walk
from feedline.run.alone import run_alone
from feedline.stages.maps import Map
from feedline.stages.shuffle import Permute, Shuffle


class Total:
    """Adds up `len_fn` over a plan, once. There is no total if the plan's items may differ between epochs."""

    def __init__(self, plan: Stage, len_fn: Callable[[Any], int]) -> None:
        self._plan, self._len_fn = plan, len_fn
        self.known: int | None = None

    def __call__(self) -> int | None:
        if self.known is None and self._plan.length(WHOLE) not in (None, ENDLESS) and self._same_in_every_epoch():
            with run_alone(self._plan) as run:
                self.known = sum(checks.non_negative("The result of len_fn", self._len_fn(item)) for item in run)
        return self.known

    def _same_in_every_epoch(self) -> bool:
        stage = self._plan
        while isinstance(stage, Shuffle | Permute) or (isinstance(stage, Map) and not stage.draws):
            stage = stage.source
        return not any(earlier.draws for earlier in walk(stage))
