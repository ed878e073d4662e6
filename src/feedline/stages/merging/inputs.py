"""What the stages with several inputs have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from feedline.core.context import Context
from feedline.core.marks import Position
from feedline.core.stage import Length, Share, Stage
from feedline.core.stream import Stream


@dataclass(frozen=True, eq=False, repr=False)
class Merge(Stage):
    sources: tuple[Stage, ...]

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.sources

    def over(self, *inputs: Stage) -> Self:
        return self if inputs == self.sources else replace(self, sources=inputs)

    @property
    def label(self) -> str:
        return f"{self.name}({len(self.sources)} inputs)"

    def shape(self) -> dict[str, Any]:
        return {"inputs": len(self.sources)}


def total_length(sources: Sequence[Stage], share: Share) -> Length:
    lengths = [source.length(share) for source in sources]
    return None if None in lengths else sum(length or 0 for length in lengths)


class Inputs:
    """Inputs that end one by one. One that has ended is closed, so that it holds back no branch of a fork.

    All are opened at once, so that a fork knows from the start which of its branches will be read.
    """

    def __init__(self, ctx: Context, sources: Sequence[Stage], mark: Any) -> None:
        self.streams: list[Stream | None]
        if mark is None:
            self.streams = [ctx.open(source) for source in sources]
        else:
            self.streams = [at and ctx.open(source, at) for source, at in zip(sources, mark, strict=True)]

    def finish(self, index: int) -> None:
        stream, self.streams[index] = self.streams[index], None
        if stream is not None:
            stream.close()

    def mark(self) -> list[Position | None]:
        return [None if stream is None else stream.position() for stream in self.streams]
