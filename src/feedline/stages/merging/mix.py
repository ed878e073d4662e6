"""`mix`: named sources, sampled by weight."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, TypeAlias

from feedline.core import seeds
from feedline.core.context import Context
from feedline.core.stage import ENDLESS, WHOLE, Length, Share, Splitter, Stage, Trait
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Trace
from feedline.stages.merging.inputs import Merge, total_length
from feedline.stages.merging.schedule import Schedule

Stop: TypeAlias = Literal["first_exhausted", "all_exhausted", "cycle_until_all_exhausted", "never"]

_BLOCK = 512
_END = object()


@dataclass(frozen=True, eq=False, repr=False)
class Mix(Merge):
    """With `stop="never"` each source comes with a `Cycle` over it."""

    names: tuple[str, ...]
    weights: tuple[float, ...]
    stop: Stop
    tag: bool = False
    seed: int | None = None

    name = "mix"

    @property
    def traits(self) -> Trait:
        return Trait.PORTABLE | Trait.NAMES_INPUTS | Trait.REOPENS.when(self.reopens)

    @property
    def label(self) -> str:
        return f"mix({', '.join(f'{name}={weight:g}' for name, weight in self.weights_by_name.items())})"

    @property
    def draws(self) -> bool:
        return True

    @property
    def weights_by_name(self) -> dict[str, float]:
        return dict(zip(self.names, self.weights, strict=True))

    @property
    def reopens(self) -> bool:
        return self.stop == "cycle_until_all_exhausted"

    def shape(self) -> dict[str, Any]:
        return {"weights": self.weights_by_name, "stop": self.stop, "seed": self.seed}

    def accepts(self, saved: dict[str, Any]) -> bool:
        same_rules = saved.get("stop") == self.stop and saved.get("seed") == self.seed
        return same_rules and set(saved.get("weights", ())) <= set(self.names)

    def length(self, share: Share) -> Length:
        sampled = [source for source, weight in zip(self.sources, self.weights, strict=True) if weight]
        if self.stop in ("all_exhausted", "never"):
            length = total_length(sampled, share)
            # A source that is retired with a checkpoint has given some of this epoch's items.
            return length if length == ENDLESS or all(self.weights) else None
        return ENDLESS if all(source.length(share) == ENDLESS for source in sampled) else None

    def split(self, part: Splitter) -> Stage:
        endless = all(source.length(WHOLE) == ENDLESS for source in self.sources)
        if endless or self.stop in ("all_exhausted", "never"):
            return self.over(*map(part, self.sources))
        return super().split(part)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        sampler = _Sampler(self, ctx, mark)
        return Cursor(sampler.items(), sampler.mark, sampler.skip, trace=sampler.trace)


class _Source:
    def __init__(self, mix: Mix, ctx: Context, name: str, stage: Stage, mark: Any) -> None:
        self.name, self._stage, self._ctx, self._reopens = name, stage, ctx, mix.reopens
        self.passes = 0 if mark is None else int(mark["passes"])
        """The number of times that it has come to its end."""
        self.stream = self._open(None) if mark is None else mark["input"] and self._open(mark["input"])

    def _open(self, position: Any) -> Any:
        passes = (*self._ctx.passes, self.passes) if self._reopens else None
        return self._ctx.open(self._stage, position, passes=passes)

    def end_pass(self) -> None:
        stream, self.stream, self.passes = self.stream, None, self.passes + 1
        again = self._reopens and stream.count() > 0
        stream.close()
        if again:
            self.stream = self._open(None)

    def mark(self) -> dict[str, Any]:
        return {"passes": self.passes, "input": self.stream and self.stream.position()}


class _Sampler:
    def __init__(self, stage: Mix, ctx: Context, mark: Any) -> None:
        self._stage, self._key = stage, ctx.key(seed=stage.seed)
        self._schedule = schedule = Schedule(ctx, stage.weights_by_name, mark is not None)
        self._drawn = 0 if mark is None else int(mark["drawn"])
        self._ended = mark is not None and bool(mark["ended"])
        self._sources = []
        for name, source in zip(stage.names, stage.sources, strict=True):
            known = mark is not None and (name in mark["sources"] or schedule.knew(name, self._drawn))
            self._sources.append(_Source(stage, ctx, name, source, mark["sources"][name] if known else None))
        self._picks: list[_Source] = []
        """The coming draws, last first."""
        self._last: Stream | None = None
        if schedule.changing:
            ctx.on_restore(lambda: schedule.change_after_replay(lambda: self._drawn, self._picks.clear))

    def _draw_more(self) -> bool:
        import numpy as np

        weights, until = self._schedule.at(self._drawn)
        live = [source for source in self._sources if source.stream is not None and weights.get(source.name)]
        if not self._ended and (not live or (self._stage.reopens and all(source.passes for source in live))):
            # The end takes a draw, so that weights which change after it cannot undo it in a replay.
            self._ended, self._drawn = True, self._drawn + 1
        if self._ended:
            self._last = None
            return False
        *bounds, total = accumulate(weights[source.name] for source in live)
        spots = seeds.fractions(self._key, np.arange(self._drawn, min(until, self._drawn + _BLOCK))) * total
        self._picks.extend(map(live.__getitem__, np.searchsorted(bounds, spots[::-1], side="right").tolist()))
        return True

    def _exhausted(self, source: _Source) -> None:
        """The draw that found a source at its end is made again, among the sources that are live then."""
        source.end_pass()
        self._ended = self._stage.stop == "first_exhausted"
        if source.stream is None:
            # With the same number, its share would go to its neighbours in the order of names.
            self._drawn += 1
        self._picks.clear()

    def items(self) -> Iterator[Any]:
        picks, tag = self._picks, self._stage.tag
        while picks or self._draw_more():
            source = picks.pop()
            stream = source.stream
            if (item := next(stream.items, _END)) is _END:
                self._exhausted(source)
                continue
            self._drawn += 1
            self._last = stream
            yield (source.name, item) if tag else item

    def skip(self, n: int) -> int:
        done = 0
        while done < n and (self._picks or self._draw_more()):
            source = self._picks.pop()
            if source.stream.skip(1):
                done, self._drawn, self._last = done + 1, self._drawn + 1, source.stream
            else:
                self._exhausted(source)
        return done

    def mark(self) -> dict[str, Any]:
        sources = {source.name: source.mark() for source in self._sources}
        return {"drawn": self._drawn, "ended": self._ended, "sources": sources}

    def trace(self) -> Trace | None:
        return None if self._last is None else self._last.trace()
