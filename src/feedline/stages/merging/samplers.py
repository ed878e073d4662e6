"""How a mix chooses the source of its next item: at random by weight, or so as to keep the sizes in proportion.

Both work in blocks, within which the weights and the sources that are left stay the same.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, Literal, TypeAlias

from feedline.core import seeds
from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.marks import LazyMark
from feedline.core.stream import drain
from feedline.core.traces import Summed, Trace, blame, locate
from feedline.stages.merging.mix_sources import MixSource, Sources, SourcesMark
from feedline.stages.merging.schedule import LaneWeights
from feedline.stages.merging.weight_changes import WeightChanges

Stop: TypeAlias = Literal["first_exhausted", "all_exhausted", "cycle_until_all_exhausted", "never"]

MAX_EMPTY_RUN = 1_000_000
"""The most items of size 0 in a row. They do not bring their source nearer its share, so no other would get a turn."""

_BLOCK = 512
_FEW_SOURCES = 12
"""Up to here lists are faster than NumPy. The arithmetic is the same, bit for bit."""
_END = object()


class Sampler:
    def __init__(
        self, ctx: Context, sources: Sources, changes: WeightChanges, stop: Stop, tag: bool, *, mark: Any
    ) -> None:
        self._ctx, self._sources, self._changes, self._stop, self._tag = ctx, sources, changes, stop, tag
        self._weights: LaneWeights | None = None
        self._ended = mark is not None and bool(mark["ended"])
        self._empty_draws = 0 if mark is None else int(mark["drawn"]) - sources.given
        """Draws that gave no item."""
        self._last: MixSource | None = None
        if changes.changing:
            ctx.on_restore(lambda: changes.change_after_replay(lambda: self.drawn, self._end_block))

    @property
    def _block(self) -> int:
        """The most draws in a block. To start one takes time for each source."""
        return max(_BLOCK, 4 * len(self._sources.all))

    @property
    def drawn(self) -> int:
        return self._sources.given + self._empty_draws

    def _end_block(self) -> None:
        raise NotImplementedError

    def _next_block(self, count: float) -> tuple[Any, int, float] | None:
        """The weights, with 0 for sources that have ended, and for how many draws and up to which count they hold."""
        sources, drawn = self._sources, self.drawn
        sources.trim_log()
        saved, until_draw = self._changes.at(drawn)
        if self._weights is None or self._weights.saved is not saved:
            self._weights = LaneWeights(saved, [source.name for source in sources.all], self._ctx.share.lanes)
        now, until_count = self._weights.at(count)
        now, later = now * sources.open, self._weights.later(count) * sources.open
        wanted = (now > 0) | later.any(axis=0)
        if self._stop == "cycle_until_all_exhausted":
            wanted &= sources.in_first_pass
        if not self._ended and not wanted.any():
            # The end takes a draw, so that weights which change after it cannot undo it in a replay.
            self._ended, self._empty_draws = True, self._empty_draws + 1
        if self._ended:
            self._last = None
            sources.record_end()
            return None
        if not now.any():  # All that the schedule asks for now have ended, and ending here would lose the others.
            now = next(row for row in later if row.any())
        return now, min(self._block, until_draw - drawn), until_count

    def _exhausted(self, source: MixSource) -> None:
        """The draw that found a source at its end is made again, among the sources that are left."""
        self._sources.end_pass(source)
        self._ended = self._stop == "first_exhausted"
        if source.stream is None:
            # With the same number, its share would go to its neighbours in the order of names.
            self._empty_draws += 1
        self._end_block()

    def items(self) -> Iterator[Any]:
        raise NotImplementedError

    def skip(self, n: int) -> int:
        raise NotImplementedError

    def mark(self) -> LazyMark:
        return LazyMark(_spelled_out, self.drawn, self._ended, self._sources.mark())

    def trace(self) -> Trace | Summed | None:
        last = None if self._last is None or self._last.stream is None else self._last.stream.trace()
        return last if self._sources.checksum is None else Summed(last, self._sources.checksum.total)


def _spelled_out(skip: int, drawn: int, ended: bool, sources: SourcesMark, total: Any = None, owed: Any = None) -> Any:
    mark = {"drawn": drawn, "ended": ended, **sources.spelled_out(skip)}
    if total is not None:
        mark["total"] = total
        for source, amount in zip(mark["sources"].values(), owed, strict=True):
            source["owed"] = None if amount == -math.inf else float(amount)
    return mark


class RandomSampler(Sampler):
    def __init__(self, key: int, no_source_ends: bool, *arguments: Any, mark: Any) -> None:
        self._key, self._no_source_ends = key, no_source_ends
        self._picks: list[MixSource] = []
        """The coming draws, last first."""
        super().__init__(*arguments, mark=mark)

    @property
    def _block(self) -> int:
        return super()._block if self._no_source_ends else _BLOCK  # An end throws the block's draws away.

    def _end_block(self) -> None:
        self._picks.clear()

    def _draw_more(self) -> bool:
        import numpy as np

        given, drawn = self._sources.given, self.drawn
        if (block := self._next_block(given)) is None:
            return False
        weights, draws, until_count = block
        live = weights.nonzero()[0]
        bounds = weights[live].cumsum()
        numbers = np.arange(drawn, drawn + math.ceil(min(draws, until_count - given)))
        spots = seeds.fractions(self._key, numbers[::-1]) * bounds[-1]
        self._picks.extend(map(self._sources.all.__getitem__, live[bounds[:-1].searchsorted(spots, "right")].tolist()))
        return True

    def items(self) -> Iterator[Any]:
        picks, tag, sources = self._picks, self._tag, self._sources
        while picks or self._draw_more():
            source = picks.pop()
            if (item := next(source.items, _END)) is _END:
                self._exhausted(source)
                continue
            sources.log.sources.append(source.index)
            self._last = source
            yield (source.name, item) if tag else item

    def skip(self, n: int) -> int:
        if n > 1 and self._no_source_ends:
            return self._skip_in_bulk(n)
        done = 0
        while done < n and (self._picks or self._draw_more()):
            source = self._picks.pop()
            if self._sources.skip_one(source):
                self._sources.log.sources.append(source.index)
                done, self._last = done + 1, source
            else:
                self._exhausted(source)
        return done

    def _skip_in_bulk(self, n: int) -> int:
        """Where no source can end, the draws do not depend on the sources, so each of those can skip all at once."""
        picks, done, due = self._picks, 0, Counter[int]()
        while done < n and (picks or self._draw_more()):
            taken = [source.index for source in picks[: done - n - 1 : -1]]
            del picks[-len(taken) :]
            self._sources.log.sources.extend(taken)
            due.update(taken)
            done, self._last = done + len(taken), self._sources.all[taken[-1]]
        for index, count in due.items():
            source = self._sources.all[index]
            if source.stream is None or source.stream.skip(count) < count:
                raise self._ctx.diverged(f"its source {source.name!r} has a length, and gave nothing in a pass")
        return done


class SizeSampler(Sampler):
    """Takes each item from the source that is furthest behind its share.

    An item adds to what every source is owed, by its share, and is taken off what its own source is owed. So no source
    is ever ahead by more than one of its items.
    """

    def __init__(self, by: Callable[[Any], Any], *arguments: Any, mark: Any) -> None:
        super().__init__(*arguments, mark=mark)
        self._by = by
        self._total = 0 if mark is None else mark["total"] + 0
        saved = {} if mark is None else {name: source["owed"] for name, source in mark["sources"].items()}
        amounts = (saved.get(source.name) for source in self._sources.all)
        self._owed: Any = [-math.inf if amount is None else float(amount) for amount in amounts]
        """Minus infinity for a source that has no share now."""
        self._until_total = 0.0
        self._items = self._take()

    def _end_block(self) -> None:
        self._until_total = 0.0

    def _set_shares(self, weights: Any) -> Any:
        import numpy as np

        shares, owed = weights / weights.cumsum()[-1], np.array(self._owed)
        # A source starts with a trace of its share, so that among equals the largest goes first.
        owed = np.where(shares > 0, np.where(owed == -math.inf, shares * 2.0**-30, owed), -math.inf)
        self._owed = owed.tolist() if len(owed) <= _FEW_SOURCES else owed
        return list(enumerate(shares.tolist())) if len(owed) <= _FEW_SOURCES else shares

    def items(self) -> Iterator[Any]:
        return self._items

    def _take(self) -> Iterator[Any]:
        from numpy import add, multiply, zeros

        boxed, gains = zeros(()), zeros(len(self._owed))  # So that NumPy makes no array for an item.
        by, tag, everyone, total = self._by, self._tag, self._sources.all, self._total
        few, by_len, empty_run, lowest = len(everyone) <= _FEW_SOURCES, by is len, 0, -math.inf
        while (block := self._next_block(total)) is not None:
            weights, draws, self._until_total = block
            shares = self._set_shares(weights)
            owed, sizes, taken = self._owed, self._sources.log.sizes, self._sources.log.sources
            turn = owed.index(max(owed)) if few else int(owed.argmax())
            each = owed if few else owed.data  # A buffer's items are reached faster than an array's.
            for _ in range(draws):
                source = everyone[turn]
                if (item := next(source.items, _END)) is _END:
                    self._exhausted(source)
                    break
                self._last = source
                try:
                    size = by(item)
                    if isinstance(item, dict) if by_len else (type(size) is not int or size < 0):
                        size = _checked_size(size, item, by)
                except Exception as error:
                    raise blame(error, self._ctx.stage.label, self._place(source, item))  # noqa: B904 - it is chained
                if size:
                    empty_run = 0
                elif (empty_run := empty_run + 1) > MAX_EMPTY_RUN:
                    raise DataError(
                        f"{self._ctx.stage.label} has had {MAX_EMPTY_RUN:,} items of size 0 in a row, up to "
                        f"{self._place(source, item)}.\nFilter the empty items out, or check what `by` measures."
                    )
                sizes.append(size)
                taken.append(turn)
                self._total = total = total + size
                amount = float(size)
                each[turn] -= amount
                if few:
                    most = lowest
                    for index, share in shares:
                        owed[index] = now = owed[index] + share * amount
                        if now > most:
                            most, turn = now, index
                else:
                    boxed[()] = amount
                    add(owed, multiply(shares, boxed, gains), owed)
                    turn = int(owed.argmax())
                yield (source.name, item) if tag else item
                if total >= self._until_total:
                    break

    def _place(self, source: MixSource, item: Any) -> str:
        assert source.stream is not None
        return f"{locate(source.stream.trace(), item)} of {source.name!r}"

    def skip(self, n: int) -> int:
        return drain(self._items, n)  # Only an item can tell its size.

    def mark(self) -> LazyMark:
        return LazyMark(_spelled_out, self.drawn, self._ended, self._sources.mark(), self._total, self._owed.copy())


def _checked_size(size: Any, item: Any, by: Callable[[Any], Any]) -> float:
    if by is len and isinstance(item, Mapping):
        for name in ("input_ids", "tokens"):
            if name in item:
                return len(item[name])
        raise TypeError(
            f"by=len would count the fields of a dict, which has {list(item)} and neither 'input_ids' nor 'tokens'.\n"
            "Pass a function that measures the right field."
        )
    if getattr(size, "shape", None) == ():
        size = size.item()
    if not isinstance(size, Real) or not 0 <= float(size) < math.inf:
        raise ValueError(f"by must give a finite number of 0 or more, not {size!r:.60}.")
    return int(size) if isinstance(size, int) else float(size)
