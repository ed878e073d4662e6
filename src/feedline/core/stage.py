"""The nodes of a plan."""

from __future__ import annotations

import enum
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
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, "<string>", "<dynamic-code>")):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class Trait(enum.Flag):
    """What the compiler may assume of a stage. One with no traits is always run correctly, if not always fast."""

    NONE = 0
    KEEPS_NUMBERS = enum.auto()
    """An output has the number of the input item that it came from. Other stages number their outputs afresh."""
    NO_POSITION = enum.auto()
    """It has no mark of its own."""
    TRANSPARENT = KEEPS_NUMBERS | NO_POSITION
    """It gives one item for each, in order. Its position is its input's, so a checkpoint does not know of it."""
    ITEMWISE = enum.auto()
    """Each output comes from one input item alone, in the input's order."""
    PORTABLE = enum.auto()
    """A copy in a worker process gives the same stream, and no program can rely on it running in the trainer's."""
    BACKGROUND = enum.auto()
    """It reads its input from a thread of its own."""
    REREADS = enum.auto()
    """A restore may have to read its input from the start."""
    REOPENS = enum.auto()
    """It may open an input again after that has ended."""
    SEEDS_GLOBALS = enum.auto()
    """It seeds the global random generators, which no other thread may use meanwhile."""
    FIXED_INPUT = enum.auto()
    """Its input has to give the same items each time, so it cannot be changed in mid-epoch."""
    PINS_SPLIT = enum.auto()
    """The user has asked for the split into lanes to be here."""
    SKIPS_ERRORS = enum.auto()
    """It may pass over errors, and keeps a journal of them."""
    SKIPS_BY_INDEX = enum.auto()
    """Passing over its outputs only passes over its input's, and computes nothing."""
    READS_FILES = enum.auto()
    """It opens files and parses them, which is worth a worker even if no function follows."""
    USER_SOURCE = enum.auto()
    """It iterates an object of the user's, which may ask torch which worker it runs in."""
    ONE_FOR_ONE = enum.auto()
    """It gives exactly one output for each input item. Only their order, if anything, is up to chance."""
    VARIES_BY_EPOCH = enum.auto()
    """It is a source that may give other items, or another order, in another epoch."""
    SHARED = enum.auto()
    """Its readers share one opening of it, as the branches of a fork do."""
    GROUPS_BY_CONTENT = enum.auto()
    """What its input items hold, such as their lengths, decides which of them go into an output."""
    CHECKSUMS = enum.auto()
    """Its traces are `Summed`, since their numbers alone do not say what an output holds."""
    GATHERS = enum.auto()
    """Each output is a list of input items, in the order of its origins."""
    NAMES_INPUTS = enum.auto()
    """It has `names`, one for each input."""
    COUNTS_IN_MARK = enum.auto()
    """Its mark holds counts that the user reads, and which an earlier mark and a number to skip cannot tell."""
    HIDES_INPUT = enum.auto()
    """A generator reads its input, and what that holds cannot be seen. A stage of the user's is taken to be such."""

    def when(self, condition: object) -> Trait:
        return self if condition else Trait.NONE


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """An immutable node of a plan. Subclasses are dataclasses with `frozen=True, eq=False`.

    A new stage needs a `name` and `open`. Everything else has a default that is correct, and is there to be overridden
    for better checks (`shape`), a known `len()` (`length`), or speed (`per_lane`, `traits`, `take`).
    """

    made_at: str = field(default_factory=_calling_line, kw_only=True)
    node: str = field(default="", kw_only=True)
    """Set by the compiler, and kept through rewrites. It keys the stage's random numbers and its journal."""

    name: ClassVar[str] = "stage"
    """What a checkpoint calls the stage, so it never changes."""

    per_lane: ClassVar[bool] = False
    """Whether each lane can run the stage on its own part of the input. Otherwise every lane runs it on all of it."""

    def open(self, ctx: Context, mark: Any) -> Cursor:
        """Open at the start if `mark` is `None`, else at a mark that has been through JSON.

        Open the inputs and take the mark apart here, but read nothing: a checkpoint is checked by opening and closing
        it. Reading that a restore needs goes to `ctx.on_restore`. A transparent stage's mark is its input's position.
        """
        raise NotImplementedError

    def shape(self) -> dict[str, Any]:
        """The arguments that shape the stream, as JSON. A checkpoint loads only where they are equal."""
        return {}

    def length(self, share: Share) -> Length:
        """The exact number of outputs in one lane. Before the split `share` is `WHOLE`."""
        return None

    @property
    def draws(self) -> bool:
        """Whether the stage draws random numbers."""
        return False

    @property
    def label(self) -> str:
        """The stage as messages show it, such as `map(decode)`."""
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.shape().items())})"

    # The rest is what the compiler uses to rewrite a plan.

    @property
    def traits(self) -> Trait:
        return Trait.NONE

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return ()

    def over(self, *inputs: Stage) -> Self:
        """The same stage over other inputs."""
        return self

    def split(self, part: Splitter) -> Stage:
        """A stage that yields one lane's part of this one. Splitting after a stage is always right."""
        if self.per_lane:
            return self.over(*map(part, self.inputs))
        if pinned(self):
            return self.over(*(part(stage) if pinned(stage) else part.after(stage) for stage in self.inputs))
        return part.after(self)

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

    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    @property
    def indexed(self) -> bool:
        return self.source.indexed

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def take(self, indices: Indices) -> Stage:
        return self.over(self.source.take(indices))


def transparent(stage: Stage) -> bool:
    return Trait.TRANSPARENT in stage.traits


def built_in(stage: Stage) -> bool:
    return type(stage).__module__.startswith("feedline.")


def counts_by_content(stage: Stage) -> bool:
    """Whether a stage groups or splits items by what they hold.

    Then "so many outputs past an earlier position" is another place once a map, such as the tokenizer, changes.
    """
    splits = Trait.ITEMWISE in stage.traits and Trait.KEEPS_NUMBERS not in stage.traits
    return splits or Trait.GROUPS_BY_CONTENT in stage.traits


def anywhere(trait: Trait, plan: Stage) -> bool:
    """Whether any stage of a plan has a trait."""
    return any(trait in stage.traits for stage in walk(plan))


def pinned(plan: Stage) -> bool:
    """Whether the user has fixed the split into lanes at a place within the plan."""
    return anywhere(Trait.PINS_SPLIT, plan)


def input_names(stage: Stage) -> tuple[str, ...]:
    """The names of a stage's inputs, if any. Stages under one keep their `node` when other inputs come and go."""
    return getattr(stage, "names", ()) if Trait.NAMES_INPUTS in stage.traits else ()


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


def walk_fused(root: Stage) -> Iterator[Stage]:
    """`walk`, with the `stages` of each fused map too."""
    return (part for stage in walk(root) for part in (stage, *getattr(stage, "stages", ())))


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
