"""Joining the ranks' states into one, and handing each rank its part of it.

A merged state is the state of a single rank that runs all the lanes.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from feedline.core.errors import StateError
from feedline.run.lanes.round_robin import ENDED, own_lanes

_State = dict[str, Any]

_SAME_STEP = "Take state_dict() on every rank after the same step."


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the states of all ranks into one that every rank can load, on any world size that divides `lanes`.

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
    from feedline.run.state import check_format

    if isinstance(states, Mapping):
        raise TypeError("merge_states takes a list with the state of each rank, not one state.")
    checked = [copy.deepcopy(check_format(state)) for state in states]
    if not checked:
        raise StateError("merge_states was given no states.\nPass the state_dict() of every rank.")
    with taking_apart():
        ranks = _by_rank(checked)
        return ranks[0] if len(ranks) == 1 else _join(ranks)


@contextmanager
def taking_apart() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        problem = f"lacks the key {error}" if isinstance(error, KeyError) else f"is damaged ({error})"
        raise StateError(f"The state {problem}.\nLoad the state whole, as state_dict() gave it.") from error


def _by_rank(states: list[_State]) -> list[_State]:
    def job(state: _State) -> dict[str, Any]:
        return {"seed": state["seed"], **state["layout"], "rank": None, "plan": state["plan"]}

    ranks: dict[int, _State] = {}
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


def _standing(state: _State) -> tuple[int, int]:
    """The epoch and the items handed over in it. Marks are no guide, since one place has many."""
    return state["epoch"], 0 if state["position"] is None else state["position"]["count"]


def _join(ranks: list[_State]) -> _State:
    layout = ranks[0]["layout"]
    epoch = min(state["epoch"] for state in ranks)
    for rank, state in enumerate(ranks):
        # Ranks that keep everything need not be in step, and some may be through with the epoch.
        free = layout["uneven"] == "keep" and (state["epoch"] == epoch or _standing(state) == (epoch + 1, 0))
        if not free and _standing(state) != _standing(ranks[0]):
            (epoch_0, step_0), (epoch_r, step_r) = _standing(ranks[0]), _standing(state)
            raise StateError(
                f"Rank 0 is at step {step_0:,} of epoch {epoch_0}, and rank {rank} at step {step_r:,} of epoch "
                f"{epoch_r}.\n{_SAME_STEP}"
            )
    merged = ranks[0] | {
        "epoch": epoch,
        "skips": sum(state["skips"] for state in ranks),
        "layout": layout | {"rank": 0, "world_size": 1},
        "journals": {lane: kept for state in ranks for lane, kept in state["journals"].items()},
    }
    if all(state["position"] is None and state["epoch"] == epoch for state in ranks):
        return merged
    return merged | {"position": _join_positions(ranks, epoch)}


def _join_positions(ranks: list[_State], epoch: int) -> dict[str, Any]:
    lanes, world_size = ranks[0]["layout"]["lanes"], len(ranks)
    marks = {rank: state["position"]["mark"] for rank, state in enumerate(ranks) if state["position"] is not None}
    steps = [mark["turn"] - rank for rank, mark in marks.items()]
    unread = [rank for rank, state in enumerate(ranks) if rank not in marks and state["epoch"] == epoch]
    steps += [0] * len(unread)
    if len({step % world_size for step in steps}) > 1:
        raise StateError(f"The states are not from one run: two ranks have the same lanes.\n{_SAME_STEP}")
    positions: dict[str, Any] = dict.fromkeys(map(str, range(lanes)), ENDED)
    for rank in unread:
        positions |= dict.fromkeys(map(str, own_lanes(rank, world_size, lanes)))
    for mark in marks.values():
        positions |= {str(lane): mark["lanes"][str(lane)] for lane in own_lanes(mark["turn"], world_size, lanes)}
    count = _given(positions) if ranks[0]["layout"]["uneven"] == "keep" else min(steps)
    return {"count": count, "skip": 0, "mark": {"turn": min(steps), "lanes": positions}}


def _given(positions: dict[str, Any]) -> int:
    return sum(position["count"] for position in positions.values() if position not in (None, ENDED))


def part_of(whole: _State, rank: int, world_size: int, uneven: str) -> _State:
    """One rank's state, from that of a rank that runs all the lanes."""
    state = whole | {"skips": 0 if rank else whole["skips"]}
    if whole["position"] is None:
        return state
    mark = whole["position"]["mark"]
    turn = mark["turn"] + rank
    own = [str(lane) for lane in own_lanes(turn, world_size, whole["layout"]["lanes"])]
    positions = {lane: mark["lanes"][lane] for lane in own}
    # A step that is only partly taken counts so that the steps to come add up to len().
    steps = {"keep": _given(positions), "pad": mark["turn"] // world_size, "drop": -(-mark["turn"] // world_size)}
    return state | {
        "position": {"count": steps[uneven], "skip": 0, "mark": {"turn": turn, "lanes": positions}},
        "journals": {lane: whole["journals"][lane] for lane in own if lane in whole["journals"]},
    }
