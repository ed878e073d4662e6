"""From the plan that the user built to the one that runs: name, split into lanes, lower, place on pools."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from feedline.core.buffers import BufferSpec
from feedline.core.indices import Indices
from feedline.core.stage import WHOLE, Stage, Trait, anywhere, input_names, rewrite, transparent
from feedline.run.hosting.lane import HostedLane
from feedline.run.hosting.placing import host_lanes
from feedline.run.hosting.portable import portable
from feedline.run.lanes import Layout
from feedline.run.lanes.equal_steps import EqualSteps
from feedline.run.lanes.round_robin import LaneRoundRobin
from feedline.run.parallel.collating import collate_on_workers
from feedline.run.parallel.fused_map import FusedMap
from feedline.run.parallel.fusing import place
from feedline.stages.reuse import Reuse
from feedline.workers.placement import Placement

WORKER_PREFETCH = BufferSpec(16, max_bytes=64 * 2**20)
"""The default of a loader with workers."""


@dataclass(frozen=True)
class Compiled:
    named: Stage
    """The user's plan, with each stage's `node` set. Checkpoints describe this one."""
    root: Stage
    layout: Layout
    workers: Placement | None = None


def compile_plan(
    plan: Stage, layout: Layout, workers: Placement | None = None, prefetch: BufferSpec | None = None
) -> Compiled:
    named = name_nodes(plan)
    root = place(host_lanes(lower(layout.arrange(named)), workers, len(layout.own_lanes)), workers)
    root = collate_on_workers(root, workers)
    if prefetch == WORKER_PREFETCH and _workers_read_ahead(root):
        root = rewrite(
            root, lambda stage: replace(stage, prefetch=prefetch) if isinstance(stage, HostedLane) else stage
        )
    elif prefetch is not None:
        root = layout.prefetching(root, prefetch)
    _refuse_global_seeds_on_threads(root, False, set())
    return Compiled(named, root, layout, workers)


def _workers_read_ahead(root: Stage) -> bool:
    """Whether this process has nothing to do for an item but to receive it, so that a thread would only cost time."""
    while isinstance(root, EqualSteps | LaneRoundRobin):
        root = root.source
    if isinstance(root, FusedMap):
        return root.batch is None and (isinstance(root.source, Indices) or (root.may_return and portable(root.source)))
    return isinstance(root, HostedLane)


def name_nodes(plan: Stage) -> Stage:
    """Number the stages that draw or have a position, by kind, such as `shuffle#1` or `web/shuffle#0`.

    No other stage is counted, so plain maps and prefetching can come and go without changing a name.
    """
    named: dict[Stage, Stage] = {}
    counts: Counter[str] = Counter()

    def number(stage: Stage, scope: str) -> Stage:
        kind = scope + stage.name
        counts[kind] += 1
        return replace(stage, node=f"{kind}#{counts[kind] - 1}")

    def visit(stage: Stage, scope: str) -> Stage:
        if stage not in named:
            scopes = [f"{scope}{name}/" for name in input_names(stage)] or [scope] * len(stage.inputs)
            rebuilt = stage.over(*map(visit, stage.inputs, scopes))
            named[stage] = number(rebuilt, scope) if stage.draws or not transparent(stage) else rebuilt
        elif Trait.SHARED not in stage.traits and anywhere(Trait.SKIPS_ERRORS, stage):
            return number(Reuse(named[stage], made_at=stage.made_at), scope)
        return named[stage]

    return visit(plan, "")


def lower(plan: Stage) -> Stage:
    """Turn each indexed part of a plan into look-ups over one stream of indices, and let other stages simplify."""
    done: dict[Stage, Stage] = {}

    def visit(stage: Stage) -> Stage:
        if stage not in done:
            if stage.indexed:
                done[stage] = stage.take(Indices(int(stage.length(WHOLE) or 0), made_at=stage.made_at))
            else:
                done[stage] = stage.over(*map(visit, stage.inputs)).lowered()
        return done[stage]

    return visit(plan)


def _refuse_global_seeds_on_threads(stage: Stage, on_thread: bool, seen: set[tuple[Stage, bool]]) -> None:
    if (stage, on_thread) in seen:
        return
    seen.add((stage, on_thread))
    if on_thread and Trait.SEEDS_GLOBALS in stage.traits:
        raise ValueError(
            f"{stage.label} at {stage.made_at} has seed_globals=True, and would run on a prefetching thread, where it "
            "would race with the trainer's own random numbers.\n"
            "Run it on workers, or without prefetching (Loader(prefetch=0)), or use random_map."
        )
    for source in stage.inputs:
        _refuse_global_seeds_on_threads(source, on_thread or Trait.BACKGROUND in stage.traits, seen)
