"""Parsing one JSON value as Python's `json` would, at msgspec's speed, within bounds on nesting and memory."""

import gc
import json
from functools import cache
from typing import Any

from feedline.io.formats.format import MAX_TEXT_BYTES

MAX_DEPTH = 256
MAX_EXPANSION = 4
"""A value may take this many times `max_record_bytes` in memory once it is parsed, and 256 MiB in any case."""

_LEAST_BUDGET = 1 << 28
# About what Python needs for the object that each of these characters stands for.
_BYTES_FOR = {b"{": 96, b"[": 96, b":": 64, b",": 24}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"{[]}:,"))
_DEPTH_STEPS = bytes.maketrans(b"{[]}:,", bytes([1, 1, 255, 255, 0, 0]))
_PIECE = 1 << 18


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"the JSON is nested more than {MAX_DEPTH} levels deep")


class TooManyValues(ValueError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"the JSON holds so many values that it would take more than {_budget(limit):,} bytes of memory, "
            f"which is the most for max_record_bytes={limit:,}"
        )


def _budget(limit: int) -> int:
    return max(_LEAST_BUDGET, MAX_EXPANSION * limit)


def safe_length(limit: int) -> int:
    """Text of this length stays within the budget of memory whatever it holds."""
    return _budget(limit) // max(_BYTES_FOR.values())


def measure(text: str | bytes, start: int, limit: int) -> bool:
    """Say whether the value at `start` ends within `text`, without parsing it. Raise if it is past the budget.

    Three bytes such as `{},` take 25 times as much once they are parsed.
    """
    import numpy as np

    room, depth, in_string, escape = _budget(limit), 0, False, ""
    for at in range(start, len(text), _PIECE):
        raw = text[at : at + _PIECE]
        piece = escape + (raw if isinstance(raw, str) else raw.decode("latin-1"))
        piece = piece.replace("\\\\", "").replace('\\"', "")
        escape = "\\" * piece.endswith("\\")
        parts = piece.split('"')
        marks = "".join(parts[in_string::2]).encode("ascii", "ignore").translate(None, _NOT_STRUCTURE)
        in_string ^= len(parts) % 2 == 0
        depths = depth + np.frombuffer(marks.translate(_DEPTH_STEPS), np.int8).cumsum()
        ends = np.flatnonzero(depths <= 0)
        marks = marks[: ends[0]] if len(ends) else marks
        room -= sum(marks.count(mark) * size for mark, size in _BYTES_FOR.items())
        if room < 0:
            raise TooManyValues(limit)
        if len(ends):
            return True
        depth = int(depths[-1]) if marks else depth
    return False


@cache
def _decoder() -> Any:
    """msgspec's parser. It refuses a little that `json` writes: NaN, infinities and lone surrogates."""
    import msgspec

    return msgspec.json.Decoder()


def parse_lines(data: bytes) -> list[Any] | None:
    """Parse UTF-8 that has one value on each line, in one call. Return None if there is anything else to it."""
    # msgspec takes any white space between values, and would pass a blank line, or two values on one. With a null in
    # place of each line end, every second value is null only where values and lines take turns.
    marked = data.replace(b"\n", b" null ")
    ends = (len(marked) - len(data)) // len(b"null ")
    try:
        values: list[Any] = _decoder().decode_lines(marked)
    except (ValueError, RecursionError):
        return None
    if len(values) != 2 * ends + (not data.endswith(b"\n")) or values[1::2].count(None) != ends:
        return None
    del values[1::2]
    if None in values:  # A null of the file's own could stand where a line end was expected.
        return None
    # The collector does not track a dict that holds no other container, which spares flat records the check.
    return None if any(map(gc.is_tracked, values)) and too_deep(values) else values


def parse(text: bytes | str, limit: int = MAX_TEXT_BYTES) -> Any:
    """Parse a whole value, or raise `ValueError`. `limit` is the reader's `max_record_bytes`."""
    if len(text) > _PIECE and len(text) > safe_length(limit):
        measure(text, 0, limit)
    try:
        try:
            value = _decoder().decode(text)
        except ValueError:
            value = json.loads(text)
    except RecursionError:
        raise TooDeep from None
    if len(text) > 2 * MAX_DEPTH and too_deep([value]):
        raise TooDeep
    return value


def describe_invalid(text: str, at: int, why: str) -> str:
    """Say what is wrong at `at`, in the words of whoever edited the file where the slip is a common one."""
    before, after = text[max(0, at - 200) : at].rstrip(), text[at : at + 200].lstrip()
    if after.startswith("```"):
        why = "a Markdown fence"
    elif after.startswith(("//", "/*", "#")):
        why = "a comment"
    elif after.startswith(("'", "True", "False", "None")):
        why = "Python's notation: write it with json.dumps"
    elif before.endswith(",") and after.startswith(("]", "}")):
        why = "a comma before a closing bracket"
    return f"not valid JSON ({why.removesuffix(' at')}): {excerpt(text, at)}"


def excerpt(text: str, at: int) -> str:
    return repr(text[max(0, at - 20) : at + 20])


def too_deep(values: list[Any]) -> bool:
    """Whether a parsed value nests past the limit.

    The parsers' own limit moves with the Python version and the caller's stack, so it would not give one stream.
    """
    for _ in range(MAX_DEPTH):
        # The collector lists the children of all lists and dicts on a level in one call.
        if not (values := gc.get_referents(*values)):
            return False
    return any(isinstance(value, list | dict) for value in values)
