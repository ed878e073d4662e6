"""The length that a `len_fn` promises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from feedline.core import checks
from feedline.core.stage import ENDLESS, WHOLE, Length, Stage, walk
from feedline.run.alone import run_alone
from feedline.stages.maps import Map
from feedline.stages.shuffle import Permute, Shuffle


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
        while isinstance(stage, Shuffle | Permute) or (isinstance(stage, Map) and not stage.draws):
            stage = stage.source
        return not any(earlier.draws for earlier in walk(stage))
