"""`mix`: named sources, taken by weight. `samplers` chooses among them, and `mix_sources` keeps their places."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

from feedline.core.context import Context
from feedline.core.stage import (
    ENDLESS,
    WHOLE,
    Length,
    Share,
    Splitter,
    Stage,
    Trait,
    anywhere,
    counts_by_content,
    function_name,
    walk,
)
from feedline.core.stream import Cursor
from feedline.core.traces import RunningChecksum
from feedline.stages.branching.branches import junctions
from feedline.stages.cycle import Cycle
from feedline.stages.merging.inputs import Merge, length_if_free, total_length
from feedline.stages.merging.mix_sources import Positions, Sources, SourceSpec
from feedline.stages.merging.padding import PaddingWatch
from feedline.stages.merging.samplers import RandomSampler, Sampler, SizeSampler, Stop
from feedline.stages.merging.schedule import final_weight
from feedline.stages.merging.weight_changes import WeightChanges

_SOURCES_IN_LABEL = 8


@dataclass(frozen=True, eq=False, repr=False)
class Mix(Merge):
    """With `stop="never"` each source comes with a `Cycle` over it."""

    names: tuple[str, ...]
    weights: tuple[Any, ...]
    """Each is a number, or a source's part of a schedule."""
    stop: Stop
    tag: bool = False
    seed: int | None = None
    by: Callable[[Any], Any] | None = None
    lengths: tuple[int | None, ...] = ()
    """The items in one pass over each source, where they are known."""
    no_source_ends: bool = False
    """Each source is cycled, indexed and not empty, so that every lane has some of it."""

    name = "mix"

    @property
    def traits(self) -> Trait:
        return Trait.PORTABLE | Trait.NAMES_INPUTS | Trait.COUNTS_IN_MARK | Trait.REOPENS.when(self.reopens)

    @property
    def label(self) -> str:
        pairs = zip(self.names[:_SOURCES_IN_LABEL], self.weights, strict=False)
        parts = [name if self.scheduled else f"{name}={weight:g}" for name, weight in pairs]
        parts += [f"{len(self.names) - len(parts):,} more"] * (len(self.names) > len(parts))
        parts += ["on a schedule"] * self.scheduled + ([f"by={function_name(self.by)}"] if self.by else [])
        return f"mix({', '.join(parts)})"

    @property
    def draws(self) -> bool:
        return True

    @property
    def scheduled(self) -> bool:
        return isinstance(self.weights[0], dict)

    @property
    def weights_by_name(self) -> dict[str, Any]:
        return dict(zip(self.names, self.weights, strict=True))

    @property
    def reopens(self) -> bool:
        return self.stop == "cycle_until_all_exhausted"

    def shape(self) -> dict[str, Any]:
        shape = {"weights": self.weights_by_name, "stop": self.stop, "seed": self.seed}
        return shape | ({"by": True} if self.by else {}) | self.stagger_shape()

    def as_saved(self, saved: dict[str, Any]) -> Mix | None:
        """This mix with only the sources that a saved shape names, or `None` if it cannot go on from that shape."""
        old = saved.get("weights", ())
        if not set(old) <= set(self.names):
            return None
        known = [name in old for name in self.names]
        per_source = ("sources", "names", "weights", "lengths", "offsets")
        kept: dict[str, Any] = {name: tuple(compress(getattr(self, name), known)) for name in per_source}
        earlier = replace(self, **kept)
        return earlier if earlier.shape() | {"weights": old} == saved else None

    def length(self, share: Share) -> Length:
        lasting = list(map(final_weight, self.weights))
        lengths = list(compress(self.input_lengths(share), lasting))
        if self.stop not in ("all_exhausted", "never"):
            return ENDLESS if all(length == ENDLESS for length in lengths) else None
        total = total_length(lengths)
        # A source that is retired, with a checkpoint or by a schedule, may have given some of this epoch's items.
        return total if total == ENDLESS or all(lasting) else None

    def split(self, part: Splitter) -> Stage:
        if self.stop in ("all_exhausted", "never") or all(source.length(WHOLE) == ENDLESS for source in self.sources):
            return self.over(*map(part, self.sources))
        return super().split(part)

    @cached_property
    def _positions(self) -> Positions:
        if junctions(self):  # The branches of a fork have to be restored to one moment.
            return "all"
        nested = any(anywhere(Trait.COUNTS_IN_MARK, source) for source in self.sources)
        return "moved" if nested or any(map(counts_by_content, walk(self))) else "now and then"

    @cached_property
    def _has_checksums(self) -> bool:
        return anywhere(Trait.CHECKSUMS, self)

    @cached_property
    def _counts_packed_rows(self) -> bool:
        return self.by is None and any(stage.name == "pack" for stage in walk(self))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        changes, saved = WeightChanges(ctx, self.weights_by_name, mark is not None), {}
        if mark is not None:
            known = (name for name in self.names if name in mark["sources"] or changes.knew(name, int(mark["drawn"])))
            saved = {name: mark["sources"][name] for name in known}
        watch = None
        if self._counts_packed_rows:
            watch = ctx.run.shared.setdefault(
                ("padding", self.node), PaddingWatch(f"{self.label} at {self.made_at}")
            ).see
        specs = list(map(SourceSpec, self.names, self.sources, self.offsets or [0] * len(self.names), self.lengths))
        borrows = self.by is not None and self.stop == "never"
        sources = Sources(
            ctx,
            specs,
            saved,
            reopens=self.reopens,
            borrows=borrows,
            positions=self._positions,
            watch=watch,
            checksum=RunningChecksum((mark or {}).get("sum", 0)) if self._has_checksums else None,
        )
        common = ctx, sources, changes, self.stop, self.tag
        sampler: Sampler = (
            RandomSampler(ctx.key(seed=self.seed), self.no_source_ends, *common, mark=mark)
            if self.by is None
            else SizeSampler(self.by, *common, mark=mark)
        )
        return Cursor(sampler.items(), sampler.mark, sampler.skip, trace=sampler.trace, lineage=sources.lineage)


def pass_length(source: Stage) -> int | None:
    """The items in one pass over a source, which may be cycled already."""
    return length_if_free(source.source if isinstance(source, Cycle) else source)
