"""Which lanes there are, and which of them this process runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from feedline.core import checks
from feedline.core.buffers import BufferSpec
from feedline.core.errors import StateError
from feedline.core.stage import Stage, rewrite, walk
from feedline.run.lanes.equal_steps import EqualSteps
from feedline.run.lanes.merge import part_of, taking_apart
from feedline.run.lanes.round_robin import LaneRoundRobin
from feedline.run.lanes.split import Split, refuse_second_split
from feedline.run.ranks.fullsync import FullSync
from feedline.run.ranks.place import default_group, find_place, in_torch_worker
from feedline.stages.maps import Map
from feedline.stages.prefetch import Prefetch

Uneven = Literal["drop", "pad", "keep"]

_CHOOSING_LANES = (
    "When a job starts, pass Loader(lanes=...) a number that every world size it may get divides, such as 48 for 1, 2, "
    "3, 4, 6, 8, 12, 16, 24 or 48 ranks. To give up the position instead, leave the state out and call set_epoch()."
)


@dataclass(frozen=True)
class Layout:
    rank: int = 0
    world_size: int = 1
    lanes: int = 1
    lanes_given: bool = False
    uneven: Uneven = "drop"
    group: Any = None

    @classmethod
    def of(cls, rank: int | None, world_size: int | None, group: Any, lanes: int | None, uneven: Uneven) -> Layout:
        """Check a loader's arguments."""
        checks.one_of("uneven", uneven, ("drop", "pad", "keep"))
        rank, world_size = find_place(rank, world_size, group)
        count = world_size if lanes is None else checks.positive("lanes", lanes)
        if count % world_size:
            raise ValueError(
                f"lanes={count} cannot be shared among {world_size} ranks.\nPass a multiple of {world_size}."
            )
        return cls(rank, world_size, count, lanes is not None, uneven, group)

    @property
    def exact(self) -> bool:
        """Whether a state must hold a mark taken at its very item, because other ranks may take the lanes over."""
        return self.lanes > 1

    def arrange(self, plan: Stage) -> Stage:
        """The plan that yields this rank's items."""
        if self.lanes == 1:
            return Map(plan, _not_padding, "uneven", inline=True) if self.uneven == "pad" else plan
        if self.world_size > 1 and not in_torch_worker():
            refuse_second_split(plan)
        sync = next((stage for stage in walk(plan) if isinstance(stage, FullSync)), None)
        if sync is not None:
            plan = rewrite(plan, lambda stage: stage.source if isinstance(stage, FullSync) else stage)
        keep = self.uneven == "keep" and not (sync is not None and self._connected)
        round_robin = LaneRoundRobin(Split(self.lanes)(plan), self.lanes, self.rank, self.world_size, keep)
        if keep:
            return round_robin
        level = EqualSteps(round_robin, self.uneven == "pad", self.group)
        return level if sync is None else replace(level, timeout=sync.timeout, lookahead=sync.lookahead)

    @property
    def _connected(self) -> bool:
        group = self.group or default_group()
        return group is not None and group.size() == self.world_size > 1 and not in_torch_worker()

    def prefetching(self, root: Stage, spec: BufferSpec) -> Stage:
        """Add the loader's prefetching. Ranks agree above it, so that only a waiting consumer can time out."""
        return root.over(Prefetch(root.source, spec)) if isinstance(root, EqualSteps) else Prefetch(root, spec)

    def saved(self) -> dict[str, Any]:
        """What a state says of the layout."""
        place = {"lanes": self.lanes, "rank": self.rank, "world_size": self.world_size}
        return place if self.lanes == 1 else place | {"uneven": self.uneven}

    def adopt(self, state: dict[str, Any]) -> tuple[Layout, dict[str, Any]]:
        """The layout in which to go on from a state, and the state as this rank is to open it."""
        with taking_apart():
            self._check_fits(state)
            saved = state["layout"]
            layout = replace(self, lanes=saved["lanes"])
            if saved["world_size"] == 1 and layout.lanes > 1:
                state = part_of(state, self.rank, self.world_size, self.uneven)
            return layout, state | {"layout": layout.saved()}

    def _check_fits(self, state: dict[str, Any]) -> None:
        saved = state["layout"]
        lanes, place = saved["lanes"], (saved["rank"], saved["world_size"])
        if type(lanes) is not int or lanes < 1:
            raise TypeError(f"lanes is {lanes!r}")
        if lanes % self.world_size:
            sizes = ", ".join(str(size) for size in range(1, lanes + 1) if lanes % size == 0)
            raise StateError(
                f"The state was saved with lanes={lanes}, so it resumes on {sizes} ranks, and not on "
                f"{self.world_size}.\n{_CHOOSING_LANES}"
            )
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
        if lanes > 1 and state["position"] is not None and saved["uneven"] == "keep" != self.uneven:
            raise StateError(
                f'The state was saved in mid-epoch with uneven="keep", where ranks need not be in step, and the loader '
                f'has uneven="{self.uneven}".\nFinish the epoch with uneven="keep".'
            )


def _not_padding(item: Any) -> tuple[Any, bool]:
    return item, False


ALONE = Layout()
