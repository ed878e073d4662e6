"""Working out what a stage's outputs are made of by watching it, for stages that keep no lineage.

The rule is that an output is made of the input items that the stage read for it, less those that its backlog still
holds, and with those that the backlog has just let go. This costs some microseconds for each item and stage, so it is
done only on a replay.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from feedline.core.context import Context
from feedline.core.indices import Indices
from feedline.core.lineage import SPARE
from feedline.core.origins import UNKNOWN, Inexact, MadeOf
from feedline.core.stage import Trait, built_in
from feedline.core.stream import Stream
from feedline.stages.branching.lineage import SHARED_REACH

_ONE_INPUT_EACH = Trait.KEEPS_NUMBERS | Trait.ITEMWISE
_END = object()


class _Read(NamedTuple):
    stream: Stream
    number: int
    made_of: MadeOf

    @property
    def held(self) -> bool:
        return self.stream.held is not None and self.number in self.stream.held


class _Watched:
    """One open stage: the input items that it has read and not yet used, and the origins of its recent outputs."""

    def __init__(self) -> None:
        self.wanted = True
        """False once the stage turns out to need no watching."""
        self.reads: list[_Read] = []
        self.inputs: WeakKeyDictionary[Context, int] = WeakKeyDictionary()
        """The order in which the inputs were opened."""
        self._last: list[_Read] = []
        self._outputs: dict[int, MadeOf] = {}
        self._cut_at = SPARE

    def made_of(self, output: int) -> MadeOf:
        return self._outputs.get(output, UNKNOWN)

    def items(self, stream: Stream, items: Iterator[Any]) -> Iterator[Any]:
        stage = stream.ctx.stage
        one_each = bool(stage.traits & _ONE_INPUT_EACH) and len(stage.inputs) == 1
        # A generator, or a stage from another package, may hold items where they cannot be seen.
        exact = one_each or (stream.has_marks and built_in(stage))
        while True:
            # What was read since the last output went into a restore, or into outputs that were passed over.
            self._last = self._used()[-1:] or self._last
            if (item := next(items, _END)) is _END:
                return
            found: MadeOf = UNKNOWN
            if self.inputs:
                if used := sorted(self._used(), key=lambda read: self.inputs[read.stream.ctx]) or self._last:
                    found = used[-1].made_of if one_each else [read.made_of for read in used]
                self._last = used[-1:]
            elif Trait.KEEPS_NUMBERS in stage.traits and (trace := stream.trace())[2] is not None:
                (found,) = trace[2].made_of([trace[0]])
            self._note(stream, found if exact else Inexact(found))
            yield item

    def _used(self) -> list[_Read]:
        """Take out the reads that no backlog holds."""
        used = [read for read in self.reads if not read.held]
        self.reads = [read for read in self.reads if read.held]
        return used

    def _note(self, stream: Stream, found: MadeOf) -> None:
        self._outputs[stream.count() - 1] = found
        if len(self._outputs) > self._cut_at:
            wanted = stream.lineage.wanted()
            self._outputs = {output: origins for output, origins in self._outputs.items() if output >= wanted}
            self._cut_at = 2 * len(self._outputs) + SPARE


class OriginObserver:
    """A run's observer. It sees a stage's inputs before the stage, and so before it knows if the stage keeps a log."""

    def __init__(self) -> None:
        self._watched: dict[Context, _Watched] = {}
        self._opened = count()

    def _of(self, ctx: Context) -> _Watched:
        if ctx not in self._watched:
            self._watched[ctx] = _Watched()
            ctx.on_close(lambda: self._watched.pop(ctx, None))
        return self._watched[ctx]

    def __call__(self, stream: Stream) -> None:
        own, lineage, parent = self._of(stream.ctx), stream.lineage, stream.ctx.parent
        own.wanted = not lineage.logs and lineage.observed is None
        if own.wanted:
            lineage.observed, stream.items = own.made_of, own.items(stream, stream.items)
        if parent is not None and parent.parent is not None:
            if isinstance(stage := stream.ctx.stage, Indices) and stage.table is None and stage.records is None:
                return  # These numbers steer their reader, and are no records.
            reader = self._of(parent)
            reader.inputs[stream.ctx] = next(self._opened)
            stream.items = _reporting(stream, stream.items, reader)
        elif parent is not None and parent.stage is not stream.ctx.stage:
            lineage.reach = SHARED_REACH  # A branch that has closed no longer says what it needs.


def _reporting(stream: Stream, items: Iterator[Any], reader: _Watched) -> Iterator[Any]:
    for item in items:
        if reader.wanted:
            index = stream.count() - 1
            reader.reads.append(_Read(stream, index, *stream.lineage.made_of([index])))
        yield item
