"""Which weights a mix had at each of its draws, when checkpoints were loaded with other ones.

Later stages replay a mix from before the checkpoint, and must get what they got then. So weights that were changed with
a checkpoint take effect where its replay ends, and the journal tells every later replay where that was.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from feedline.core.context import Context
from feedline.core.journals import Entry, Journals
from feedline.core.stage import Trait
from feedline.stages.merging.counts import last_ended_pass

Moment: TypeAlias = list[int]
"""The passes, and then the number of draws so far. A journal entry is a moment and the weights from then on."""

AFTER_ALL_DRAWS = 2**53 - 1
"""More draws than any pass has."""


def _after_ended_pass(node: str, journals: Iterable[Mapping[str, list[Entry]]]) -> Moment:
    """The earliest moment for a change that all readings have to share, if one of them is over. Otherwise empty.

    Where lanes or the branches of a fork each take a part of a pass, one that is done has taken its part of the pass as
    it was. So the rest of that pass has to stay as it was.
    """
    passes = last_ended_pass(node, journals)
    return [] if passes is None else [*passes, AFTER_ALL_DRAWS]


def shared_change(node: str, weights: Mapping[str, Any], saved: Journals, restored: Journals) -> list[Entry]:
    """The journal that all lanes get for a mix before the split. Empty if none has opened the mix yet.

    `restored` has each lane's journals after a restore with the new weights. A lane that is reading the mix has then
    noted where it stands, and the change is made where the furthest does.
    """
    earlier = {lane: own[node] for lane, own in saved.items() if own.get(node)}
    after = {lane: restored.get(lane, {}).get(node, []) for lane in earlier}
    reading = [after[lane][-1][:-1] for lane, journal in earlier.items() if len(after[lane]) > len(journal)]
    moment = max(_after_ended_pass(node, saved.values()), *reading, [])
    if reading and len(reading) < len(earlier):  # A lane has left the mix, and how far it had come is not known.
        moment = [*moment[:-1], AFTER_ALL_DRAWS]
    return [*max(earlier.values(), key=len), [*moment, dict(weights)]] if earlier and moment else []


def _before_fork(ctx: Context) -> bool:
    return Trait.SHARED in ctx.stage.traits or (ctx.parent is not None and _before_fork(ctx.parent))


class WeightChanges:
    def __init__(self, ctx: Context, weights: Mapping[str, Any], resumed: bool) -> None:
        self._ctx, self._weights, self._journal = ctx, dict(weights), ctx.journal.entries
        if not self._journal:
            if resumed:
                raise KeyError(f"journals: {ctx.stage.node}")
            ctx.journal.record([*ctx.passes, 0, self._weights])
        if self.changing:
            ctx.run.replay.forbid_read_ahead()

    @property
    def changing(self) -> bool:
        return bool(self._journal[-1][-1] != self._weights)

    def change_after_replay(self, drawn: Callable[[], int], changed: Callable[[], object]) -> None:
        """Have the plan's weights take over. Call it among the restores, when it is known whether there is a replay."""
        ctx = self._ctx
        # A replay may go through several passes of a `cycle`, and each opens the mix again.
        openings: list[Any] = ctx.run.shared.setdefault(("mix", id(self._journal)), [])
        openings.append((lambda: [*ctx.passes, drawn()], changed))

        def change() -> None:
            if self.changing:
                ended = _after_ended_pass(ctx.stage.node, [ctx.run.journals[ctx.lane]]) if _before_fork(ctx) else []
                ctx.journal.record([*max(ended, *(moment() for moment, _ in openings)), self._weights])
                for _, tell in openings:
                    tell()

        if ctx.run.replay.active:
            ctx.run.replay.afterwards(change)
        else:
            change()

    def at(self, drawn: int) -> tuple[Mapping[str, Any], int]:
        """The weights for the next draw, and the number of the first draw that they may not hold for."""
        now: Moment = [*self._ctx.passes, drawn]
        weights = self._journal[0][-1]
        for *moment, later in self._journal[1:]:
            if moment > now:
                return weights, moment[-1] if moment[:-1] == now[:-1] else sys.maxsize
            weights = later
        return weights, sys.maxsize

    def knew(self, name: str, drawn: int) -> bool:
        """Whether a mark taken after `drawn` draws must hold a source, which is not so if that joined later."""
        now: Moment = [*self._ctx.passes, drawn]
        return name in self._journal[0][-1] or any(name in entry[-1] for entry in self._journal if entry[:-1] < now)
