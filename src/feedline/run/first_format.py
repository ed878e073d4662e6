"""Finding damage in a state of format 1, which has no checksum.

No more such states are written, so the marks that they can hold are a closed list. Each is known by its keys. A value
of another type, or one that contradicts its neighbours, raises `ValueError`. A value that could be right passes.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

_MOST = 2**53
_MIX = re.compile(r"(^|/)mix#\d+( in [^/]*)?$")

_MARKS: list[dict[str, Any]] = [
    {"backlog": dict, "scale": int},
    {"backlog": dict, "given": int},
    {"backlog": dict, "used": int},
    {"input": dict, "read": int, "ended": bool, "oldest": int, "held": str, "trace": list | None},
    {"input": dict, "read": int, "ended": bool, "oldest": int, "held": str, "items": list},
    {"input": dict, "pass": int},
    {"input": dict, "skips": dict},
    {"input": dict, "given": int, "earlier": int},
    {"input": dict, "ref": dict},
    {"input": dict, "read": int, "trace": list | None},
    {"input": dict, "read": int, "trace": list | None, "alone": bool},
    {"input": dict | None, "passes": int},
    {"inputs": list, "given": int},
    {"inputs": list, "last": Integral},
    {"inputs": list, "indices": dict},
    {"drawn": int, "ended": bool, "sources": dict},
    {"feed": dict, "files": list, "skips": dict},
    {"paths": dict, "deals": list, "next": list | None, "undealt": int, "turn": int},
    {"count": int, "since": type(None)},
    {"state": object, "at": int, "read": int, "ended": bool},
    {"turn": int, "lanes": dict},
    {"count": int, "skip": int, "mark": object},
]
_KINDS: dict[frozenset[str], Mapping[str, Any]] = {frozenset(mark): mark for mark in _MARKS}
_USERS_DATA = ("state", "items")
_COUNTED_BY_OUTPUTS = ("pass", "earlier", "given")
"""Keys whose value cannot be above the number of a stage's outputs."""
_PLAIN_INDICES = {"items", "files", "indexed read", "read", "shuffle", "batch", "filter", "on_error", "flatten", "pack"}
_PLAIN_INDICES |= {"header", "skip", "cycle", "mix", "bucketbatch", "max_token_bucketize", "sharding_filter"}
"""In a plan of only these stages, a mark that is a number counts the outputs of an indexed source. A mark that is a
position belongs to a stage that gives no more items than it reads."""


def check_first_format(state: Mapping[str, Any]) -> None:
    kinds = {entry["node"].rpartition("#")[0].rpartition("/")[2] for entry in state["plan"]}
    position, layout = state["position"], state["layout"]
    _check_value(position, kinds <= _PLAIN_INDICES)
    if position is not None and "uneven" in layout:
        _check_turn(position, layout)
    for named in state["journals"].values():
        for name, entries in named.items():
            for *moment, last in entries:
                weights = last.values() if isinstance(last, dict) else ()
                _require(all(map(_is_count, moment if weights else [*moment, last])), "a journal's entry")
                _require(weights or not _MIX.search(name), "a mix's weights")
                _require(all(type(weight) in (int, float) and weight >= 0 for weight in weights), "a weight")


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} cannot be right")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < _MOST


def _check_value(value: Any, plain: bool) -> None:
    if isinstance(value, dict):
        for key, kind in _KINDS.get(frozenset(value), {}).items():
            _require(_is_count(value[key]) if kind is int else isinstance(value[key], kind), repr(key))
        if value.keys() == {"count", "skip", "mark"}:
            _check_position(value, plain)
        elif frozenset(value) in _KINDS:
            _check_mark(value)
        value = [part for key, part in value.items() if key not in _USERS_DATA]
    for part in value if isinstance(value, list) else ():
        _check_value(part, plain)


def _check_position(position: dict[str, Any], plain: bool) -> None:
    start, mark = position["count"] - position["skip"], position["mark"]
    _require(start == 0 if mark is None else start >= 0, "'skip'")
    if plain and mark is not None:
        _require(frozenset(mark) in _KINDS if isinstance(mark, dict) else _is_count(mark) and mark == start, "'mark'")
    if isinstance(mark, dict) and frozenset(mark) in _KINDS:
        for key in _COUNTED_BY_OUTPUTS:
            _require(mark.get(key, 0) <= start or "inputs" in mark, repr(key))
        if "at" in mark or "earlier" in mark or (plain and "mark" in mark):
            most = mark.get("read", 0) + mark.get("earlier", 0) + mark.get("given", 0) + mark.get("count", 0)
            _require(start <= most, "'count'")
        if "drawn" in mark:
            _require(start <= mark["drawn"] <= start + len(mark["sources"]) + 1, "'drawn'")
            _require(all(source["passes"] <= start + 1 for source in mark["sources"].values()), "'passes'")


def _check_mark(mark: dict[str, Any]) -> None:
    if "held" in mark:
        # A bitmap's text is at most about 1,000 times shorter than its bytes.
        _require(0 <= mark["read"] - mark["oldest"] <= 8 * 1032 * len(mark["held"]), "'read'")
        _require(mark["input"]["count"] == mark["read" if "items" in mark else "oldest"], "'oldest'")
    if "scale" in mark:
        _require(mark["scale"] <= mark["backlog"]["read"], "'scale'")
    if "deals" in mark:
        _require(mark["undealt"] <= mark["paths"]["read"], "'undealt'")
        _require(all(map(_is_count, [*(mark["next"] or ()), *(n for deal in mark["deals"] for n in deal)])), "'deals'")
    for deal, number, stamp, place, index in mark["files"] if "feed" in mark else ():
        numbers = [deal, number, index, *(() if place is None else place)]
        _require(all(map(_is_count, numbers)) and (stamp is None or type(stamp) is int), "'files'")
        _require(place is None or len(place) == 3, "'files'")
    if "at" in mark:
        _require(mark["at"] <= mark["read"], "'at'")


def _check_turn(position: dict[str, Any], layout: Mapping[str, Any]) -> None:
    turn, world_size = position["mark"]["turn"], layout["world_size"]
    counts = [at["count"] for at in position["mark"]["lanes"].values() if at not in (None, "ended")]
    if layout["uneven"] == "keep":
        _require(max(counts, default=0) <= position["count"] + layout["lanes"], "a lane's 'count'")
        _require(not counts or turn <= (max(counts) + 2) * layout["lanes"] + world_size, "'turn'")
    else:
        _require(abs(turn - position["count"] * world_size) < 2 * world_size, "'turn'")
        _require(max(counts) <= turn // layout["lanes"] + 1, "a lane's 'count'")
