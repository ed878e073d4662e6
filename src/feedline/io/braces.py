"""Brace patterns such as `{train,test}-{000..127}.tar`. A pattern is measured before any name is made."""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, TypeAlias

from feedline.io.remote import redact

MAX_NAMES = 10_000_000
MAX_CHARACTERS = 1 << 30
MAX_DEPTH = 32

_RANGE = re.compile(r"(\d{1,100})\.\.(\d{1,100})(?:\.\.([1-9]\d{0,99}))?")


class _Numbers(NamedTuple):
    numbers: range
    width: int


_Piece: TypeAlias = "str | _Numbers | list[list[_Piece]]"
"""Plain text, a range, or alternatives that are each a sequence of pieces."""


def expand_braces(pattern: str) -> list[str]:
    """Expand lists and ranges in braces as a shell does. Other braces stay as they are.

    >>> expand_braces("{train,test}-{08..10}.tar")
    ['train-08.tar', 'train-09.tar', 'train-10.tar', 'test-08.tar', 'test-09.tar', 'test-10.tar']
    """
    if "{" not in pattern:
        return [pattern]
    pieces = _parse(pattern)
    count, longest = _measure(pieces)
    if count > MAX_NAMES:
        raise _refusal(pattern, f"stands for more than {MAX_NAMES:,} names")
    if count * longest > MAX_CHARACTERS:
        raise _refusal(pattern, f"stands for names of more than {MAX_CHARACTERS:,} characters in all")
    return list(_expand(pieces))


def _parse(pattern: str) -> list[_Piece]:
    # For the pattern and each brace that is open in it, the alternatives so far.
    levels: list[list[list[_Piece]]] = [[[]]]
    for token in re.findall(r"[{},]|[^{},]+", pattern):
        if token == "{":
            if len(levels) > MAX_DEPTH:
                raise _refusal(pattern, f"has braces nested more than {MAX_DEPTH} deep")
            levels.append([[]])
        elif token == "," and len(levels) > 1:
            levels[-1].append([])
        elif token == "}" and len(levels) > 1:
            group = _group(levels.pop())
            levels[-1][-1] += group
        else:
            levels[-1][-1].append(token)
    pieces = levels[0][0]
    for unclosed in levels[1:]:
        for number, alternative in enumerate(unclosed):
            pieces += ["," if number else "{", *alternative]
    return pieces


def _group(alternatives: list[list[_Piece]]) -> list[_Piece]:
    if len(alternatives) > 1:
        return [alternatives]
    (inside,) = alternatives
    if len(inside) == 1 and isinstance(inside[0], str) and (bounds := _RANGE.fullmatch(inside[0])):
        first, last, step = bounds.groups("1")
        padded = any(len(bound) > 1 and bound.startswith("0") for bound in (first, last))
        direction = 1 if int(first) <= int(last) else -1
        numbers = range(int(first), int(last) + direction, int(step) * direction)
        return [_Numbers(numbers, max(len(first), len(last)) if padded else 0)]
    return ["{", *inside, "}"]


def _measure(pieces: list[_Piece]) -> tuple[int, int]:
    """The number of names, as far as it matters for the limit, and the length of the longest."""
    count, longest = 1, 0
    for piece in pieces:
        if isinstance(piece, str):
            choices, length = 1, len(piece)
        elif isinstance(piece, _Numbers):
            numbers = piece.numbers
            choices, length = len(numbers[: MAX_NAMES + 1]), max(piece.width, len(str(max(numbers[0], numbers[-1]))))
        else:
            counts, lengths = zip(*map(_measure, piece), strict=True)
            choices, length = sum(counts), max(lengths)
        count, longest = min(count * choices, MAX_NAMES + 1), longest + length
    return count, longest


def _expand(pieces: list[_Piece]) -> Iterator[str]:
    return map("".join, product(*map(_choices, pieces)))


def _choices(piece: _Piece) -> list[str]:
    if isinstance(piece, str):
        return [piece]
    if isinstance(piece, _Numbers):
        return [str(number).zfill(piece.width) for number in piece.numbers]
    return [name for alternative in piece for name in _expand(alternative)]


def _refusal(pattern: str, what: str) -> ValueError:
    shown = redact(pattern)
    return ValueError(f"{shown[:200]}{'...' * (len(shown) > 200)} {what}.\nCheck its braces and ranges.")
