"""Rewriting a plan so that it yields one lane's part."""

from __future__ import annotations

from feedline.core.indices import Indices
from feedline.core.stage import WHOLE, Stage
from feedline.stages.sharding import Deal


class Split:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._done: dict[Stage, Stage] = {}

    def __call__(self, stage: Stage) -> Stage:
        if stage not in self._done:
            self._done[stage] = self.after(stage) if stage.indexed else stage.split(self)
        return self._done[stage]

    def after(self, stage: Stage) -> Stage:
        if stage.indexed:
            return stage.take(Indices(int(stage.length(WHOLE) or 0), dealt=True, made_at=stage.made_at))
        return Deal(stage, made_at=stage.made_at)
