"""Deciding which part of a plan runs in hosts, and on how many."""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from typing import Any, cast

from feedline.core.stage import Stage, Trait, anywhere, rewrite, walk
from feedline.run.hosting.host import Host
from feedline.run.hosting.lane import HostedLane
from feedline.run.hosting.portable import for_hosts, portable
from feedline.run.lanes import Layout
from feedline.run.parallel.fused_map import FusedMap, fused_maps
from feedline.run.parallel.fusing import goes_alone, place, travels
from feedline.run.parallel.local import Local
from feedline.stages.grouping.stacked_rows import Collating
from feedline.workers.placement import Placement, Processes, most_workers
from feedline.workers.pool import Division, Job
from feedline.workers.stacks import deferring


def host_lanes(plan: Stage, workers: Placement | None, lanes: int, *, maps_follow: bool = False) -> Stage:
    """Give the longest start of the plan that can run in a worker to hosts. This process has `lanes` lanes.

    `maps_follow` says that later stages send their items to the workers too.
    """
    if workers is None or not hasattr(workers.spec, "_divide"):
        return plan
    if portable(plan):
        return _hosted(plan, workers, lanes, maps_follow) if _gains(plan, workers, lanes) else plan
    if len(plan.inputs) != 1:
        return plan
    maps_follow = maps_follow or goes_alone(plan)
    return plan.over(host_lanes(plan.inputs[0], workers, lanes, maps_follow=maps_follow))


def why_not_hosted(plan: Stage, workers: Placement, layout: Layout) -> str:
    """For `explain`, of a plan in which a loader's workers run no lane."""
    if (first := next((stage for stage in walk(plan) if not portable(stage)), None)) is not None:
        return f"Workers only call functions, since {first.label} has to stay in this process."
    if (divide := getattr(workers.spec, "_divide", None)) and divide(len(layout.own_lanes)) is None:
        lanes = most_workers(workers.spec) * layout.world_size
        return f"This process reads and orders the data. With lanes={lanes:,} the workers could."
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


def _hosted(plan: Stage, workers: Placement, lanes: int, maps_follow: bool) -> Stage:
    division: Division | None = cast(Any, workers.spec)._divide(lanes)
    if division is None or (division.exclusive and maps_follow):
        return plan
    hosts = workers if division.hosts == workers.spec else replace(workers, spec=division.hosts)
    budget = workers.max_bytes and workers.max_bytes // most_workers(division.hosts)
    helpers = division.helpers_each if division.helpers_each > 1 else 0
    sent, left = for_hosts(plan)
    job = _job(sent, replace(workers, spec=division.helpers, max_bytes=budget), helpers > 0)
    rival = workers if division.exclusive else None
    return HostedLane(plan, hosts, job, left, most_workers(workers.spec), helpers, rival, made_at=plan.made_at)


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
