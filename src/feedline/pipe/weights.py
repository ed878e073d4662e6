"""The weights of `mix` and `random_split`: their check, and `schedule`."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from feedline.stages.merging.schedule import Schedule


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


def schedule(points: Mapping[Any, Mapping[str, float]], ramp: bool = False) -> Schedule:
    """Weights for `mix` that change as it goes on. `points` gives the weights from each count on, starting at 0.

    The counts are in what the mix counts, which is items or what `by` measures, over all lanes and from the start of
    the epoch. A source that a point leaves out has weight 0 there. With `ramp=True` the shares move in a straight line
    from each point to the next.

    >>> weights = fl.schedule({0: {"a": 1}, 4: {"a": 1, "b": 1}})
    >>> "".join(fl.mix({"a": fl.items("a"), "b": fl.items("b")}, weights, by=len, stop="never").header(8))
    'aaaaabab'
    """
    if not isinstance(points, Mapping) or not all(isinstance(weights, Mapping) for weights in points.values()):
        raise TypeError("points must be a dict of weights by count, such as {0: {'web': 9, 'code': 1}, 10**9: {...}}.")
    checked: dict[float, Mapping[str, float]] = {}
    for count, weights in points.items():
        if isinstance(count, bool) or not isinstance(count, Real):
            raise TypeError(f"The keys of points must be numbers, and one is {count!r}.")
        if not 0 <= float(count) < math.inf:
            raise ValueError(f"The keys of points must be finite and 0 or more, and one is {count!r}.")
        try:
            checked[float(count)] = dict(zip(weights, checked_weights(weights), strict=True))
        except (TypeError, ValueError) as error:
            error.add_note(f"In the schedule's point at {count:,}.")
            raise
    if 0 not in checked:
        raise ValueError("A schedule needs a point at 0, with the weights to start with.")
    return Schedule(checked, bool(ramp))
