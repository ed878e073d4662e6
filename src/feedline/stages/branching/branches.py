"""`fork`, `demux` and `unzip`: a junction in the plan, and the branches that leave it."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from feedline.core.context import Context
from feedline.core.stage import Length, Share, Stage, Trait, Unary, function_name, walk
from feedline.core.stream import Cursor
from feedline.stages.branching.junction import Junction
from feedline.stages.branching.sharing import buffer_for


@dataclass(frozen=True, eq=False, repr=False)
class Fork(Junction):
    copy: Literal["shallow", "deep"] | None = None

    name = "fork"

    def view(self, branch: int) -> Callable[[Any], Any] | None:
        # The last branch copies too, or the others could see what it does to the original.
        return {None: None, "shallow": copy.copy, "deep": copy.deepcopy}[self.copy]


@dataclass(frozen=True, eq=False, repr=False)
class Unzip(Junction):
    sequence_length: int

    name = "unzip"

    def view(self, branch: int) -> Callable[[Any], Any]:
        return operator.itemgetter(branch)

    def classifier(self) -> Callable[[Any], None]:
        def check(item: Any) -> None:
            if len(item) != self.sequence_length:
                raise ValueError(f"unzip has sequence_length={self.sequence_length}, and met one of {len(item)}.")

        return check


@dataclass(frozen=True, eq=False, repr=False)
class Demux(Junction):
    classifier_fn: Callable[[Any], Any]
    drop_none: bool = False

    name = "demux"
    broadcasts = False

    def shape(self) -> dict[str, Any]:
        return {"num_instances": len(self.branches), "drop_none": self.drop_none}

    def classifier(self) -> Callable[[Any], Any]:
        return self.classifier_fn

    def branch_of(self, found: Any) -> int | None:
        if found is None and self.drop_none:
            return None
        # NumPy's bool, which a comparison gives, has no `__index__`.
        whole = hasattr(found, "__index__") or getattr(found, "dtype", None) == "bool"
        if whole and 0 <= int(found) < len(self.branches):
            return int(found)
        advice = "Pass drop_none=True to leave such items out." if found is None else "Mend it, or add branches."
        raise ValueError(
            f"classifier_fn ({function_name(self.classifier_fn)}) gave {found!r}, and demux has the classes 0 to "
            f"{len(self.branches) - 1}.\n{advice}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Branch(Unary):
    source: Junction = field()
    index: int

    name = "branch"
    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS | Trait.ONE_FOR_ONE.when(self.source.broadcasts)

    @property
    def label(self) -> str:
        return f"branch({self.index})"

    def shape(self) -> dict[str, Any]:
        return {"index": self.index}

    def length(self, share: Share) -> Length:
        return self.source.length(share) if self.source.broadcasts else None

    def open(self, ctx: Context, mark: Any) -> Cursor:
        fork_buffer, alone = buffer_for(ctx, self.source, alone=mark is not None and bool(mark["alone"]))
        reader = fork_buffer.join(self.index, mark)
        ctx.holding.append(reader.waiting)
        ctx.on_restore(fork_buffer.start)
        ctx.on_interrupt(lambda: fork_buffer.interrupt(reader))
        ctx.on_close(lambda: fork_buffer.leave(reader))
        items = fork_buffer.items(reader)
        return Cursor(items, lambda: fork_buffer.mark(reader) | {"alone": alone}, None, reader.trace, reader.lineage)


def junctions(plan: Stage) -> list[Junction]:
    return [stage for stage in walk(plan) if isinstance(stage, Junction)]
