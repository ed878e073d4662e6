"""Joining the ranks' states into one, and handing each rank its part of it.

A merged state is the state of a single rank that runs all the lanes.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from feedline.core.errors import StateError
from feedline.run.lanes.round_robin import ENDED
from feedline.run.lanes.slots import Slots
from feedline.run.ranks.channel import NEVER
from feedline.run.state_format import State, check_contents, check_format, sealed, taking_apart
from feedline.stages.merging.counts import added

_SAME_STEP = "Take state_dict() on every rank after the same step."
_THIS_EPOCH = {"added_files": None, "lengths": None, "merged_from": None}
"""A rank that has finished the epoch no longer has these."""


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the states of all ranks into one that every rank can load, on any world size.

    The order does not matter, and a rank may appear more than once, as tensor-parallel peers do. A missing rank, or
    states from different steps or jobs, raise `StateError`.

    >>> pipe = fl.items(range(6))
    >>> ranks = [fl.Loader(pipe, rank=rank, world_size=2) for rank in range(2)]
    >>> [next(iter(loader)) for loader in ranks]
    [0, 1]
    >>> alone = fl.Loader(pipe)
    >>> alone.load_state_dict(fl.merge_states(loader.state_dict() for loader in ranks))
    >>> list(alone)
    [2, 3, 4, 5]
    """
    if isinstance(states, Mapping):
        raise TypeError("merge_states takes a list with the state of each rank, not one state.")
    checked = [copy.deepcopy(check_format(state)) for state in states]
    if not checked:
        raise StateError("merge_states was given no states.\nPass the state_dict() of every rank.")
    with taking_apart():
        ranks = _by_rank(checked)
        merged = ranks[0] if len(ranks) == 1 else sealed(_join(ranks))
    for state in checked:
        check_contents(state)
    return merged


def _by_rank(states: list[State]) -> list[State]:
    def job(state: State) -> dict[str, Any]:
        return {"seed": state["seed"], **state["layout"], "rank": None, **_THIS_EPOCH, "plan": state["plan"]}

    ranks: dict[int, State] = {}
    for state in states:
        for name, value in job(states[0]).items():
            if (other := job(state)[name]) != value:
                raise StateError(
                    f"One state has {name}={value!r}, and another {name}={other!r}.\n"
                    "Merge the states of one job, whose ranks all build the same loader."
                )
        rank = state["layout"]["rank"]
        if _standing(ranks.setdefault(rank, state)) != _standing(state):
            raise StateError(f"Two states of rank {rank} stand at different places.\n{_SAME_STEP}")
    world_size = states[0]["layout"]["world_size"]
    if missing := [rank for rank in range(world_size) if rank not in ranks]:
        shown = ", ".join(map(str, missing[:8])) + ", ..." * (len(missing) > 8)
        raise StateError(
            f"The state of rank {shown} of {world_size} is missing.\n"
            "Gather all of them, such as with torch.distributed.all_gather_object."
        )
    return [ranks[rank] for rank in range(world_size)]


def _standing(state: State) -> tuple[int, int]:
    """The epoch and the items handed over in it. Marks are no guide, since one place has many."""
    return state["epoch"], 0 if state["position"] is None else state["position"]["count"]


def _join(ranks: list[State]) -> State:
    epoch = min(state["epoch"] for state in ranks)
    layout = next(state["layout"] for state in ranks if state["epoch"] == epoch)
    for rank, state in enumerate(ranks):
        # Ranks that keep everything need not be in step, and some may be through with the epoch.
        free = layout["uneven"] == "keep" and (state["epoch"] == epoch or _standing(state) == (epoch + 1, 0))
        if not free and _standing(state) != _standing(ranks[0]):
            (epoch_0, step_0), (epoch_r, step_r) = _standing(ranks[0]), _standing(state)
            raise StateError(
                f"Rank 0 is at step {step_0:,} of epoch {epoch_0}, and rank {rank} at step {step_r:,} of epoch "
                f"{epoch_r}.\n{_SAME_STEP}"
            )
    merged: State = ranks[0] | {
        "epoch": epoch,
        "skips": sum(state["skips"] for state in ranks),
        "layout": layout | {"rank": 0, "world_size": 1},
    }
    if len(ranks) != layout["lanes"]:
        merged["layout"]["merged_from"] = len(ranks)  # So that `feedline origins` can count the job's steps and ranks.
    if any("earlier_sources" in state for state in ranks):
        merged["earlier_sources"] = added(state.get("earlier_sources", {}) for state in ranks)
    if changes := _joined_changes(ranks):
        merged["changes"] = changes
    if all(state["position"] is None and state["epoch"] == epoch for state in ranks):
        return merged
    return merged | _join_lanes(ranks, epoch)


def _joined_changes(ranks: list[State]) -> list[dict[str, Any]]:
    """Each rank has recorded what changed in its own lanes, and what can come twice in them."""
    joined: dict[tuple[int, int], dict[str, Any]] = {}
    for change in (change for state in ranks for change in state.get("changes", ())):
        entry = joined.setdefault((change["epoch"], change["at"]), change | {"changed": [], "repeats": {}})
        entry["changed"] = list(dict.fromkeys([*entry["changed"], *change["changed"]]))
        entry["repeats"] = dict(Counter(entry["repeats"]) + Counter(change["repeats"]))
    return [joined[moment] for moment in sorted(joined)]


def _join_lanes(ranks: list[State], epoch: int) -> State:
    """The position and the journals of a rank that runs all the lanes."""
    layout = ranks[0]["layout"]
    slots, keep = Slots(layout["lanes"], len(ranks)), layout["uneven"] == "keep"
    marks = {rank: _mark(state, rank, slots) for rank, state in enumerate(ranks) if state["epoch"] == epoch}
    steps = [mark["turn"] - rank for rank, mark in marks.items()]
    if len({step % slots.world_size for step in steps}) > 1:
        raise StateError(f"The states are not from one run: two ranks have the same lanes.\n{_SAME_STEP}")
    in_step = len(steps) == slots.world_size and len(set(steps)) == 1
    positions: dict[str, Any] = dict.fromkeys(map(str, range(slots.lanes)), ENDED)
    journals: dict[str, Any] = {}
    for rank, mark in marks.items():
        for lane in map(str, slots.lanes_of(mark["turn"])):
            # Of ranks that share a lane and are in step, the one that is furthest in it took its last item. Out of
            # step, the one that is least far has items to come that the others have passed over.
            at = mark["lanes"][lane]
            if positions[lane] == ENDED or (at != ENDED and (_count(at) > _count(positions[lane])) == in_step):
                positions[lane], journals[lane] = at, ranks[rank]["journals"].get(lane)
    joined = {"turn": min(steps), "lanes": positions}
    taken = [turns for turns in next(iter(marks.values())).get("taken", ()) if max(turns) > min(steps)]
    if slots.ranks_per_lane > 1 and not in_step:
        turns = {mark["turn"] % slots.world_size: mark["turn"] for mark in marks.values()}
        taken.append([turns.get(place, NEVER) for place in range(slots.world_size)])
    if taken:
        joined["taken"] = taken
    return {
        "position": {"count": sum(map(_count, positions.values())) if keep else min(steps), "skip": 0, "mark": joined},
        "journals": {lane: kept for lane, kept in journals.items() if kept},
    }


def _mark(state: State, rank: int, slots: Slots) -> dict[str, Any]:
    if state["position"] is None:
        return {"turn": rank, "lanes": dict.fromkeys(map(str, slots.lanes_of(rank)))}
    mark: dict[str, Any] = state["position"]["mark"]
    return mark


def _count(position: Any) -> int:
    return 0 if position in (None, ENDED) else int(position["count"])


def without_totals(whole: State) -> State:
    """A merged state for the ranks other than 0. That one carries the job's counts, so that a merge adds them once."""
    changes = {"changes": [change | {"repeats": {}} for change in whole["changes"]]} if "changes" in whole else {}
    return {name: value for name, value in whole.items() if name != "earlier_sources"} | {"skips": 0} | changes


def part_of(whole: State, rank: int, world_size: int, uneven: str) -> State:
    """One rank's state, from that of a rank that runs all the lanes."""
    if whole["position"] is None:
        return dict(whole)
    mark, slots = whole["position"]["mark"], Slots(whole["layout"]["lanes"], world_size)
    turn = mark["turn"] + rank
    every = [mark["lanes"][str(lane)] for lane in range(slots.lanes)]  # A missing one fails on all ranks alike.
    positions = {str(lane): every[lane] for lane in slots.lanes_of(turn)}
    given = sum(len(slots.items_of(turn, int(lane), 0, _count(at))) for lane, at in positions.items())
    # A step that is only partly taken counts so that the steps to come add up to len().
    steps = {"keep": given, "pad": mark["turn"] // world_size, "drop": -(-mark["turn"] // world_size)}
    return whole | {
        "position": {"count": steps[uneven], "skip": 0, "mark": mark | {"turn": turn, "lanes": positions}},
        "journals": {lane: whole["journals"][lane] for lane in positions if lane in whole["journals"]},
    }


def as_only_lane(position: Any) -> Any:
    """The position of a plan that ran by itself, as that of a round robin over this one lane."""
    count = _count(position)
    return position and {"count": count, "skip": 0, "mark": {"turn": count, "lanes": {"0": position}}}
