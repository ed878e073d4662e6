"""Gathering the per-item stages of a plan into fused maps."""

from __future__ import annotations

from dataclasses import replace

from feedline.core.run_state import RunState
from feedline.core.stage import Stage, Unary, rewrite
from feedline.run.parallel.fused_map import FusedMap
from feedline.run.parallel.runner import start_pool
from feedline.stages.batch import Batch
from feedline.stages.batched_map import takes_many
from feedline.stages.maps import Filter, Map
from feedline.stages.skipping import SkipErrors
from feedline.workers.placement import Placement
from feedline.workers.pool import Job


def place(plan: Stage, workers: Placement | None, *, batches: bool = True) -> Stage:
    """Send maps with a pool of their own there, and all other maps and filters to `workers`, if there are any.

    With `batches`, a batch that follows maps joins them, so that its members need not come back one by one.
    """

    def gather(stage: Stage) -> Stage:
        if not isinstance(stage, Unary):
            return stage
        # Inside a host, such a map reads ahead by itself. A fused map calls it on single items, but can time them.
        if not batches and not (workers and workers.timed) and isinstance(stage, Map) and takes_many(stage.fn):
            return stage
        source = stage.source
        if (
            isinstance(source, FusedMap)
            and _joins(stage, source, workers)
            and (batches or not isinstance(stage, Batch))
        ):
            return replace(source, stages=(*source.stages, stage))
        if isinstance(stage, Map) and stage.pool is not None:
            return FusedMap(source, (stage,), stage.pool, made_at=stage.made_at)
        if workers is not None and goes_alone(stage):
            return FusedMap(source, (stage,), workers, made_at=stage.made_at)
        return stage

    return rewrite(rewrite(plan, gather), lambda stage: stage.sealed() if isinstance(stage, FusedMap) else stage)


def travels(stage: Stage) -> bool:
    """Whether a stage calls a function that the loader's workers may run."""
    return isinstance(stage, Map | Filter) and not stage.inline and getattr(stage, "pool", None) is None


def goes_alone(stage: Stage) -> bool:
    """Whether it is sent to them even if the stage before it is not."""
    return travels(stage) and not (isinstance(stage, Map) and stage.light)


def _joins(stage: Stage, fused: FusedMap, workers: Placement | None) -> bool:
    last = fused.stages[-1]
    if isinstance(stage, SkipErrors):
        return True
    if fused.placement is not workers or (isinstance(last, Map) and last.expands):
        return False
    if isinstance(stage, Batch):
        # The caller makes up the batches before they leave, so it has to know that no item will drop out.
        return all(isinstance(earlier, Map) and not takes_many(earlier.fn) for earlier in fused.stages)
    return travels(stage)


def start_pools(plan: Stage, run: RunState) -> None:
    """Start every pool now, so that workers come up together and what cannot be sent is an early error.

    A stage with a `start_pools` method decides for itself what it and its inputs need.
    """
    jobs: dict[Placement, list[Job]] = {}
    waiting, seen = [plan], {plan}
    while waiting:
        if hasattr(stage := waiting.pop(), "start_pools"):
            stage.start_pools(run)
            continue
        if isinstance(stage, FusedMap) and stage.job is not None:
            jobs.setdefault(stage.placement, []).insert(0, stage.job)
        waiting += [source for source in stage.inputs if source not in seen]
        seen.update(stage.inputs)
    for placement, group in jobs.items():
        start_pool(run, placement, group)
