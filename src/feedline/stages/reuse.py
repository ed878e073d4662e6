"""A pipe that one plan reads in more than one place, with no fork between."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from feedline.core.context import Context
from feedline.core.stage import Length, Share, Splitter, Stage, Trait, Unary
from feedline.core.stream import Cursor, Following


@dataclass(frozen=True, eq=False, repr=False)
class Reuse(Unary):
    """A further reading of its input. It draws the same numbers as the first, but keeps journals of its own.

    Each reading stands at another place, and may meet other errors.
    """

    name = "reuse"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT | Trait.PORTABLE

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def split(self, part: Splitter) -> Stage:
        # Not `per_lane`: a `zip` would then take both readings for one and split earlier than saved states have it.
        return self.over(part(self.source))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        ctx.readings += (self.node,)
        stream = ctx.open(self.source, mark)
        return Following(stream)
