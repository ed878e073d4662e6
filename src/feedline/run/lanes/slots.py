"""The arithmetic of the global order: one item from each lane in turn, dealt to the ranks in turn.

Item `k` of lane `l` has the *slot* `k * lanes + l`. A rank takes every `world_size`-th slot, so where it stands is its
next slot, its *turn*. If the world size divides the lanes, each lane belongs to one rank. If not, several ranks share a
lane: with 4 lanes on 6 ranks, ranks 0, 2 and 4 all run lanes 0 and 2, and each takes every third item of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple


class Slots(NamedTuple):
    lanes: int
    world_size: int

    @property
    def ranks_per_lane(self) -> int:
        return self.world_size // gcd(self.lanes, self.world_size)

    def lanes_of(self, turn: int) -> range:
        """The lanes in which the rank with this turn has slots."""
        step = gcd(self.lanes, self.world_size)
        return range(turn % step, self.lanes, step)

    def items_of(self, turn: int, lane: int, start: int, stop: int) -> range:
        """Those of a lane's items from `start` up to `stop` that fall to the rank with this turn."""
        step, sharing = gcd(self.lanes, self.world_size), self.ranks_per_lane
        first = (turn - lane) // step * pow(self.lanes // step, -1, sharing)
        return range(start + (first - start) % sharing, stop, sharing)

    def before(self, slot: int, lane: int) -> int:
        """How many of a lane's slots come before `slot`."""
        return len(range(lane, slot, self.lanes))

    def due(self, turn: int, lane: int) -> int:
        """How many items a rank has asked of a lane: those up to its own last one, the other ranks' included."""
        own = self.items_of(turn, lane, 0, self.before(turn, lane))
        return own[-1] + 1 if own else 0


def was_taken(slot: int, earlier_turns: Sequence[Sequence[int]]) -> bool:
    """Whether a rank of an earlier job took a slot. Each job has a list of its ranks' turns, by `turn % world_size`."""
    return any(slot < turns[slot % len(turns)] for turns in earlier_turns)
