"""Gathering the per-item stages of a plan into fused maps."""

from __future__ import annotations

from dataclasses import replace

from feedline.core.context import RunState
from feedline.core.stage import Stage, Unary, rewrite, walk
from feedline.run.parallel.fused_map import FusedMap, start_pool
from feedline.stages.batch import Batch
from feedline.stages.maps import Filter, Map
from feedline.stages.skipping import SkipErrors
from feedline.workers.placement import Placement


def place(plan: Stage, workers: Placement | None) -> Stage:
    """Send maps with a pool of their own there, and all other maps and filters to `workers`, if there are any."""

    def gather(stage: Stage) -> Stage:
        if not isinstance(stage, Unary):
            return stage
        source = stage.source
        if isinstance(source, FusedMap) and _joins(stage, source, workers):
            return replace(source, stages=(*source.stages, stage))
        if isinstance(stage, Map) and stage.pool is not None:
            return FusedMap(source, (stage,), stage.pool, made_at=stage.made_at)
        if workers is not None and _travels(stage) and not (isinstance(stage, Map) and stage.light):
            return FusedMap(source, (stage,), workers, made_at=stage.made_at)
        return stage

    return rewrite(rewrite(plan, gather), lambda stage: stage.sealed() if isinstance(stage, FusedMap) else stage)


def _travels(stage: Stage) -> bool:
    return isinstance(stage, Map | Filter) and not stage.inline and getattr(stage, "pool", None) is None


def _joins(stage: Stage, fused: FusedMap, workers: Placement | None) -> bool:
    last = fused.stages[-1]
    if isinstance(stage, SkipErrors):
        return True
    if fused.placement is not workers or (isinstance(last, Map) and last.expands):
        return False
    if isinstance(stage, Batch):
        # The caller makes up the batches before they leave, so it has to know that no item will drop out.
        return all(isinstance(earlier, Map) for earlier in fused.stages)
    return _travels(stage)


def start_pools(plan: Stage, run: RunState) -> None:
    """Start every pool now, so that workers come up together and what cannot be sent is an early error."""
    fused_maps: dict[Placement, list[FusedMap]] = {}
    for stage in walk(plan):
        if isinstance(stage, FusedMap):
            fused_maps.setdefault(stage.placement, []).append(stage)
    for group in fused_maps.values():
        start_pool(run, group)
