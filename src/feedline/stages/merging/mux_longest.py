"""`mux_longest`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.context import Context
from feedline.core.lineage import Picks
from feedline.core.stage import Length, Share, Trait, anywhere
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import RunningChecksum, Summed, Trace
from feedline.stages.merging.inputs import Inputs, Merge, total_length

_END = object()


@dataclass(frozen=True, eq=False, repr=False)
class MuxLongest(Merge):
    name = "mux_longest"
    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.PORTABLE

    def length(self, share: Share) -> Length:
        return total_length(self.input_lengths(share))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        inputs = Inputs(ctx, self.sources, None if mark is None else mark["inputs"], self.shares(ctx.share))
        checksum = RunningChecksum((mark or {}).get("sum", 0)) if anywhere(Trait.CHECKSUMS, self) else None
        ring = _Ring(inputs, -1 if mark is None else int(mark["last"]), checksum)
        return Cursor(ring.items(), ring.mark, ring.skip, trace=ring.trace, lineage=ring.picks)


class _Ring:
    def __init__(self, inputs: Inputs, last: int, checksum: RunningChecksum | None) -> None:
        self._inputs = inputs
        self._checksum = checksum
        self.picks = Picks()
        self.last = last
        """The input whose turn it was last."""

    def _turn(self) -> Stream | None:
        streams = self._inputs.streams
        for _ in streams:
            self.last = (self.last + 1) % len(streams)
            if (stream := streams[self.last]) is not None:
                self.picks.follow(stream)
                return stream
        return None

    def items(self) -> Iterator[Any]:
        while (stream := self._turn()) is not None:
            if (item := next(stream.items, _END)) is _END:
                self._inputs.finish(self.last)
                continue
            if self._checksum is not None:
                self._checksum.add(stream)
            yield item

    def skip(self, n: int) -> int:
        done = 0
        while done < n and (stream := self._turn()) is not None:
            if stream.skip(1) if self._checksum is None else self._checksum.skip(stream, 1):
                done += 1
            else:
                self._inputs.finish(self.last)
        return done

    def mark(self) -> dict[str, Any]:
        mark = {"inputs": self._inputs.mark(), "last": self.last}
        return mark if self._checksum is None else mark | {"sum": self._checksum.total}

    def trace(self) -> Trace | Summed | None:
        stream = self._inputs.streams[self.last]
        last = None if stream is None else stream.trace()
        return last if self._checksum is None else Summed(last, self._checksum.total)
