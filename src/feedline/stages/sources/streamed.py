"""A source that is read from start to end: an iterable or a generator function."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from feedline.core import seeds
from feedline.core.context import Context
from feedline.core.errors import FeedlineError, StateError
from feedline.core.stage import Length, Share, Stage, Trait, function_name
from feedline.core.stream import Cursor, drain
from feedline.stages.sources.history import History, read_already
from feedline.stages.sources.own_state import NO_STATE, Snapshots, closing_with, has_state, iterate_from, stepping
from feedline.workers.global_seeds import SeededCalls, preserved_globals

_END = object()


def epoch_number(ctx: Context) -> int:
    """What a source's `set_epoch` is given. Each round of a `cycle` gets a number of its own."""
    return ctx.passes[0] if len(ctx.passes) == 1 else seeds.key(ctx.passes) % 2**31


@dataclass(frozen=True, eq=False, repr=False)
class Streamed(Stage):
    data: Any
    resume: Literal["state", "reread"]
    seeded: bool = False
    history: History = field(default_factory=History)

    name = "items"

    @property
    def traits(self) -> Trait:
        return (
            Trait.USER_SOURCE
            | Trait.SEEDS_GLOBALS.when(self.seeded)
            | Trait.REREADS.when(self.resume == "reread")
            | Trait.VARIES_BY_EPOCH.when(hasattr(self.data, "set_epoch"))
        )

    @property
    def label(self) -> str:
        return f"items({function_name(self.data)})"

    @property
    def draws(self) -> bool:
        return self.seeded

    def shape(self) -> dict[str, Any]:
        return {"resume": self.resume}

    def length(self, share: Share) -> Length:
        # An iterable dataset's own `__len__` is often an estimate, so only the built-in containers are believed.
        return len(self.data) if type(self.data).__module__ == "builtins" and hasattr(self.data, "__len__") else None

    def open(self, ctx: Context, mark: Any) -> Cursor:
        reading = _Reading(self, ctx, mark)
        return Cursor(reading.items(), reading.mark if self.resume == "state" else None)


class _Reading:
    def __init__(self, stage: Streamed, ctx: Context, mark: Any) -> None:
        self._stage, self._ctx, self._data = stage, ctx, stage.data
        mark = mark or {"state": None, "at": 0, "read": 0, "ended": False}
        self._read, self._ended = int(mark["read"]), bool(mark["ended"])
        self._saved = Snapshots(mark["state"], int(mark["at"]))
        self._iterator: Iterator[Any] | None = None
        if self._read and not self._ended:
            ctx.on_restore(self._start)

    def _start(self) -> Iterator[Any]:
        stage, ctx, saved = self._stage, self._ctx, self._saved
        if has_state(self._data):
            self._data = stage.history.borrow(stage, self._data, ctx, rewind=not saved.at)
            ctx.on_close(self._drop_iterator)
        data = self._data
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch_number(ctx))
        try:
            iterator = iterate_from(data, saved.state if saved.at else NO_STATE)
        except (LookupError, TypeError) as error:
            if not saved.at:
                raise
            raise StateError(
                f"{stage.label} cannot load the state that it saved ({type(error).__name__}: {error}).\n"
                "Load the checkpoint whole, into the kind of source that it was saved from."
            ) from error
        if not has_state(data):
            stage.history.check_reuse(stage, iterator, ctx)
        if iterator is not data:
            closing_with(ctx, iterator)
        self._iterator = iterator = self._seeded(iterator) if stage.seeded else stepping(iterator)
        if (behind := self._read - saved.at) != drain(iterator, behind):
            raise ctx.diverged("it ended before the saved position")
        return iterator

    def _drop_iterator(self) -> None:
        self._iterator = None

    def _seeded(self, iterator: Iterator[Any]) -> Iterator[Any]:
        key, position = self._ctx.key(), self._saved.at
        seeded_next = SeededCalls(lambda items: next(items, _END), self._stage.label)
        while True:
            with preserved_globals():
                item = seeded_next(iterator, seeds.draw(key, position))
            if item is _END:
                return
            position += 1
            yield item

    def items(self) -> Iterator[Any]:
        if self._ended:
            return
        history = self._stage.history
        try:
            iterator = self._start() if self._iterator is None else self._iterator
            for item in islice(iterator, 1):
                history.gave_items, history.rewinds = True, history.exhausted
                self._read += 1
                yield item
                for item in iterator:
                    self._read += 1
                    yield item
        except FeedlineError:
            raise
        except Exception as error:
            error.add_note(f"In {self._stage.label}, on item {self._read:,}.")
            raise
        if history.gave_items and not self._read:
            raise read_already(self._stage)
        history.exhausted = True
        # Many sources rewind at their end, so from here on their state would repeat the pass.
        self._ended = True

    def mark(self) -> dict[str, Any]:
        saved = self._saved
        if self._iterator is not None and not self._ended:
            saved.update(self._data, self._read, always=self._ctx.run.marks_every_item)
        return {"state": saved.state, "at": saved.at, "read": self._read, "ended": self._ended}
