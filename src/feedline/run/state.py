"""Making a state from a run, and checking that one fits a plan."""

from __future__ import annotations

import json
from typing import Any

from feedline.core.context import Context, RunState
from feedline.core.errors import StateError
from feedline.core.marks import Floors, Position, encode
from feedline.core.stage import Stage, Trait, transparent, walk
from feedline.run.compile import Compiled
from feedline.run.state_format import VERSION, State, check_format
from feedline.stages.merging.mix import Mix

__all__ = ["State", "check_format"]

_SAME_PLAN = "Build the pipeline as it was when the state was saved, or start the epoch afresh with set_epoch()."


def describe(named: Stage) -> str:
    """The stages that shape the stream, with their arguments. It is text so that each state gets a fresh copy fast."""
    return json.dumps([{"node": stage.node, **stage.shape()} for stage in walk(named) if not transparent(stage)])


def at_start(compiled: Compiled, plan: str, seed: int, epoch: int, skips: int) -> State:
    return {
        "feedline": VERSION,
        "seed": seed,
        "epoch": epoch,
        "skips": skips,
        "layout": compiled.layout.saved(),
        "plan": json.loads(plan),
        "position": None,
        "journals": {},
    }


def at_position(start: State, run: RunState, position: Position) -> State:
    floors: Floors = {}
    state: State = start | {"skips": run.skips, "position": encode(position, floors), "journals": {}}
    for lane, journals in list(run.journals.items()):
        for name, entries in list(journals.items()):
            floor = floors.get((lane, name), [])
            if needed := [encode(entry, {}) for entry in entries[:] if entry[: len(floor)] >= floor]:
                state["journals"].setdefault(str(lane), {})[name] = needed
    return state


def journals_of(state: State) -> dict[int, dict[str, list[list[Any]]]]:
    return {int(lane): encode(journals, {}) for lane, journals in state["journals"].items()}


def check_plan(state: State, named: Stage, allow_changes: bool) -> None:
    """Raise unless the stages that shape the stream are those that the state was saved with."""
    saved = {entry["node"]: {name: entry[name] for name in entry if name != "node"} for entry in state["plan"]}
    stages = [stage for stage in walk(named) if not transparent(stage)]
    if allow_changes:
        known = {node.rpartition("/")[0] for node in saved}
        stages = [stage for stage in stages if any(_within(scope, stage.node.rpartition("/")[0]) for scope in known)]
    for stage in stages:
        shape = json.loads(json.dumps(stage.shape()))
        for digest in ("contents", "fingerprint"):
            if stage.node in saved and digest in shape and (digest not in saved[stage.node] or not state["position"]):
                saved[stage.node][digest] = shape[digest]
        if stage.node in saved and shape != saved[stage.node]:
            if not (isinstance(stage, Mix) and stage.accepts(saved[stage.node])):
                raise StateError(f"{_difference(stage, saved[stage.node], shape)}\n{_SAME_PLAN}")
            if not allow_changes:
                raise StateError(
                    f"{_difference(stage, saved[stage.node], shape)}\n"
                    "To go on with the change, pass allow_changes=True to load_state_dict."
                )
            if state["position"] is not None:
                _refuse_change_if_fixed(stage, stages)
    if [stage.node for stage in stages] != list(saved):
        raise StateError(
            f"The state was saved with the stages {_kinds(saved)}, and this pipeline has "
            f"{_kinds([stage.node for stage in stages])} (maps and prefetching are not counted).\n{_SAME_PLAN}"
        )


def _refuse_change_if_fixed(changed: Stage, stages: list[Stage]) -> None:
    for stage in stages:
        if Trait.FIXED_INPUT in stage.traits and changed in walk(stage):
            raise StateError(
                f"{changed.label} at {changed.made_at} comes before {stage.label}, so it can change only between "
                f"epochs.\nPut {stage.name} on its inputs instead."
            )


def _within(scope: str, outer: str) -> bool:
    return not outer or scope == outer or scope.startswith(f"{outer}/")


def _kinds(nodes: Any) -> str:
    return "[" + ", ".join(node.rpartition("#")[0] for node in nodes) + "]"


def _difference(stage: Stage, saved: dict[str, Any], now: dict[str, Any]) -> str:
    names = [name for name in now | saved if saved.get(name, ...) != now.get(name, ...)]

    def show(shape: dict[str, Any]) -> str:
        return ", ".join(f"{name}={shape[name]!r}" if name in shape else f"no {name}" for name in names)

    return f"{stage.label} at {stage.made_at} has {show(now)}, but the state was saved with {show(saved)}."


def check_position(state: State, compiled: Compiled) -> None:
    """Open the plan at the state's position without reading anything, so that a damaged state is an early error."""
    if state["position"] is not None:
        ctx = Context(RunState(state["seed"], state["epoch"], journals=journals_of(state)), compiled.root)
        ctx.postpone_restores()
        try:
            ctx.open(compiled.root, state["position"])
        finally:
            ctx.close()
            ctx.run.resources.close()
