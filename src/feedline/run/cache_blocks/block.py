"""The stages of `on_disk_cache` and `end_caching`.

A finished block is a map from each item to its paths, and a flattening of those. So it runs on workers, splits into
lanes and resumes as a `flatmap` does, and its mark knows nothing of what is cached.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from feedline.core.context import Context
from feedline.core.events import report
from feedline.core.skips import RelayedSkips, SkipPolicy
from feedline.core.stage import Stage, Trait, Unary, function_name, walk
from feedline.core.stream import Cursor, Following, Stream
from feedline.io.reading.stage import Read
from feedline.run.cache_blocks.interior import Interior
from feedline.run.cache_blocks.maker import Checks, Incomplete, Maker, PathFn
from feedline.stages.flatten import Flatten
from feedline.stages.maps import Map
from feedline.stages.prefetch import Prefetch
from feedline.stages.skipping import with_policy


@dataclass(frozen=True, eq=False, repr=False)
class BlockStart(Unary):
    """Stands in the plan until `end_caching` replaces it, along with the stages after it."""

    key_fn: PathFn | None
    checks: Checks | None

    name = "on_disk_cache"

    @property
    def label(self) -> str:
        return f"on_disk_cache({'' if self.key_fn is None else function_name(self.key_fn)})"

    def lowered(self) -> NoReturn:
        raise ValueError(
            f"The on_disk_cache at {self.made_at} has no end_caching.\n"
            "Call end_caching after the stages whose results are to be kept."
        )

    def open(self, ctx: Context, mark: Any) -> NoReturn:
        self.lowered()


@dataclass(frozen=True, eq=False, repr=False)
class BlockEnd(Flatten):
    skips_inside: bool = False

    name = "end_caching"

    @property
    def traits(self) -> Trait:
        return super().traits | Trait.SKIPS_ERRORS.when(self.skips_inside)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        if not self.skips_inside:
            return super().open(ctx, mark)
        relay = RelayedSkips(ctx)
        cursor = Flatten.open(self.over(_CountSkips(self.source, relay)), ctx, mark)
        flat_mark = cursor.mark
        assert flat_mark is not None

        def take_mark() -> dict[str, Any]:
            taken: dict[str, Any] = flat_mark()
            return taken | {"since": relay.since(taken["input"].count)}

        return replace(cursor, mark=take_mark)


@dataclass(frozen=True, eq=False, repr=False)
class _CountSkips(Unary):
    relay: RelayedSkips

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, mark)
        return Following(stream, self._items(stream))

    def _items(self, stream: Stream) -> Iterator[Any]:
        for paths in stream.items:
            if isinstance(paths, Incomplete):
                report(partial(self.relay.count, stream.count() - 1, paths.skips))
            yield paths


def open_block(end: Stage) -> tuple[BlockStart, list[Stage]]:
    """Return the innermost block that is still open at `end`, and the stages inside it, first to last."""
    if not any(isinstance(stage, BlockStart) for stage in walk(end)):
        raise ValueError("This end_caching has no on_disk_cache.\nCall on_disk_cache before the stages to be cached.")
    inside: list[Stage] = []
    while not isinstance(end, BlockStart):
        alone = end.interleave == 1 if isinstance(end, Read) else Trait.ITEMWISE in end.traits and len(end.inputs) == 1
        if end.draws or not alone:
            why = "draws random numbers" if alone else "does not work on each source item by itself"
            raise ValueError(
                f"{end.label} cannot be between on_disk_cache and end_caching: it {why}, so its results would depend "
                "on which items are cached.\nMove it before or after the block."
            )
        if not isinstance(end, Prefetch):  # There is nothing to fetch ahead of one item.
            inside.insert(0, end)
        (end,) = end.inputs
    return end, inside


def finish_block(
    start: BlockStart,
    inside: list[Stage],
    path_fn: PathFn | None,
    skip_read: bool,
    timeout: float,
    policy: SkipPolicy | None,
) -> Stage:
    interior = Interior(inside)
    nested = [stage.fn.height + 1 for stage in inside if isinstance(stage, Map) and isinstance(stage.fn, Maker)]
    maker = Maker(start.key_fn, start.checks, interior, path_fn, skip_read, timeout, max(nested, default=0))
    inline = any(getattr(stage, "inline", False) for stage in inside)
    paths = Map(start.source, maker, "on_disk_cache", inline=inline, pool=interior.placement, made_at=start.made_at)
    skips_inside = any(Trait.SKIPS_ERRORS in stage.traits for stage in inside)
    return BlockEnd(with_policy(paths, policy), title="end_caching", skips_inside=skips_inside)
