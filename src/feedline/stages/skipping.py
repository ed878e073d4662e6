"""`on_error` for maps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from feedline.core.context import Context
from feedline.core.lineage import Picks
from feedline.core.skips import SkipPolicy, Skips
from feedline.core.stage import Stage, Trait
from feedline.core.stream import Cursor, Stream
from feedline.stages.maps import Dropping, Map, Stopped


def with_policy(stage: Map, policy: SkipPolicy | None) -> Stage:
    return stage if policy is None else SkipErrors(replace(stage, catches=True), policy, stage.label)


@dataclass(frozen=True, eq=False, repr=False)
class SkipErrors(Dropping):
    """Drops the items on which the map before it failed."""

    policy: SkipPolicy
    of: str
    decided_at: int = 0
    """The map's step in its fused map."""

    name = "on_error"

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
            return {"input": stream.position(), "skips": skips.mark(stream.count())}

        lineage = Picks()
        return Cursor(self._items(stream, skips, lineage), take_mark, trace=stream.trace, lineage=lineage)

    def _items(self, stream: Stream, skips: Skips, lineage: Picks) -> Iterator[Any]:
        step, known = self.decided_at, skips.known
        lineage.follow(stream)
        for item in stream.items:
            if known and stream.count() - 1 in known:
                # Skipped before the checkpoint, so skipped now, even if the fault has passed.
                skips.repeat()
            elif type(item) is not Stopped or item.step > step:
                yield item
                continue
            elif item.step == step and isinstance(item.error, Exception):
                skips.handle(item.error, stream.count() - 1)
            elif item.error is not None:
                raise item.error
            lineage.follow(stream)
