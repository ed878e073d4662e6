"""The check on the weights of `mix` and `random_split`."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any


def checked_weights(weights: Mapping[Any, Any]) -> tuple[float, ...]:
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, Real):
            raise TypeError(f"weights[{name!r}] must be a number, not {weight!r}.")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"weights[{name!r}] must be finite and 0 or more, not {weight!r}.")
    values = tuple(map(float, weights.values()))
    if not 0 < sum(values) < math.inf:
        raise ValueError(f"weights must add up to a finite number above 0, and {dict(weights)} do not.")
    return values
