"""Which branches of a fork share one reading of its input, and what that reading's journals are called.

Branches share a reading if they open together, in one `OpenGroup`. So in `a.cycle(2).concat(b.cycle(2))` the first
passes share one, and each second pass reads the input for itself. That follows from the plan alone, and so comes out
the same after a resume and however far anything has read ahead.
"""

from __future__ import annotations

from collections import Counter

from feedline.core.context import Context, OpenGroup
from feedline.core.stage import WHOLE, Share, Stage, walk
from feedline.stages.branching.fork_buffer import ForkBuffer
from feedline.stages.branching.junction import Junction
from feedline.stages.reuse import Reuse


def buffer_for(ctx: Context, junction: Junction, *, alone: bool) -> tuple[ForkBuffer, bool]:
    """The buffer for a branch that is opening, and whether it is that branch's alone.

    A branch is alone if its group has begun to read without it, as when a user's stage opens an input late.
    """
    run, lane, share, passes, lanes, group = ctx.run, ctx.lane, ctx.share, ctx.passes, ctx.lanes, ctx.group
    key = junction, lane, share, passes

    def context() -> Context:
        own = Context(run, junction, lane, share, passes, lanes)
        own.group, own.fork_reading = group, (*_readings(group), *_part_read(junction, lane, share, group))
        return own

    def forget() -> None:
        group.shared.pop(key, None)

    if not alone and key not in group.shared:
        group.shared[key] = ForkBuffer(junction, context, on_unused=forget)
    if not alone and (shared := group.shared[key]).joinable:
        return shared, False
    return ForkBuffer(junction, context), True


def _readings(group: OpenGroup) -> tuple[str, ...]:
    """What tells a group's journals from those of every other group that can be in the same passes."""
    if group.outer is None:
        return ()
    # One part for each group, since an outer group's name may hold all the nodes by which its inner ones differ.
    outer = _readings(group.outer)
    own = dict.fromkeys((*(part for part in group.readings if part not in outer), *_branches_in(group.root)))
    return (*outer, " and ".join(own)) if own else outer


def _part_read(junction: Junction, lane: int, share: Share, group: OpenGroup) -> tuple[str, ...]:
    """What tells apart the readings of a junction whose branches get different parts of the data in one lane.

    One branch may be split into lanes before the junction and another after it, and each then has a copy of it. Where
    the split stops further up, both copies read the same stages.
    """
    if share == WHOLE:
        return ()
    while group.outer is not None:
        group = group.outer
    if (copies := group.shared.get(Junction)) is None:
        copies = group.shared[Junction] = Counter(stage.node for stage in walk(group.root))
    return (f"part {share.lane}",) if copies[junction.node] > 1 or share.lane != lane else ()


def _branches_in(plan: Stage) -> list[str]:
    """The nodes by which a plan reaches its junctions.

    A plan that has the first branch of each, and is no further reading of anything, needs no name: there can be only
    one such. That is the usual case, and it keeps the names that saved states have.
    """
    reuses = [stage.node for stage in walk(plan) if isinstance(stage, Reuse)]
    branches = [(stage, source) for stage in walk(plan) for source in stage.inputs if isinstance(source, Junction)]
    with_first = {junction for branch, junction in branches if branch.shape()["index"] == junction.branches[0]}
    if not reuses and all(junction in with_first for _, junction in branches):
        return []
    return sorted([*reuses, *(branch.node for branch, _ in branches)])
