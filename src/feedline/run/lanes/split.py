"""Rewriting a plan so that it yields one lane's part."""

from __future__ import annotations

import sys
from collections import Counter

from feedline.core.indices import Indices
from feedline.core.stage import WHOLE, Stage, Trait, transparent, walk
from feedline.stages.branching.junction import Junction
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


def unlike_readings(plan: Stage, lane_plan: Stage) -> str | None:
    """A warning for a `demux` that a lane reads twice, whole and in part, if those readings can hold other items.

    To split such a plan elsewhere would change its stream, and no checkpoint of it would load.
    """
    kept = set(walk(lane_plan))
    nodes = Counter(stage.node for stage in kept if isinstance(stage, Junction) and not stage.broadcasts)
    for junction in (stage for stage in walk(plan) if nodes[stage.node] > 1):
        for stage in walk(junction):
            regroups = stage.traits & (Trait.GATHERS | Trait.GROUPS_BY_CONTENT)
            by_place = regroups or stage.name == "enumerate" or (stage.draws and transparent(stage))
            if by_place and sum(other.node == stage.node for other in kept) > 1:
                return (
                    f"One branch of {junction.label} at {junction.made_at} is split into lanes before {stage.label}, "
                    "and another after it. They sort different items, so records can be lost or come twice.\n"
                    "Put sharding_filter() just before the demux."
                )
    return None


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
