"""What a state consists of, and the checks that it is whole. They need no plan."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from feedline.core.errors import StateError
from feedline.run.first_format import check_first_format
from feedline.run.source_totals import earlier_sources_after, with_sources

VERSION = 2
"""Format 2 added the checksum, the logs of filters, and what a changed run needs. Format 1 still loads."""

MAX_LANES = 2**20
"""The most lanes, and the most ranks."""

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
_OPTIONAL_KEYS = {"changes": list, "earlier_sources": dict, "sources": dict}
_WHOLE = "Load the state whole, as state_dict() gave it."


def sealed(state: Mapping[str, Any]) -> State:
    """A state that has been put together or edited, made fit to load."""
    whole = with_sources({**state, "feedline": VERSION})
    return whole | {"checksum": _checksum(whole)}


def _checksum(state: Mapping[str, Any]) -> str:
    """Survives JSON, pickle and a new order of keys. It covers only the presence of objects that JSON cannot hold."""
    covered = {name: state[name] for name in (*_KEYS, *_OPTIONAL_KEYS, "feedline") if name in state}
    plain = json.loads(json.dumps(covered, skipkeys=True, default=lambda _: None))
    return hashlib.blake2b(json.dumps(plain, sort_keys=True).encode(), digest_size=8).hexdigest()


def check_contents(state: Mapping[str, Any]) -> None:
    """Raise if any value has changed since the state was saved. Checks that can name the damage should come first."""
    if state["feedline"] == 1 and "checksum" not in state:
        return  # `check_format` has done what can be done.
    with taking_apart():
        if state["checksum"] != _checksum(state):
            raise StateError(f"The state is damaged or has been edited: its checksum does not match.\n{_WHOLE}")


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
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        problem = f"lacks the key {error}" if isinstance(error, KeyError) else f"is damaged ({error})"
        raise StateError(f"The state {problem}.\n{_WHOLE}") from error


def check_format(state: Any) -> State:
    if not isinstance(state, Mapping):
        raise StateError(f"A state is the dict that state_dict() gives, not {state!r:.60}.")
    if "feedline" not in state:
        raise StateError(f"The state lacks the key 'feedline'; it has {list(state)}.\n{_WHOLE}")
    if type(state["feedline"]) is not int or not 1 <= state["feedline"] <= VERSION:
        raise StateError(
            f"The state has format version {state['feedline']!r:.60}, and this feedline reads 1 to {VERSION}.\n"
            "Upgrade feedline."
        )
    for name, kind in (_KEYS | {name: kind for name, kind in _OPTIONAL_KEYS.items() if name in state}).items():
        if name not in state:
            raise StateError(f"The state lacks the key {name!r}.\n{_WHOLE}")
        if not isinstance(state[name], kind) or isinstance(state[name], bool):
            raise StateError(f"The state's {name!r} is damaged: {state[name]!r:.60}.\n{_WHOLE}")
    if missing := [name for name in ("lanes", "rank", "world_size") if name not in state["layout"]]:
        raise StateError(f"The state's layout lacks the key {missing[0]!r}.\n{_WHOLE}")
    if not all(isinstance(entry, dict) and "node" in entry for entry in state["plan"]):
        raise StateError(f"A stage in the state's plan lacks the key 'node'.\n{_WHOLE}")
    with taking_apart():
        _check_numbers(state)
        if state["feedline"] == 1:
            check_first_format(state)
    return dict(state)


def _check_numbers(state: Mapping[str, Any]) -> None:
    layout = state["layout"]
    for name in ("lanes", "world_size", "rank"):
        allowed = range(layout["world_size"]) if name == "rank" else range(1, MAX_LANES + 1)
        if type(layout[name]) is not int or layout[name] not in allowed:
            raise ValueError(f"{name} is {layout[name]!r:.60}")
    needs_uneven = layout["lanes"] > 1 or layout["world_size"] > 1 or "uneven" in layout
    if needs_uneven and layout["uneven"] not in ("drop", "pad", "keep"):
        raise ValueError(f"uneven is {layout['uneven']!r:.60}")
    if min(state["epoch"], state["skips"]) < 0 or not all(isinstance(each["node"], str) for each in state["plan"]):
        raise ValueError("its epoch, skips or plan cannot be right")
