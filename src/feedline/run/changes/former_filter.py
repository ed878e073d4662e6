"""A filter whose function is gone, played back from the log in its mark."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.bitmaps import YES
from feedline.core.context import Context
from feedline.core.drops import input_position, saved_drops
from feedline.core.stream import Cursor
from feedline.stages.maps import Dropping


@dataclass(frozen=True, eq=False, repr=False)
class FormerFilter(Dropping):
    """Raises `StateError` where the log ends. It is only read while a state is loaded, and never saved."""

    name = "filter"

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream, flags = ctx.open(self.source, input_position(mark)), saved_drops(mark) or b""

        def items() -> Iterator[Any]:
            for index, item in enumerate(stream.items):
                if index == len(flags):
                    raise ctx.diverged("the state does not say which items the old filter kept")
                if flags[index] != YES:
                    yield item

        return Cursor(items(), stream.position, trace=stream.trace)
