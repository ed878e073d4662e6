"""`map_each`: a function over the members of each batch.

As with `map`, the calls can run on workers, and a stage of its own decides what becomes of their errors. A member that
failed travels to that stage as a `Caught` in its place in the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.context import Context
from feedline.core.lineage import Thinned
from feedline.core.skips import SkipPolicy, Skips
from feedline.core.stage import Stage, Trait, function_name
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import MEMBER, blame, locate
from feedline.stages.maps import Dropping, Map
from feedline.workers.failures import Caught

MAX_MEMBERS = 2**24
"""The journal of skips knows a member by the number `batch * MAX_MEMBERS + member`."""

_SELECTS = Trait.KEEPS_NUMBERS | Trait.ONE_FOR_ONE | Trait.REOPENS
"""A stage with any of these, unless it is a map, only chooses which items come and in what order."""


@dataclass(frozen=True)
class OverMembers:
    fn: Callable[..., Any]
    catches: bool
    by_member: bool
    """Whether the origins of a batch say which member came from which record."""

    @property
    def __name__(self) -> str:
        return function_name(self.fn)

    def __call__(self, batch: Any, rng: Any = None) -> list[Any]:
        if not isinstance(batch, list | tuple):
            raise TypeError(f"map_each takes lists of items, not {batch!r:.60}.\nPut it before collate, or use map.")
        if len(batch) > MAX_MEMBERS:
            raise ValueError(f"map_each takes batches of up to {MAX_MEMBERS:,} items, and this has {len(batch):,}.")
        # A generator for each member, so that one which fails early does not shift the draws of those after it.
        extras = [()] * len(batch) if rng is None else [(child,) for child in rng.spawn(len(batch))]
        results = []
        for member, (item, extra) in enumerate(zip(batch, extras, strict=True)):
            try:
                results.append(self.fn(item, *extra))
            except Exception as error:
                keys = [str(item[name]) for name in ("__url__", "__key__") if isinstance(item, dict) and name in item]
                error.add_note(f"On member {member:,} of the batch" + (f" ({', '.join(keys)})." if keys else "."))
                if self.by_member:
                    vars(error)[MEMBER] = member
                if not self.catches:
                    raise
                results.append(Caught(error))
        return results


@dataclass(frozen=True, eq=False, repr=False)
class SkipMembers(Dropping):
    """Takes the members that failed out of each batch, and drops a batch in which all did."""

    policy: SkipPolicy
    of: str
    by_member: bool

    name = "on_member_error"

    @property
    def traits(self) -> Trait:
        return super().traits | Trait.SKIPS_ERRORS | Trait.PORTABLE.when(not callable(self.policy.on_error))

    @property
    def label(self) -> str:
        return f"on_error of {self.of}"

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, None if mark is None else mark["input"])
        skips = Skips(ctx, self.policy, None if mark is None else mark["skips"], self.of)

        def take_mark() -> dict[str, Any]:
            return {"input": stream.position(), "skips": skips.mark(stream.count() * MAX_MEMBERS)}

        lineage = Thinned(stream, lambda: stream.count() - 1)
        return Cursor(self._items(stream, skips, lineage), take_mark, trace=stream.trace, lineage=lineage)

    def _items(self, stream: Stream, skips: Skips, lineage: Thinned) -> Iterator[list[Any]]:
        for batch in stream.items:
            number, kept = stream.count() - 1, []
            for member, item in enumerate(batch):
                if (at := number * MAX_MEMBERS + member) in skips.known:
                    skips.repeat()  # Skipped before the checkpoint, so skipped now, even if the fault has passed.
                elif type(item) is Caught:
                    error = item.restore()
                    skips.handle(blame(error, self.of, locate(stream.trace(), error=error)), at)  # type: ignore[arg-type]
                else:
                    kept.append(member)
            if kept or not batch:
                lineage.append((number, kept if self.by_member and len(kept) < len(batch) else None))
                yield [batch[member] for member in kept]


def members_in_place(stage: Stage) -> bool:
    """Whether a stage's outputs are batches with their members where batching put them. Any other map may sort them."""
    if Trait.GATHERS in stage.traits:
        return True
    if isinstance(stage, Map):
        keeps = isinstance(stage.fn, OverMembers)
    else:
        keeps = len(stage.inputs) > 1 or bool(stage.inputs and stage.traits & _SELECTS)
    return keeps and all(map(members_in_place, stage.inputs))
