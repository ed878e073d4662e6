"""Saving and loading a loader through `torch.distributed.checkpoint`.

Where several processes save under one key, that library keeps any one of their values. But the processes of one
data-parallel rank need not stand at the same place: under pipeline parallelism only some stages read. So each process
saves its whole state under a key of its own, which also says where it stands, and a load chooses among the keys.

Beside those are the keys `lane_0`, `lane_1` and so on, which a loader can name without seeing the checkpoint. They
serve a program that calls `state_dict()` itself, and they are all that feedline 0.1 wrote.
"""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline import Loader, StateError
from feedline.core.stage import walk
from feedline.loader import compiled_of, driver_of, plan_of
from feedline.run.lanes.merge import merge_states
from feedline.run.ranks.fullsync import FullSync
from feedline.run.ranks.place import find_place
from feedline.run.state_format import State, items_given, sealed, taking_apart
from feedline.torch import dcp_call

VERSION = 2

_PASS_THE_OBJECT = "Give dcp.save and dcp.load the LoaderState itself, under a top-level name of its own."


class _Saver(NamedTuple):
    """A process that saved a state, and where its loader stood."""

    process: int
    processes: int
    rank: int
    world_size: int
    epoch: int
    items: int
    has_read: int

    @property
    def key(self) -> str:
        return "process_{}_of_{}_rank_{}_of_{}_epoch_{}_item_{}_read_{}".format(*self)

    @classmethod
    def of_key(cls, key: str) -> _Saver | None:
        found = re.fullmatch(cls(*[r"(\d+)"] * 7).key, key)  # type: ignore[arg-type]
        return cls(*map(int, found.groups())) if found else None


class LoaderState:
    """A loader as an entry of a distributed checkpoint, which loads on any world size.

    >>> import torch.distributed.checkpoint as dcp
    >>> from feedline.torch import LoaderState
    >>> loader, resumed = fl.Loader(fl.items("abcd"), lanes=2), fl.Loader(fl.items("abcd"))
    >>> next(iter(loader))
    'a'
    >>> _ = dcp.save({"data": LoaderState(loader)}, checkpoint_id="step-1")
    >>> dcp.load({"data": LoaderState(resumed)}, checkpoint_id="step-1")
    >>> list(resumed)
    ['b', 'c', 'd']

    Args:
        allow_changes: Passed to `Loader.load_state_dict`.
    """

    def __init__(self, loader: Loader[Any], *, allow_changes: bool = False) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(f"LoaderState takes a feedline.Loader, not a {type(loader).__name__}.")
        refuse_own_data("LoaderState", loader)
        self._loader, self._allow_changes = loader, allow_changes

    def state_dict(self) -> dict[str, str]:
        """Opaque values for the library to save, or the keys for it to load. It does not communicate."""
        if (stored := dcp_call.keys_being_loaded()) is not None and (wanted := self._keys_to_load(stored)):
            return dict.fromkeys(wanted, "")
        state, me = self._loader.state_dict(), self._as_saver()
        values = _by_lane(state, me)
        if not me.has_read and state["position"] is None:
            # A new loader knows where all the ranks stand. It shows every lane, as it may be about to load any of them.
            values = {}
            for rank in range(me.world_size):
                other = state | {"layout": state["layout"] | {"rank": rank}, "skips": 0 if rank else state["skips"]}
                values |= _by_lane(sealed(other), me)
        if dcp_call.is_saving():
            values[me.key] = json.dumps(state)
        return values

    def _as_saver(self) -> _Saver:
        state, driver = self._loader.state_dict(), driver_of(self._loader)
        has_read = driver is not None and (driver.handed > 0 or driver.finished)
        layout = state["layout"]
        return _Saver(
            *find_place(), layout["rank"], layout["world_size"], state["epoch"], items_given(state), int(has_read)
        )

    def _keys_to_load(self, stored: list[str]) -> list[str]:
        """Which of a checkpoint's keys to ask for. It has none if that cannot be told."""
        entries: dict[str, set[str]] = {}
        for full_key in stored:
            entry, _, key = full_key.rpartition(".")
            if re.fullmatch(r"lane_\d+", key) or _Saver.of_key(key):
                entries.setdefault(entry, set()).add(key)
        if len(entries) > 1:
            return self._keys_of_all_entries(list(entries.values()))
        keys = next(iter(entries.values()), set())
        savers = [saver for saver in map(_Saver.of_key, keys) if saver is not None]
        return [saver.key for saver in self._choose(savers)] if savers else sorted(keys)

    @staticmethod
    def _keys_of_all_entries(entries: list[set[str]]) -> list[str]:
        """For several loaders under one top-level name, where there is no telling which entry is this one's."""
        lanes = [{key for key in keys if key.startswith("lane_")} for keys in entries]
        return sorted(lanes[0]) if all(keys == lanes[0] for keys in lanes) else []

    def _choose(self, savers: list[_Saver]) -> list[_Saver]:
        """The processes whose states this one needs."""
        me = self._as_saver()
        # With `world_size=1` and no group, nothing says that the processes read the same data.
        independent = me.world_size == 1 and compiled_of(self._loader).layout.group is None
        for saver in savers:
            if saver[:4] == me[:4] and (saver.has_read or independent):
                return [saver]
        if (
            len(
                {(saver.rank, saver.epoch, saver.items) for saver in savers if saver.has_read and saver.world_size == 1}
            )
            > 1
        ):
            raise StateError(
                f"The checkpoint's {savers[0].processes} processes each read data of their own, with world_size=1, and "
                "stand at different places.\nResume on as many processes, with world_size=1."
            )
        # Of the processes of one rank, those that do not read lag behind those that do.
        furthest = {saver.rank: saver for saver in sorted(savers, key=lambda each: (each.epoch, each.items, each))}
        return list(furthest.values())

    def load_state_dict(self, values: Mapping[str, str]) -> None:
        me, layout = self._as_saver(), compiled_of(self._loader).layout
        with taking_apart():
            own_keys = [key for key in values if _Saver.of_key(key)]
            states = [json.loads(values[key]) for key in own_keys] or _from_lanes(values, me, layout.group)
            ranks = {state["layout"]["rank"]: state for state in states}
            saved = states[0]["layout"]
            complete = len(ranks) == saved["world_size"] and (bool(own_keys) or len(values) >= saved["lanes"])
            same_ranks = saved["world_size"] == me.world_size and (bool(own_keys) or saved["lanes"] == layout.lanes)
        if complete:
            state = merge_states(states)
        elif same_ranks and me.rank in ranks:
            state = ranks[me.rank]
        elif own_keys:
            state = merge_states(states)  # It says which rank is missing.
        else:
            raise StateError(
                f"The checkpoint has lanes={saved['lanes']} on {saved['world_size']} ranks, and this loader asked for "
                f"only {len(values)} of its keys.\n{_PASS_THE_OBJECT}"
            )
        self._loader.load_state_dict(state, allow_changes=self._allow_changes)


def refuse_own_data(adapter: str, loader: Loader[Any]) -> None:
    """Ranks that each bring their own data all call theirs rank 0, so their states cannot be merged."""
    unsplit = compiled_of(loader).layout.world_size == 1 and find_place()[1] > 1
    if unsplit and any(isinstance(stage, FullSync) for stage in walk(plan_of(loader))):
        raise ValueError(
            f"{adapter} would keep one rank's position for all: with world_size=1 and fullsync(), each rank reads "
            "data of its own.\nSave each rank's loader.state_dict() under a key or in a file of its own."
        )


def _by_lane(state: State, saver: _Saver) -> dict[str, str]:
    """Rank `r` has the keys `r`, `r + world_size` and so on, whichever lanes it runs. Its state is under the first."""
    rank, world_size, lanes = (state["layout"][name] for name in ("rank", "world_size", "lanes"))
    value = {"feedline.dcp": VERSION, "saver": saver.key}
    others = {f"lane_{lane}": json.dumps(value) for lane in range(rank + world_size, lanes, world_size)}
    return {f"lane_{rank}": json.dumps(value | {"state": state})} | others


def _from_lanes(values: Mapping[str, str], me: _Saver, group: Any) -> list[State]:
    """The ranks' states from the values of the lanes' keys, where the library has kept any one process's."""
    parts = [json.loads(value) for value in values.values()]
    if "feedline.dcp" not in parts[0]:
        return _from_version_1(parts)
    if parts[0]["feedline.dcp"] != VERSION:
        raise StateError(
            f"The state has format version {parts[0]['feedline.dcp']!r}, and this feedline reads up to version "
            f"{VERSION}.\nUpgrade feedline."
        )
    savers = [saver for part in parts if "state" in part and (saver := _Saver.of_key(part["saver"]))]
    if any(not saver.has_read and saver.processes > saver.world_size for saver in savers):
        raise StateError(
            "This state is from a process that had not read from its loader, and others of its data-parallel rank may "
            f"have, as under pipeline parallelism.\n{_PASS_THE_OBJECT}"
        )
    if me.world_size == 1 and group is None and savers[0].world_size == 1 and savers[0].process != me.process:
        warnings.warn(
            f"Process {me.process} is loading the state of process {savers[0].process}. That is wrong if each reads "
            f"data of its own. {_PASS_THE_OBJECT}",
            stacklevel=3,
        )
    return [part["state"] for part in parts if "state" in part]


def _from_version_1(parts: list[State]) -> list[State]:
    """Each value was its rank's state with only one lane in it."""
    ranks: dict[int, State] = {}
    for part in parts:
        state = ranks.setdefault(part["layout"]["rank"], part)
        if state is not part and state["position"] is not None:
            state["position"]["mark"]["lanes"] |= part["position"]["mark"]["lanes"]
            state["journals"] |= part["journals"]
    return list(ranks.values())
