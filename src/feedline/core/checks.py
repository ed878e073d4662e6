"""Argument checks, made when a plan is built."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any, TypeVar

T = TypeVar("T")


def integer(name: str, value: Any) -> int:
    """Return `value` as an `int`. NumPy integers pass; bools and floats do not."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    return operator.index(value)


def non_negative(name: str, value: Any) -> int:
    if (number := integer(name, value)) < 0:
        raise ValueError(f"{name} must be 0 or more, not {number}.")
    return number


def positive(name: str, value: Any) -> int:
    if (number := integer(name, value)) < 1:
        raise ValueError(f"{name} must be 1 or more, not {number}.")
    return number


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds above 0, not {value!r}.")
    return float(value)


def function(name: str, value: T) -> T:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}. Pass the function itself, not its result.")
    return value


def one_of(name: str, value: T, choices: Collection[Any]) -> T:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
