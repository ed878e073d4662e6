"""The stages that can start afresh in mid-epoch, and where their marks hold what that takes.

A change rewrites saved marks, so it has to know their layout. The names and keys here are those of the checkpoint
format, and are as frozen as it is. A stage that is not listed cannot give back what it has read, so
nothing before it may change.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from feedline.core.bitmaps import pack_indices
from feedline.core.drops import input_position
from feedline.core.stage import Stage

START = {"count": 0, "skip": 0, "mark": None}

BUFFER = ("buffer_size", "max_bytes")
"""The keys of a shape that make up a `BufferSpec`."""


class Kind(NamedTuple):
    rewinding: Literal["batch", "header", "skip", "split", "dropping", "flatten", "holding", "concat", "cycle", "mix"]
    """The method of `Rewinder` that works out its new mark."""
    may_change: tuple[str, ...] = ()
    """The keys of its shape that may have other values."""
    input_at: tuple[str, ...] = ()
    """The keys that lead from its mark to its input's position. A stage that holds items has its backlog there."""
    afresh: Mapping[str, Any] = MappingProxyType({})
    """What else is in its mark when it holds nothing."""
    optional: bool = False
    """It may be added or removed."""
    windowed: bool = False
    """It holds a window of items until the last batch of those has left, and counts the batches as `given`."""
    batch_size: str | None = None
    """Its field that says how many inputs make an output, where that is fixed."""


_BACKLOG = ("backlog", "input")
_NO_SKIPS = {"skips": {"count": 0, "since": None}}

KINDS = {
    "batch": Kind("batch", ("n", "drop_last"), batch_size="n"),
    "header": Kind("header"),
    "skip": Kind("skip"),
    "split": Kind("split"),
    "filter": Kind("dropping", afresh={"dropped": None}, optional=True),
    "on_error": Kind("dropping", (), ("input",), _NO_SKIPS, optional=True),
    "on_member_error": Kind("dropping", (), ("input",), _NO_SKIPS),
    "random_split": Kind("dropping"),
    "flatten": Kind("flatten", (), ("input",)),
    "shuffle": Kind("holding", BUFFER, _BACKLOG, {"scale": 0}),
    "pack": Kind("holding", ("length", "split", "too_long", *BUFFER), _BACKLOG, {"used": 0, "rows": 0}),
    "groupby": Kind("holding", BUFFER, ("input",)),
    "bucket_by": Kind("holding", ("batch_size", "drop_last", "aligned", *BUFFER), _BACKLOG, {"given": 0}),
    "bucketbatch": Kind(
        "holding",
        ("batch_size", "drop_last", "batch_num", "bucket_num", "use_in_batch_shuffle", *BUFFER),
        _BACKLOG,
        {"given": 0},
        windowed=True,
        batch_size="batch_size",
    ),
    "max_token_bucketize": Kind(
        "holding",
        ("max_token_count", "min_len", "max_len", "include_padding", *BUFFER),
        _BACKLOG,
        {"given": 0},
        windowed=True,
    ),
    "concat": Kind("concat"),
    "cycle": Kind("cycle", (), ("input",)),
    "mix": Kind("mix"),
}


def kind_of(stage: Stage) -> Kind | None:
    # An indexed concat, and a random split without a key, go by an item's place in all of their input.
    by_place = hasattr(stage, "indices") or getattr(stage, "key_fn", ...) is None
    return None if by_place else KINDS.get(stage.name)


def name_in(node: str) -> str:
    """The name of the stage, from a node such as `web/shuffle#1`."""
    return node.rpartition("#")[0].rpartition("/")[2]


def is_optional(node: str) -> bool:
    return (kind := KINDS.get(name_in(node))) is not None and kind.optional


def backlog_in(kind: Kind, mark: Any) -> Any:
    return mark["backlog"] if kind.input_at == _BACKLOG else mark


def input_positions(stage: Any, mark: Any) -> list[Any]:
    """Where a stage's inputs stand at its mark, or `None` for one that has ended."""
    kind = KINDS[stage.name]
    if kind.rewinding == "mix":
        return [mark["sources"][name]["input"] if name in mark["sources"] else START for name in stage.names]
    if kind.rewinding == "concat":
        return list(mark)
    return [backlog_in(kind, mark)["input"] if kind.input_at else input_position(mark)]


def fresh_mark(kind: Kind, position: Any) -> Any:
    """The mark of a stage with one input, at a position of that, when it holds nothing."""
    if kind.rewinding == "holding":
        count, held = position["count"], pack_indices((), 0)
        backlog = {"input": position, "read": count, "oldest": count, "ended": False, "held": held, "trace": None}
        return {"backlog": backlog, **kind.afresh} if kind.input_at == _BACKLOG else backlog
    return {"input": position, **copy.deepcopy(dict(kind.afresh))} if kind.input_at or kind.afresh else position
