"""How much each source of a mix has given: `stats()["sources"]`.

The counts are part of the mix's mark, so they stand where the checkpoint does, wherever the lane runs and however far
it has been read ahead. A mix that has ended may drop out of the position, so it leaves its counts in a journal.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from feedline.core import events
from feedline.core.context import Context
from feedline.core.journals import belongs_to
from feedline.core.marks import Since

Counts: TypeAlias = dict[str, dict[str, float]]
"""`items`, `size` and `passes` for each source."""

_JOURNAL = "sources of "


class EndedPasses:
    """The journal of a mix's ends. An entry is the passes of the enclosing cycles, and the counts of all up to them."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        # One mix can be open under different numbers of cycles, as in two readings of a fork. Entries are compared by
        # their passes, so all in one journal must have as many.
        depth = (f"depth {len(ctx.passes)}",) if len(ctx.passes) > 1 else ()
        parts = ctx.stage.node, *ctx.fork_reading, *depth, *ctx.readings, f"lane {ctx.share.lane}"
        self.name = _JOURNAL + " in ".join(parts)
        """The same in all lanes for a mix before the split, so that it is counted once."""
        self.since = Since((ctx.lane, self.name), self._last()[:-1])

    def _last(self) -> list[Any]:
        entries = self._ctx.run.journals.get(self._ctx.lane, {}).get(self.name)
        return entries[-1] if entries else [{}]

    def record(self, counts: Counts) -> None:
        def reached() -> None:
            *passes, earlier = self._last()
            if passes < list(self._ctx.passes):
                self._ctx.run.record(self._ctx.lane, self.name, [*self._ctx.passes, added([earlier, counts])])

        events.report(reached)


def last_ended_pass(node: str, journals: Iterable[Mapping[str, list[list[Any]]]]) -> list[int] | None:
    """The latest pass of a mix that some reading of it, in the journals of some lanes, has taken to its end."""
    ends = (entries for own in journals for name, entries in list(own.items()) if belongs_to(name, _JOURNAL + node))
    return max((entries[-1][:-1] for entries in ends if entries), default=None)


def added(parts: Iterable[Counts]) -> Counts:
    total: Counts = {}
    for part in parts:
        for name, counts in part.items():
            so_far = total.setdefault(name, {"items": 0, "size": 0, "passes": 0.0})
            for key in so_far:
                so_far[key] += counts[key]
    # Rounded, so that the order in which lanes and epochs are added up does not show.
    return {name: {key: round(value, 12) for key, value in total[name].items()} for name in sorted(total)}


def source_counts(position: Any, journals: Mapping[Any, Mapping[str, list[list[Any]]]]) -> Counts:
    """What the sources of all mixes have given in this epoch, from a state's position and journals."""
    ended: dict[str, list[Any]] = {}
    for of_lane in journals.values():
        for name, entries in of_lane.items():
            if name.startswith(_JOURNAL) and entries and entries[-1][:-1] > ended.get(name, [{}])[:-1]:
                ended[name] = entries[-1]
    running: dict[str, tuple[Any, Counts]] = {}
    # A fork's branches each hold a mark of the one mix before them.
    for tally in _tallies(position):
        name, passes, counts = tally["journal"], tally["passes"], tally["counts"]
        reach = passes, sum(each["items"] for each in counts.values())
        if passes > ended.get(name, [{}])[:-1] and (name not in running or reach > running[name][0]):
            running[name] = reach, counts
    return added([*(entry[-1] for entry in ended.values()), *(counts for _, counts in running.values())])


def _tallies(mark: Any) -> Iterator[dict[str, Any]]:
    waiting = [mark]
    while waiting:
        if type(part := waiting.pop()) is list:
            waiting += part
        elif type(part) is dict:
            if "tally" in part and "drawn" in part and "sources" in part:
                yield part["tally"]
                waiting += part["sources"].values()
            else:
                waiting += part.values()
