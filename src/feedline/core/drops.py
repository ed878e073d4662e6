"""Which of its inputs a filter has dropped.

A later stage names the items that it holds by their place in the filter's output. With another filter function those
places would mean other records. So a filter's mark also says which inputs were dropped from the mark on, up to the
moment at which the state was read. A replay checks the function against that, and a changed run works out from it which
records were held, without the old function.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from feedline.core.bitmaps import NO, YES, pack_flags, unpack_flags
from feedline.core.lineage import NOWHERE, Lineage, SpanLog, from_inputs
from feedline.core.marks import Deferred
from feedline.core.origins import MadeOf

if TYPE_CHECKING:
    from feedline.core.context import Context
    from feedline.core.stage import Stage
    from feedline.core.stream import Stream

_PAGE = 4096
_MOST_SAVED = 2**26


def input_position(mark: Any) -> Any:
    """The input's position in a filter's mark. In format 1 the mark was that position alone."""
    return mark["input"] if mark is not None and "dropped" in mark else mark


def saved_drops(mark: Any) -> bytes | None:
    """The flags of the inputs from a filter's mark on, if it has them. `YES` is for a dropped one."""
    if mark is None or not (saved := mark.get("dropped")):
        return None
    return unpack_flags(saved["flags"])[: saved["inputs"]]


class _Page:
    """The flags of some inputs. A page refers only to later ones, so it is freed with the last mark that needs it."""

    __slots__ = ("flags", "later", "start")

    def __init__(self, start: int) -> None:
        self.start, self.flags = start, bytearray([NO]) * _PAGE
        self.later: _Page | None = None

    def between(self, start: int, stop: int) -> bytearray:
        flags = bytearray([NO]) * (stop - start)
        page: _Page | None = self
        while page is not None and page.start < stop:
            first, last = max(start, page.start), min(stop, page.start + _PAGE)
            if first < last:
                flags[first - start : last - start] = page.flags[first - page.start : last - page.start]
            page = page.later
        return flags


class _Kept(SpanLog[_Page]):
    """A filter's lineage. An entry's outputs are the inputs that were not dropped, from the start of its page on."""

    def __init__(self, stream: Stream, first: _Page) -> None:
        super().__init__(spare=4)
        self._input, self._first = self.reads(stream), [first]

    def begin(self, count: Callable[[], int]) -> None:
        super().begin(count)
        self.add(self._first.pop())

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        return from_inputs([*map(self._input_of, outputs)])

    def _input_of(self, output: int) -> tuple[Lineage, int]:
        page, since = self.entry_at(output)
        if since < 0:
            return NOWHERE, 0
        counted, stop = 0, since + 1
        while counted < stop:
            counted, stop = stop, stop + page.flags.count(YES, counted, stop)
        return self._input, page.start + stop - 1

    def needs(self, source: Lineage) -> int:
        page, since = self.entry_at(self.wanted())
        return page.start + max(0, since)


class DropLog:
    """Opens a filter's input. Call `drop` when the item last taken from it goes no further."""

    def __init__(self, ctx: Context, source: Stage, mark: Any) -> None:
        position, expected = input_position(mark), saved_drops(mark)
        self.input = ctx.open(source, position)
        self._ctx, self._count, self._first_output = ctx, self.input.count, ctx.start
        self._page = first = _Page(0 if position is None else int(position["count"]))
        self.lineage = _Kept(self.input, first)
        if expected:
            ctx.on_restore(lambda: self._check_after_replay(first, expected))

    def drop(self) -> tuple[bytearray, int, int]:
        """Returns the flags in use, and the inputs that they span. A tight loop can set later ones to `YES` itself."""
        index, page = self._count() - 1, self._page
        if index >= page.start + _PAGE:
            page.later = self._page = page = _Page(index)
            self.lineage.add(page)
        page.flags[index - page.start] = YES
        return page.flags, page.start, page.start + _PAGE

    def mark(self) -> dict[str, Any]:
        position = self.input.position()
        since = _Since(partial(self._decided, self._page, position.count, self.lineage.count()))
        return {"input": position, "dropped": Deferred(dict, since)}

    def _decided(self, page: _Page, start: int, outputs: int) -> bytearray:
        """The flags from the input `start` on, before which there were `outputs`. Any thread may call it."""
        kept = self.lineage.count() - outputs
        flags = page.between(start, min(self._count(), start + _MOST_SAVED))
        # The last input may have been read and not yet decided on. It then has the flag of a kept one.
        return flags.removesuffix(b"0") if flags.count(NO) > kept else flags

    def _check_after_replay(self, first: _Page, expected: bytes) -> None:
        run = self._ctx.run

        def check() -> None:
            found = self._decided(first, first.start, self._first_output)
            known = min(len(found), len(expected))
            if not run.marks_every_item and found[:known] != expected[:known]:
                raise self._ctx.diverged("it keeps other items than it did before the checkpoint")

        if run.replay.active:
            run.replay.afterwards(check, first=True)


class _Since:
    """The saved form of a log from one input on, as the pairs of a dict. It is pickled as that dict."""

    __slots__ = ("_flags",)

    def __init__(self, flags: Callable[[], bytearray]) -> None:
        self._flags = flags

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        yield "inputs", len(flags := self._flags())
        yield "flags", pack_flags(flags)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self),)
