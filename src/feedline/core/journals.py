"""Which journal entries a position still needs.

A restore reads some items again, and has to skip the errors that were skipped the first time, even if they have passed
since. So each skip is written to its stage's journal, as `[*passes, at]`. A run may last for weeks, and the entries
that no restore will come by have to go. For that, a mark says with `Since` how far back it reaches:

- A stage that skips errors gives its own place.
- A stage without a mark starts its pass again, so it needs all of that pass from every journal before it.
- A `cycle` will open its input again, so it needs the later passes from every journal before it.

The last two name the journals by an `Upstream`. An entry is kept if any of these needs it, or if none speaks of its
journal.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from feedline.core.marks import Floors, Since
from feedline.core.stage import Stage, Trait, walk_fused

Entry: TypeAlias = list[Any]
Journals: TypeAlias = dict[int, dict[str, list[Entry]]]
"""By lane, and then by name."""

_IN = " in "


class Upstream(NamedTuple):
    """Stands in a `Since` for every journal of some stages in one lane."""

    lane: int
    nodes: frozenset[str]


def journal_name(node: str, *qualifiers: str) -> str:
    return _IN.join((node, *qualifiers))


def belongs_to(name: str, node: str) -> bool:
    return name == node or name.startswith(node + _IN)


def skipping_nodes(plan: Stage) -> frozenset[str]:
    return frozenset(stage.node for stage in walk_fused(plan) if Trait.SKIPS_ERRORS in stage.traits)


def since_upstream(lane: int, nodes: frozenset[str], passes: Iterable[int]) -> Since | None:
    """A part of a mark that keeps the entries of these nodes' journals from a pass on."""
    return Since(Upstream(lane, nodes), list(passes)) if nodes else None  # type: ignore[arg-type]


def needed(journals: Journals, floors: Floors) -> Journals:
    """The entries that a position with these floors needs. Journals with none are left out."""
    by_node: dict[tuple[int, str], list[int]] = {}
    for key, floor in floors.items():
        if isinstance(key, Upstream):
            for node in key.nodes:
                by_node[key.lane, node] = min(by_node.get((key.lane, node), floor), floor)
    kept: Journals = {}
    # The copies are for a prefetching thread, which may open a stage, and so add a journal, meanwhile.
    for lane, named in list(journals.items()):
        for name, entries in list(named.items()):
            parts = name.split(_IN)  # A source of a mix may have " in " in its own name.
            nodes = (_IN.join(parts[:count]) for count in range(1, len(parts) + 1))
            bounds = [floors.get((lane, name)), *(by_node.get((lane, node)) for node in nodes)]
            floor = min(filter(None, bounds), default=[])
            if rest := [entry for entry in entries[:] if entry[: len(floor)] >= floor]:
                kept.setdefault(lane, {})[name] = rest
    return kept


class SkipIndex:
    """The skips in one journal by pass, so that opening a pass does not cost as much as all the earlier ones."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self._by_pass: dict[tuple[int, ...], set[int]] = {}
        self._seen = 0

    def in_pass(self, passes: tuple[int, ...]) -> set[int]:
        new = self.entries[self._seen :]
        for *of_pass, at in new:
            self._by_pass.setdefault(tuple(of_pass), set()).add(at)
        self._seen += len(new)
        return set(self._by_pass.get(passes, ()))
