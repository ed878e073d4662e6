"""Saving and loading a loader through `torch.distributed.checkpoint`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from feedline import Loader, StateError
from feedline.core.stage import walk
from feedline.run.lanes.merge import merge_states, taking_apart
from feedline.run.ranks.fullsync import FullSync
from feedline.run.ranks.place import find_place


class LoaderState:
    """A loader as an entry of a distributed checkpoint, which loads on any world size that divides `lanes`.

    That library loads only the keys that it is shown beforehand, so build the loader with the `lanes` of the saved one.

    >>> import torch.distributed.checkpoint as dcp
    >>> from feedline.torch import LoaderState
    >>> loader, resumed = (fl.Loader(fl.items("abcd"), lanes=2) for _ in range(2))
    >>> next(iter(loader))
    'a'
    >>> _ = dcp.save({"data": LoaderState(loader)}, checkpoint_id="step-1")
    >>> dcp.load({"data": LoaderState(resumed)}, checkpoint_id="step-1")
    >>> list(resumed)
    ['b', 'c', 'd']
    """

    def __init__(self, loader: Loader[Any]) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(f"LoaderState takes a feedline.Loader, not a {type(loader).__name__}.")
        refuse_own_data("LoaderState", loader)
        self._loader = loader

    def state_dict(self) -> dict[str, str]:
        """One opaque value for each lane that this rank runs. It does not communicate."""
        state = self._loader.state_dict()
        layout = state["layout"]
        if self._loader._driver is not None or state["position"] is not None:
            return _by_lane(state)
        # A new loader knows where all the ranks stand. It shows every lane, as it may be about to load any of them.
        values: dict[str, str] = {}
        for rank in range(layout["world_size"]):
            values |= _by_lane(state | {"layout": layout | {"rank": rank}, "skips": 0 if rank else state["skips"]})
        return values

    def load_state_dict(self, values: Mapping[str, str]) -> None:
        with taking_apart():
            parts = [json.loads(value) for value in values.values()]
            ranks = _by_rank(parts)
            layout, own = parts[0]["layout"], self._loader.state_dict()["layout"]
            complete = len(parts) == layout["lanes"]
            same_ranks = all(layout[name] == own[name] for name in ("lanes", "world_size"))
        if complete:
            self._loader.load_state_dict(merge_states(ranks.values()))
        elif same_ranks and own["rank"] in ranks:
            self._loader.load_state_dict(ranks[own["rank"]])
        else:
            raise StateError(
                f"The checkpoint has lanes={layout['lanes']}, and this loader asked for only {len(parts)} of them.\n"
                f"Load it into a new Loader(lanes={layout['lanes']}), before reading from that."
            )


def refuse_own_data(adapter: str, loader: Loader[Any]) -> None:
    """An adapter keeps one state for each lane, and ranks that each bring their own data all call theirs lane 0."""
    unsplit = loader._compiled.layout.world_size == 1 and find_place()[1] > 1
    if unsplit and any(isinstance(stage, FullSync) for stage in walk(loader._stage)):
        raise ValueError(
            f"{adapter} would keep one rank's position for all: with world_size=1 and fullsync(), each rank reads "
            "data of its own.\nSave each rank's loader.state_dict() under a key or in a file of its own."
        )


def _by_lane(state: dict[str, Any]) -> dict[str, str]:
    """Rank `r` has the keys `r`, `r + world_size` and so on, whichever lanes a resume has dealt to it."""
    layout, position = state["layout"], state["position"]
    keys = [f"lane_{lane}" for lane in range(layout["rank"], layout["lanes"], layout["world_size"])]
    if position is None or layout["lanes"] == 1:
        return dict.fromkeys(keys, json.dumps(state))
    mark, values = position["mark"], {}
    for key, (lane, at) in zip(keys, mark["lanes"].items(), strict=True):
        journals = {lane: state["journals"][lane]} if lane in state["journals"] else {}
        part = position | {"mark": mark | {"lanes": {lane: at}}}
        values[key] = json.dumps(state | {"position": part, "journals": journals})
    return values


def _by_rank(parts: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    ranks: dict[int, dict[str, Any]] = {}
    for part in parts:
        state = ranks.setdefault(part["layout"]["rank"], part)
        if state is not part and state["position"] is not None:
            state["position"]["mark"]["lanes"] |= part["position"]["mark"]["lanes"]
            state["journals"] |= part["journals"]
    return ranks
