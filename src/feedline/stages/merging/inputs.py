"""What the stages with several inputs have in common."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, repeat
from typing import Any, Self

from feedline.core.context import Context
from feedline.core.marks import Position
from feedline.core.stage import ENDLESS, WHOLE, Length, Share, Stage, walk
from feedline.core.stream import Stream


@dataclass(frozen=True, eq=False, repr=False)
class Merge(Stage):
    sources: tuple[Stage, ...]
    offsets: tuple[int, ...] = field(default=(), kw_only=True)
    """With `stagger=True`, the lane that gets each input's first record, before it is taken modulo the lanes."""

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.sources

    def over(self, *inputs: Stage) -> Self:
        return self if inputs == self.sources else replace(self, sources=inputs)

    @property
    def label(self) -> str:
        return f"{self.name}({len(self.sources)} inputs)"

    def shape(self) -> dict[str, Any]:
        return {"inputs": len(self.sources)} | self.stagger_shape()

    def stagger_shape(self) -> dict[str, Any]:
        return {"stagger": list(self.offsets)} if self.offsets else {}

    def shares(self, share: Share) -> Iterator[Share]:
        """The part of each input that a lane reads."""
        return (shifted(share, offset) for offset in self.offsets or repeat(0, len(self.sources)))

    def input_lengths(self, share: Share) -> list[Length]:
        return [source.length(own) for source, own in zip(self.sources, self.shares(share), strict=True)]


def shifted(share: Share, offset: int) -> Share:
    return Share((share.lane - offset) % share.lanes, share.lanes) if offset else share


def staggered(sources: Sequence[Stage]) -> tuple[int, ...]:
    """Offsets with which the dealing goes on from one input to the next, so that the odd records go to all lanes."""
    lengths = (length_if_free(source) for source in sources[:-1])
    return tuple(accumulate((1 if length is None else length for length in lengths), initial=0))


def length_if_free(source: Stage) -> int | None:
    """The length of a finite input, unless finding it would read the data, as for a `flatmap` with a `len_fn`."""
    if any(stage.shape().get("len_fn") for stage in walk(source)):
        return None
    return None if (length := source.length(WHOLE)) is None or length == ENDLESS else int(length)


def total_length(lengths: Sequence[Length]) -> Length:
    return None if None in lengths else sum(length or 0 for length in lengths)


class Inputs:
    """Inputs that end one by one. One that has ended is closed, so that it holds back no branch of a fork.

    All are opened at once, so that a fork knows from the start which of its branches will be read.
    """

    def __init__(
        self, ctx: Context, sources: Sequence[Stage], mark: Any, shares: Iterable[Share] | None = None
    ) -> None:
        self.streams: list[Stream | None]
        parts = list(zip(sources, shares or repeat(ctx.share), strict=False))
        if mark is None:
            self.streams = [ctx.open(source, share=share) for source, share in parts]
        else:
            pairs = zip(parts, mark, strict=True)
            self.streams = [None if at is None else ctx.open(source, at, share=share) for (source, share), at in pairs]

    def finish(self, index: int) -> None:
        stream, self.streams[index] = self.streams[index], None
        if stream is not None:
            stream.close()

    def mark(self) -> list[Position | None]:
        return [None if stream is None else stream.position() for stream in self.streams]
