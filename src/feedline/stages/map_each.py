"""`map_each`: a function over the members of each batch.

As with `map`, the calls can run on workers, and a stage of its own decides what becomes of their errors. A member that
failed travels to that stage as a `Caught` in its place in the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.context import Context
from feedline.core.skips import SkipPolicy, Skips
from feedline.core.stage import Trait, function_name
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import blame, locate
from feedline.stages.maps import Dropping
from feedline.workers.failures import Caught

MAX_MEMBERS = 2**24
"""The journal of skips knows a member by the number `batch * MAX_MEMBERS + member`."""


@dataclass(frozen=True)
class OverMembers:
    fn: Callable[..., Any]
    catches: bool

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
                if not self.catches:
                    raise
                results.append(Caught(error))
        return results


@dataclass(frozen=True, eq=False, repr=False)
class SkipMembers(Dropping):
    """Takes the members that failed out of each batch, and drops a batch in which all did."""

    policy: SkipPolicy
    of: str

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

        return Cursor(self._items(stream, skips), take_mark, trace=stream.trace)

    def _items(self, stream: Stream, skips: Skips) -> Iterator[list[Any]]:
        for batch in stream.items:
            kept = []
            for at, item in enumerate(batch, (stream.count() - 1) * MAX_MEMBERS):
                if at in skips.known:
                    skips.repeat()  # Skipped before the checkpoint, so skipped now, even if the fault has passed.
                elif type(item) is Caught:
                    skips.handle(blame(item.restore(), self.of, locate(stream.trace())), at)  # type: ignore[arg-type]
                else:
                    kept.append(item)
            if kept or not batch:
                yield kept
