"""Which lanes there are, and which of them this process runs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from feedline.core import checks
from feedline.core.buffers import BufferSpec
from feedline.core.errors import StateError
from feedline.core.stage import Stage, Trait, anywhere, rewrite, transparent, walk
from feedline.run.added_files import with_additions
from feedline.run.lanes.equal_steps import EqualSteps
from feedline.run.lanes.merge import as_only_lane, part_of
from feedline.run.lanes.round_robin import LaneRoundRobin
from feedline.run.lanes.slots import Slots
from feedline.run.lanes.split import Split, refuse_second_split, unlike_readings
from feedline.run.ranks.fullsync import FullSync
from feedline.run.ranks.place import find_place, find_transport, in_torch_worker
from feedline.run.state_format import MAX_LANES, State, taking_apart
from feedline.stages.maps import Map
from feedline.stages.prefetch import Prefetch

Uneven = Literal["drop", "pad", "keep"]


@dataclass(frozen=True)
class Layout:
    rank: int = 0
    world_size: int = 1
    lanes: int = 1
    lanes_given: bool = False
    uneven: Uneven = "drop"
    group: Any = None
    in_turns: bool = False
    """Keeps the round robin for a single lane on a single rank, because the state that was loaded needs it."""
    added_files: dict[str, Any] = field(default_factory=dict, hash=False)
    """For the epoch under way: by node, the listings that have grown in it. See `run/added_files.py`."""
    lengths: list[list[int]] | None = field(default=None, hash=False)
    """For the epoch under way, if a change has made the plan's lengths wrong. See `by_lane`. Empty means unknown."""

    @classmethod
    def of(cls, rank: int | None, world_size: int | None, group: Any, lanes: int | None, uneven: Uneven) -> Layout:
        """Check a loader's arguments."""
        checks.one_of("uneven", uneven, ("drop", "pad", "keep"))
        rank, world_size = find_place(rank, world_size, group)
        count = world_size if lanes is None else checks.positive("lanes", lanes)
        if max(count, world_size) > MAX_LANES:
            raise ValueError(f"lanes and world_size may be at most {MAX_LANES:,}, not {max(count, world_size):,}.")
        return cls(rank, world_size, count, lanes is not None, uneven, group)

    @property
    def slots(self) -> Slots:
        return Slots(self.lanes, self.world_size)

    @property
    def own_lanes(self) -> range:
        """The lanes that this rank runs from the start of an epoch. A merged state may give it others, as many."""
        return self.slots.lanes_of(self.rank)

    @property
    def exact(self) -> bool:
        """Whether items come through a round robin. Other ranks may take its lanes over, so it marks every item."""
        return self.lanes > 1 or self.world_size > 1 or self.in_turns

    def extra_reading(self, plan: Stage) -> str | None:
        """What it costs that ranks share lanes, for a warning. It is `None` if they do not, or can jump by index."""
        sharing = self.slots.ranks_per_lane
        while len(plan.inputs) == 1 and not plan.indexed and (transparent(plan) or Trait.SKIPS_BY_INDEX in plan.traits):
            (plan,) = plan.inputs
        if sharing == 1 or plan.indexed:
            return None
        return (
            f"A world size of {self.world_size:,} does not divide lanes={self.lanes:,}, so {sharing:,} ranks share "
            f"each lane: every rank reads {sharing:,} times what it hands over. The order is the same."
        )

    def unlike_readings(self, named: Stage) -> str | None:
        """A warning, if the split into lanes gives the branches of a `demux` different items to sort."""
        if self.lanes == 1 or not anywhere(Trait.SHARED, named):
            return None
        return unlike_readings(named, self.lane_plan(named))

    def for_new_epoch(self) -> Layout:
        return replace(self, added_files={}, lengths=None)

    def lane_plan(self, plan: Stage) -> Stage:
        """The plan that yields one lane's items."""
        plan = rewrite(plan, lambda stage: stage.source if isinstance(stage, FullSync) else stage)
        plan = with_additions(plan, self.added_files)
        return plan if self.lanes == 1 else Split(self.lanes)(plan)

    def arrange(self, plan: Stage) -> Stage:
        """The plan that yields this rank's items."""
        if not self.exact:
            plan = with_additions(plan, self.added_files)
            return Map(plan, _not_padding, "uneven", inline=True) if self.uneven == "pad" else plan
        if self.world_size > 1 and not in_torch_worker():
            refuse_second_split(plan)
        sync = next((stage for stage in walk(plan) if isinstance(stage, FullSync)), None)
        keep = self.uneven == "keep" and not (sync is not None and self._connected)
        lengths = None if self.lengths is None else tuple(row[0] for row in by_lane(self.lengths))
        round_robin = LaneRoundRobin(self.lane_plan(plan), self.lanes, self.rank, self.world_size, keep, lengths)
        if keep:
            return round_robin
        steps = EqualSteps(round_robin, self.uneven == "pad", self.group)
        return steps if sync is None else replace(steps, timeout=sync.timeout, lookahead=sync.lookahead)

    @property
    def _connected(self) -> bool:
        transport = find_transport(self.group)
        return transport is not None and transport.size == self.world_size > 1 and not in_torch_worker()

    def prefetching(self, root: Stage, spec: BufferSpec) -> Stage:
        """Add the loader's prefetching. Ranks agree above it, so that only a waiting consumer can time out."""
        return root.over(Prefetch(root.source, spec)) if isinstance(root, EqualSteps) else Prefetch(root, spec)

    def saved(self) -> dict[str, Any]:
        """What a state says of the layout."""
        place: dict[str, Any] = {"lanes": self.lanes, "rank": self.rank, "world_size": self.world_size}
        place |= {"added_files": self.added_files} if self.added_files else {}
        place |= {} if self.lengths is None else {"lengths": self.lengths}
        return place | {"uneven": self.uneven} if self.exact else place

    def adopt(self, state: State) -> tuple[Layout, State]:
        """The layout in which to go on from a state, and the state as this rank is to open it."""
        with taking_apart():
            self._check_fits(state)
            saved = state["layout"]
            layout, position = replace(self, lanes=saved["lanes"], in_turns=False), state["position"]
            layout = replace(layout, added_files=saved.get("added_files", {}), lengths=saved.get("lengths"))
            if position is None:
                layout = layout.for_new_epoch()
            if saved["world_size"] == 1:
                if saved["lanes"] == 1 and "uneven" not in saved:
                    position = as_only_lane(position)
                state = part_of(state | {"position": position}, self.rank, self.world_size, self.uneven)
            if not layout.exact and position is not None:
                if "taken" in position["mark"]:
                    layout = replace(layout, in_turns=True)
                else:
                    state["position"] = position["mark"]["lanes"]["0"]
            return layout, state | {"layout": layout.saved()}

    def _check_fits(self, state: State) -> None:
        saved = state["layout"]
        lanes, place = saved["lanes"], (saved["rank"], saved["world_size"])
        if self.lanes_given and lanes != self.lanes:
            raise StateError(
                f"The state was saved with lanes={lanes}, and the loader has lanes={self.lanes}.\n"
                "Leave lanes out, and the loader takes the state's."
            )
        if place not in ((0, 1), (self.rank, self.world_size)):
            raise StateError(
                f"The state is that of rank {place[0]} of {place[1]}, and this is rank {self.rank} of "
                f"{self.world_size}.\nLoad each rank's own state, or join them all with feedline.merge_states()."
            )
        if state["position"] is not None and saved.get("uneven") == "keep" != self.uneven:
            raise StateError(
                f'The state was saved in mid-epoch with uneven="keep", where ranks need not be in step, and the loader '
                f'has uneven="{self.uneven}".\nFinish the epoch with uneven="keep".'
            )


def by_lane(lengths: list[list[int]]) -> list[list[int]]:
    """For each lane: its length, and its outputs and its inputs at the change. A state counts equal neighbours."""
    return [row for lanes, *row in lengths for _ in range(lanes)]


def _not_padding(item: Any) -> tuple[Any, bool]:
    return item, False


ALONE = Layout()
