"""Making a state from a run, and checking that one fits a plan."""

from __future__ import annotations

import json
from typing import Any

from feedline.core.context import Context
from feedline.core.journals import needed
from feedline.core.marks import Floors, Position, encode
from feedline.core.run_state import RunState
from feedline.core.stage import Stage, transparent, walk
from feedline.run.compile import Compiled
from feedline.run.state_format import VERSION, State, taking_apart


def describe(named: Stage) -> str:
    """The stages that shape the stream, with their arguments. It is text so that each state gets a fresh copy fast."""
    return json.dumps([{"node": stage.node, **stage.shape()} for stage in walk(named) if not transparent(stage)])


def at_start(compiled: Compiled, plan: str, seed: int, epoch: int, skips: int) -> State:
    return {
        "feedline": VERSION,
        "seed": seed,
        "epoch": epoch,
        "skips": skips,
        "layout": compiled.layout.for_new_epoch().saved(),
        "plan": json.loads(plan),
        "position": None,
        "journals": {},
    }


def at_position(start: State, run: RunState, position: Position) -> State:
    floors: Floors = {}
    saved = encode(position, floors)
    journals = {str(lane): encode(named, {}) for lane, named in needed(run.journals, floors).items()}
    return start | {"skips": run.skips, "position": saved, "journals": journals}


def journals_of(state: State) -> dict[int, dict[str, list[list[Any]]]]:
    return {int(lane): encode(journals, {}) for lane, journals in state["journals"].items()}


def check_position(state: State, compiled: Compiled) -> None:
    """Open the plan at the state's position without reading anything, so that a damaged state is an early error."""
    if state["position"] is not None:
        ctx = Context(RunState(state["seed"], state["epoch"], journals=journals_of(state)), compiled.root)
        ctx.postpone_restores()
        try:
            with taking_apart():
                ctx.open(compiled.root, state["position"])
        finally:
            ctx.close()
            ctx.run.resources.close()
