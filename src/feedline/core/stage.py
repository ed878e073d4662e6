"""The nodes of a plan."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

if TYPE_CHECKING:
    from feedline.core.context import Context
    from feedline.core.indices import Indices
    from feedline.core.stream import Cursor

Length: TypeAlias = "int | float | None"
"""A count, `ENDLESS`, or `None` when only reading would tell."""

ENDLESS = math.inf

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Share(NamedTuple):
    """One lane's part of the data."""

    lane: int = 0
    lanes: int = 1

    def of(self, length: Length) -> Length:
        """How many of `length` items this lane gets when they are dealt in turn."""
        if length is None or length == ENDLESS:
            return length
        return len(range(self.lane, int(length), self.lanes))


WHOLE = Share()


class Splitter(Protocol):
    """Splits a plan into lanes. It remembers its results, so a shared input stays shared."""

    lanes: int

    def __call__(self, stage: Stage) -> Stage:
        """A stage that yields one lane's part of `stage`, split as early as `stage` allows."""

    def after(self, stage: Stage) -> Stage:
        """A stage that runs all of `stage` in every lane, and keeps item `k` in lane `k % lanes`."""


def _calling_line() -> str:
    """A new string for each stage, whose identity ties the stage to the copies that compiling makes of it."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, "<string>")):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """An immutable node of a plan. Subclasses are dataclasses with `frozen=True, eq=False`."""

    made_at: str = field(default_factory=_calling_line, kw_only=True)
    node: str = field(default="", kw_only=True)
    """Set by the compiler, and kept through rewrites. It keys the stage's random numbers and its journal."""

    name: ClassVar[str] = "stage"
    """What a checkpoint calls the stage, so it never changes."""

    transparent: ClassVar[bool] = False
    """Gives one item for each, in order, and stands where its input stands, so a checkpoint does not know of it."""

    itemwise: ClassVar[bool] = False
    """Each output comes from one input item alone, in the input's order."""

    reads_in_background: ClassVar[bool] = False
    """Pulls its input from a thread of its own."""

    fixes_input: ClassVar[bool] = False
    """Its input has to give the same pass each time, so `allow_changes` cannot change that in mid-epoch."""

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return ()

    @property
    def input_names(self) -> tuple[str, ...]:
        """Names for the inputs, if any. Stages under a named input keep their `node` when other inputs come and go."""
        return ()

    def over(self, *inputs: Stage) -> Self:
        """The same stage over other inputs."""
        return self

    @property
    def label(self) -> str:
        """The stage as messages show it, such as `map(decode)`."""
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.shape().items())})"

    @property
    def draws(self) -> bool:
        """Whether the stage draws random numbers."""
        return False

    @property
    def seeds_globals(self) -> bool:
        """Whether the stage seeds the global generators, which no other thread may then use."""
        return False

    @property
    def rereads(self) -> bool:
        """Whether a restore may have to read the input from its start."""
        return False

    def shape(self) -> dict[str, Any]:
        """The arguments that shape the stream, as JSON. A checkpoint loads only where they are equal."""
        return {}

    def accepts(self, saved: dict[str, Any]) -> bool:
        """Whether `allow_changes=True` lets the stage go on from a checkpoint with this other `shape()`."""
        return False

    def length(self, share: Share) -> Length:
        """The exact number of outputs in one lane. Before the split `share` is `WHOLE`."""
        return None

    @property
    def indexed(self) -> bool:
        """Whether `take` works. An indexed stage has a finite length."""
        return False

    def take(self, indices: Indices) -> Stage:
        """A stage that yields this one's items at the positions that `indices` yields."""
        raise NotImplementedError

    def lowered(self) -> Stage:
        """A cheaper stage with the same stream. Called once for each stage that is not indexed, inputs first."""
        return self

    @property
    def pinned(self) -> bool:
        """Whether the user has pinned the split to a place at or before this stage."""
        return any(stage.pinned for stage in self.inputs)

    def split(self, part: Splitter) -> Stage:
        """A stage that yields one lane's part of this one. Splitting after a stage is always right."""
        if self.pinned:
            return self.over(*(part(stage) if stage.pinned else part.after(stage) for stage in self.inputs))
        return part.after(self)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        """Open at the start if `mark` is `None`, else at a mark that has been through JSON.

        Open the inputs and take the mark apart here, but read nothing: a checkpoint is checked by opening and closing
        it. Reading that a restore needs goes to `ctx.on_restore`. A transparent stage's mark is its input's position.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.label


@dataclass(frozen=True, eq=False, repr=False)
class Unary(Stage):
    """A stage with one input."""

    source: Stage

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.source,)

    def over(self, *inputs: Stage) -> Self:
        (source,) = inputs
        return self if source is self.source else replace(self, source=source)


@dataclass(frozen=True, eq=False, repr=False)
class OneToOne(Unary):
    """A transparent stage that keeps its input's length and index, and lets the split pass through."""

    transparent = True

    @property
    def indexed(self) -> bool:
        return self.source.indexed

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def take(self, indices: Indices) -> Stage:
        return self.over(self.source.take(indices))

    def split(self, part: Splitter) -> Stage:
        return self.over(part(self.source))


def walk(root: Stage) -> Iterator[Stage]:
    """Yield each stage of a plan once, inputs first."""
    seen: set[Stage] = set()

    def visit(stage: Stage) -> Iterator[Stage]:
        if stage not in seen:
            seen.add(stage)
            for source in stage.inputs:
                yield from visit(source)
            yield stage

    return visit(root)


def rewrite(root: Stage, change: Callable[[Stage], Stage]) -> Stage:
    """Rebuild a plan, inputs first, passing each stage through `change`. A shared stage stays shared."""
    done: dict[Stage, Stage] = {}
    for stage in walk(root):
        done[stage] = change(stage.over(*(done[source] for source in stage.inputs)))
    return done[root]


def function_name(fn: object) -> str:
    """A function's name for a label."""
    name = getattr(fn, "__name__", None)
    if isinstance(name, str):
        return name
    return function_name(fn.func) if hasattr(fn, "func") else type(fn).__name__
