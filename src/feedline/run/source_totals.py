"""What the sources of a plan's mixes have given, over all epochs.

The counts of the epoch under way are in the mixes' marks. A state has those of earlier epochs as `earlier_sources`, and
the sum of both as `sources`. A plan without a mix has neither.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import gcd
from typing import Any

from feedline.stages.merging.counts import Counts, added, source_counts

_NOTHING = {"items": 0, "size": 0, "passes": 0.0}


def _mixes(state: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """The node of each mix, and the full names of its sources."""
    for entry in state["plan"]:
        scope, slash, own = entry["node"].rpartition("/")
        if own.startswith("mix#"):
            yield entry["node"], [scope + slash + name for name in entry["weights"]]


def has_mix(state: Mapping[str, Any]) -> bool:
    return any(_mixes(state))


def with_sources(state: dict[str, Any]) -> dict[str, Any]:
    if not (every := {name: _NOTHING for _, names in _mixes(state) for name in names}):
        return state
    now = source_counts(state["position"], state["journals"])
    return state | {"sources": added([every, state.get("earlier_sources", {}), now])}


def earlier_sources_after(state: Mapping[str, Any]) -> dict[str, Counts]:
    """The `earlier_sources` of the next epoch, as a part of its state. What several ranks have read, one counts."""
    if not has_mix(state):
        return {}
    layout, now = state["layout"], source_counts(state["position"], state["journals"])
    if layout["rank"] >= gcd(layout["lanes"], layout["world_size"]):
        now = {}  # A lower rank runs the same lanes.
    elif layout["rank"]:
        # The journal of a mix before the split has no lane in its name.
        everywhere = {name for own in state["journals"].values() for name in own}
        shared = {name for node, names in _mixes(state) if node in everywhere for name in names}
        now = {name: counts for name, counts in now.items() if name not in shared}
    return {"earlier_sources": added([state.get("earlier_sources", {}), now])}
