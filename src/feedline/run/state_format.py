"""What a state consists of, and the checks that it is whole. They need no plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from feedline.core.errors import StateError
from feedline.run.source_totals import earlier_sources_after, with_sources

VERSION = 1

State: TypeAlias = dict[str, Any]

_KEYS: dict[str, Any] = {
    "seed": int,
    "epoch": int,
    "skips": int,
    "layout": dict,
    "plan": list,
    "position": dict | None,
    "journals": dict,
}
_WHOLE = "Load the state whole, as state_dict() gave it."


def sealed(state: Mapping[str, Any]) -> State:
    """A state that has been put together or edited, made fit to load."""
    return with_sources(dict(state))


def lasting(state: Mapping[str, Any]) -> State:
    """What a state passes on to those of later items."""
    return {name: state[name] for name in ("changes", "earlier_sources") if name in state}


def after_epoch(state: Mapping[str, Any]) -> State:
    """What the last state of an epoch passes on to those of later epochs."""
    return lasting(state) | earlier_sources_after(state)


def items_given(state: Mapping[str, Any]) -> int:
    """How many items had been handed over in the state's epoch."""
    return 0 if state["position"] is None else int(state["position"]["count"])


def at_next_epoch(state: Mapping[str, Any]) -> State:
    """The state at the start of the epoch after this one's."""
    layout = {name: value for name, value in state["layout"].items() if name not in ("added_files", "lengths")}
    start = {"epoch": state["epoch"] + 1, "layout": layout, "position": None, "journals": {}}
    return sealed({**state, **after_epoch(state), **start})


@contextmanager
def taking_apart() -> Iterator[None]:
    """Turn the errors that a damaged state causes in the block into `StateError`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        problem = f"lacks the key {error}" if isinstance(error, KeyError) else f"is damaged ({error})"
        raise StateError(f"The state {problem}.\n{_WHOLE}") from error


def check_format(state: Any) -> State:
    if not isinstance(state, Mapping):
        raise StateError(f"A state is the dict that state_dict() gives, not {state!r:.60}.")
    if "feedline" not in state:
        raise StateError(f"The state lacks the key 'feedline'; it has {list(state)}.\n{_WHOLE}")
    if state["feedline"] != VERSION:
        raise StateError(
            f"The state has format version {state['feedline']!r}, and this feedline reads version {VERSION}.\n"
            "Upgrade feedline."
        )
    for name, kind in _KEYS.items():
        if name not in state:
            raise StateError(f"The state lacks the key {name!r}.\n{_WHOLE}")
        if not isinstance(state[name], kind):
            raise StateError(f"The state's {name!r} is damaged: {state[name]!r:.60}.\n{_WHOLE}")
    if missing := [name for name in ("lanes", "rank", "world_size") if name not in state["layout"]]:
        raise StateError(f"The state's layout lacks the key {missing[0]!r}.\n{_WHOLE}")
    if not all(isinstance(entry, dict) and "node" in entry for entry in state["plan"]):
        raise StateError(f"A stage in the state's plan lacks the key 'node'.\n{_WHOLE}")
    return dict(state)
