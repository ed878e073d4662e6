"""Rewriting a plan so that it yields one lane's part."""

from __future__ import annotations

import sys

from feedline.core.indices import Indices
from feedline.core.stage import WHOLE, Stage, walk
from feedline.stages.sharding import KeepLane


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
        return KeepLane(stage, made_at=stage.made_at)


def refuse_second_split(plan: Stage) -> None:
    """A `DistributedSampler` gives one rank's part already, so a part of that would lose the rest."""
    if (kind := getattr(sys.modules.get("torch.utils.data"), "DistributedSampler", None)) is None:
        return
    for stage in walk(plan):
        held = [vars(stage).get("data"), vars(stage).get("source")]
        # Inside a node, a batch sampler, or both.
        for _ in range(2):
            held += [getattr(each, "__dict__", {}).get("sampler") for each in held]
        if any(isinstance(each, kind) and each.num_replicas > 1 for each in held):
            raise ValueError(
                f"{stage.label} at {stage.made_at} reads a DistributedSampler, which has split the data over the ranks "
                "already, and a second split would lose records.\nLeave the sampler out, or pass world_size=1."
            )
