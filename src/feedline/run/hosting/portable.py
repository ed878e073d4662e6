"""Which stages a host can run, and what of theirs has to stay behind in the trainer's process."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import PurePath
from typing import Any

from feedline.core.buffers import size_of
from feedline.core.indices import Indices
from feedline.core.stage import Stage, Trait, anywhere, rewrite, walk
from feedline.run.hosting.host import ForwardedHandler
from feedline.stages.grouping.stacked_rows import Collating

MOST_LIST_BYTES = 32 * 2**20
_IMMUTABLE = (str, bytes, int, float, PurePath, type(None))


def portable(plan: Stage) -> bool:
    """Whether a host can run all of a plan."""
    others = [stage for stage in walk(plan) if Trait.PORTABLE not in _with_on_error(stage, "skip").traits]
    # A plan that goes round for ever would never get to see that the list has changed.
    return all(map(_is_small_list, others)) and not (others and anywhere(Trait.REOPENS, plan))


def _has_handler(stage: Any) -> bool:
    return Trait.SKIPS_ERRORS in stage.traits and callable(getattr(getattr(stage, "policy", None), "on_error", None))


def _with_on_error(stage: Any, on_error: object) -> Any:
    return replace(stage, policy=replace(stage.policy, on_error=on_error)) if _has_handler(stage) else stage


def _is_small_list(stage: Stage) -> bool:
    """Whether a stage looks up a list that is cheap to copy and to watch for changes, such as paths with labels."""
    if not (isinstance(stage, Indices) and type(stage.table) in (list, tuple) and (table := stage.table)):
        return False
    sample = table[:: len(table) // 64 + 1]
    if size_of(sample) * len(table) > MOST_LIST_BYTES * len(sample):
        return False
    kinds = set(map(type, table))
    if kinds == {tuple}:
        kinds = set(map(type, chain.from_iterable(table)))
    return all(issubclass(kind, _IMMUTABLE) for kind in kinds)


@dataclass(frozen=True, eq=False)
class LeftBehind:
    """What the trainer keeps of a plan that it has sent to hosts."""

    handlers: list[Callable[[Exception], object]]
    """The user's `on_error` functions. A host skips each error, and the function then has its say here."""
    lists: list[tuple[Sequence[Any], Sequence[Any]]]
    """The user's lists, each with a copy of what it held."""
    complete: Callable[[Any], Any] | None
    """Makes an item of what a host sends for it, where that is a smaller form."""

    def lists_changed(self) -> bool:
        return any(len(now) != len(then) or not all(map(operator.is_, now, then)) for now, then in self.lists)


def for_hosts(plan: Stage) -> tuple[Stage, LeftBehind]:
    plan, complete = plan.for_sending() if isinstance(plan, Collating) else (plan, None)
    left = LeftBehind([], [], complete)

    def leave(stage: Any) -> Any:
        if _has_handler(stage):
            left.handlers.append(stage.policy.on_error)
            return _with_on_error(stage, ForwardedHandler(len(left.handlers) - 1))
        if Trait.PORTABLE not in stage.traits:
            left.lists.append((stage.table, copy := stage.table[:]))
            return replace(stage, table=copy)
        return stage

    return rewrite(plan, leave), left
