"""Which lanes there are, and which of them this process runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from feedline.core import checks
from feedline.core.errors import StateError
from feedline.core.stage import Stage
from feedline.run.lanes.rounds import Rounds
from feedline.run.lanes.split import Split

Uneven = Literal["drop", "pad", "keep"]


@dataclass(frozen=True)
class Layout:
    rank: int = 0
    world_size: int = 1
    lanes: int = 1
    lanes_given: bool = False

    @classmethod
    def of(cls, rank: int | None, world_size: int | None, group: Any, lanes: int | None, uneven: Uneven) -> Layout:
        """Check a loader's arguments."""
        if rank or (world_size or 1) > 1 or group is not None:
            raise NotImplementedError("Only one rank is supported.")
        return cls() if lanes is None else cls(lanes=checks.positive("lanes", lanes), lanes_given=True)

    @property
    def exact(self) -> bool:
        """Whether a state must hold a mark taken at its very item, because other ranks may take the lanes over."""
        return self.lanes > 1

    def arrange(self, plan: Stage) -> Stage:
        """The plan that yields this rank's items."""
        return plan if self.lanes == 1 else Rounds(Split(self.lanes)(plan), self.lanes)

    def saved(self) -> dict[str, Any]:
        """What a state says of the layout."""
        return {"lanes": self.lanes, "rank": self.rank, "world_size": self.world_size}

    def adopt(self, state: dict[str, Any]) -> tuple[Layout, dict[str, Any]]:
        """The layout in which to go on from a state, and the state as this rank is to open it."""
        lanes = state["layout"]["lanes"]
        if self.lanes_given and lanes != self.lanes:
            raise StateError(f"The state has lanes={lanes}, and the loader lanes={self.lanes}.\nLeave lanes out.")
        return replace(self, lanes=lanes), state


ALONE = Layout()
