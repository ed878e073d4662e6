"""Deciding which part of a plan runs in hosts, and on how many."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import count

from feedline.core.stage import Stage, Trait, anywhere, rewrite, walk
from feedline.run.hosting.host import Host
from feedline.run.hosting.lane import HostedLane
from feedline.run.hosting.portable import for_hosts, portable
from feedline.run.parallel.fused_map import FusedMap, fused_maps
from feedline.run.parallel.fusing import place, travels
from feedline.run.parallel.local import Local
from feedline.stages.grouping.stacked_rows import Collating
from feedline.workers.placement import Placement, Processes, most_workers
from feedline.workers.pool import Job
from feedline.workers.stacks import deferring

_TOLERATED_IMBALANCE = 0.15


def host_lanes(plan: Stage, workers: Placement | None, lanes: int) -> Stage:
    """Give the longest start of the plan that can run in a worker to hosts. This process has `lanes` lanes."""
    if workers is None or not getattr(workers.spec, "runs_lanes", False):
        return plan
    if portable(plan):
        return _hosted(plan, workers, lanes) if _gains(plan, workers, lanes) else plan
    return plan.over(host_lanes(plan.inputs[0], workers, lanes)) if len(plan.inputs) == 1 else plan


def why_not_hosted(plan: Stage) -> str:
    """For `explain`, of a plan in which a loader's workers run no lane."""
    if (first := next((stage for stage in walk(plan) if not portable(stage)), None)) is not None:
        return f"Workers only call functions, since {first.label} has to stay in this process."
    return "Workers run no whole lanes, since receiving these items would cost this process as much as making them."


def only_indices(plan: Stage) -> bool:
    """Whether all that a placed plan leaves to its own process is to count and to pass items on."""
    return all(
        not stage.inputs
        or Trait.KEEPS_NUMBERS in stage.traits
        or (Trait.REOPENS in stage.traits and len(stage.inputs) == 1)
        for stage in walk(plan)
    )


def only_records(placed: Stage) -> bool:
    """Whether a placed plan hands on records much as it has read them. To unpickle those costs as much as to parse."""
    if anywhere(Trait.GROUPS_BY_CONTENT, placed):
        return False
    calling = [stage for stage in walk(placed) if isinstance(stage, FusedMap) or travels(stage)]
    return all(isinstance(stage, FusedMap) and stage.may_return for stage in calling)


def _gains(plan: Stage, workers: Placement, lanes: int) -> bool:
    if anywhere(Trait.READS_FILES, plan) and (lanes > 1 or not isinstance(workers.spec, Processes)):
        return True
    placed = place(plan, workers)
    return not only_records(placed) and not only_indices(placed)


def _hosted(plan: Stage, workers: Placement, lanes: int) -> Stage:
    size, spec = most_workers(workers.spec), workers.spec
    hosts = min(size, lanes)
    # The cores that the busiest host's lanes are due.
    helpers = math.ceil(math.ceil(lanes / hosts) * size / lanes - _TOLERATED_IMBALANCE)
    placement = own_pool = workers
    if isinstance(spec, Processes):
        budget = workers.max_bytes and workers.max_bytes // hosts
        own_pool = replace(workers, spec=spec if lanes == 1 else replace(spec, size=helpers), max_bytes=budget)
        placement = workers if spec.size == hosts else replace(workers, spec=replace(spec, size=hosts))
    elif lanes < size:
        return plan  # An actor with actors of its own would take more of the cluster than the user has asked for.
    helpers = helpers if helpers > 1 and own_pool is not workers else 0
    sent, left = for_hosts(plan)
    return HostedLane(plan, placement, _job(sent, own_pool, helpers > 0), left, size, helpers, made_at=plan.made_at)


def _job(plan: Stage, pool: Placement, may_send: bool) -> Job:
    placed, steps = place(plan, pool, batches=may_send), count()
    last = placed.job if isinstance(placed, FusedMap) else None

    def keep_local(stage: Stage) -> Stage:
        if not isinstance(stage, FusedMap):
            return stage
        first, *_ = (next(steps) for _ in stage.calling)
        return replace(stage, local=Local(first, may_send, stage.job is last))

    placed = rewrite(placed, keep_local)
    if isinstance(placed, Collating):
        vars(fn := deferring(placed.fn))["__name__"] = placed.fn.__name__
        placed = replace(placed, fn=fn)
    parts = [part for stage in fused_maps(placed) if stage.job is not None for part in stage.job.parts]
    return Job(Host(placed), ".".join(label for label, _ in parts) or plan.label, parts)
