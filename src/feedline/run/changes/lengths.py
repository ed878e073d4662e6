"""The lengths of the lanes in an epoch whose batches have changed their size.

Ranks whose plan has a known length end the epoch without talking to each other. After 10 batches of 8, a lane of 200
items that goes on in batches of 50 has 13 in all, and not the 4 that the plan says. Every rank has to know that of
every lane, so it is worked out from the step alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import Any

from feedline.core.errors import StateError
from feedline.core.stage import ENDLESS, Length, Share, Stage, Trait, walk
from feedline.run.added_files import Growing
from feedline.run.changes.pairing import Pair, Saved, with_position
from feedline.run.changes.rewinding import Rewinder
from feedline.run.lanes import Layout
from feedline.run.lanes.layout import by_lane


@dataclass(frozen=True, eq=False, repr=False)
class _Left(Stage):
    items: int

    def length(self, share: Share) -> Length:
        return self.items


def lane_lengths(
    top: Pair, plan: Stage, layout: Layout, slot: int, earlier: Any, rewinder: Rewinder, tops: Mapping[int, Saved]
) -> list[list[int]] | None:
    """What `Layout.lengths` is to be: `None` where the plan's own lengths hold, and empty where nothing can tell."""
    first = Share(0, layout.lanes)
    if plan.length(first) in (None, ENDLESS):
        return None
    chain = list(_batching(top))
    bottom = chain[-1].inputs[0] if chain else top
    cycled_files = any(isinstance(stage, Growing) and stage.cycled for stage in walk(plan))
    if earlier == [] or cycled_files or any(pair.differs for pair in bottom.walk()):
        return []
    if not any(pair.grew or (pair.differs and _batch_size(pair)) for pair in top.walk()) or not chain:
        return earlier  # type: ignore[no-any-return]
    if layout.uneven == "keep" and layout.exact:
        return []  # Ranks need not be in step, so the step does not say where the other lanes are.
    assert top.old is not None and bottom.old is not None
    source = plan
    for _ in chain:
        (source,) = with_position(source).inputs
    unit = prod(_batch_size(pair) or 1 for pair in chain)
    before, rows = by_lane(earlier) if earlier else None, []
    for lane in range(layout.lanes):
        share = Share(lane, layout.lanes)
        length, outputs, inputs = before[lane] if before else (int(top.old.length(share) or 0), 0, 0)
        given = min(length, layout.slots.before(slot, lane))
        used = min(int(bottom.old.length(share) or 0), inputs + (given - outputs) * unit)
        rest: Stage = _Left(int(source.length(share) or 0) - used)
        for pair in reversed(chain):
            rest = pair.stage.over(rest)
        ended = given < layout.slots.before(slot, lane)
        if lane in tops and not ended:
            _check(tops[lane], bottom, used, rewinder)
        rows.append([given + (0 if ended else int(rest.length(share) or 0)), given, used])
    return [[len(list(same)), *row] for row, same in groupby(rows)]


def _batch_size(pair: Pair) -> int | None:
    """How many inputs made an output before the change, if that was fixed."""
    return getattr(pair.old, pair.kind.batch_size) if pair.rewindable and pair.kind.batch_size else None


def _batching(pair: Pair) -> Iterator[Pair]:
    while pair.rewindable and (_batch_size(pair) or Trait.ONE_FOR_ONE in pair.stage.traits):
        yield pair
        (pair,) = pair.inputs


def _check(top: Saved, bottom: Pair, used: int, rewinder: Rewinder) -> None:
    for saved in top.walk():
        if saved.pair is bottom and rewinder.consumed.get(saved, used) != used:
            raise StateError(
                f"After this change the other ranks could not tell how long lane {top.site.lane} is, since "
                f"{top.pair.stage.label} has handed over a short batch early.\nMake it at the start of the next epoch."
            )
