"""Weights that change as a mix goes on.

A plan and a checkpoint hold each source's weight as JSON: a number, or from a schedule `{"steps": points}` or
`{"ramp": points}`, where a point is `[count, share]`.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_FEWEST_RAMP_STEPS = 64


@dataclass(frozen=True)
class Schedule:
    """What `schedule` returns."""

    points: Mapping[float, Mapping[str, float]]
    ramp: bool

    def by_source(self) -> dict[str, Any]:
        totals = {count: math.fsum(weights.values()) for count, weights in self.points.items()}
        return {
            name: {
                "ramp" if self.ramp else "steps": [
                    [count, weights.get(name, 0) / totals[count]] for count, weights in sorted(self.points.items())
                ]
            }
            for name in set().union(*self.points.values())
        }


def final_weight(weight: Any) -> float:
    return float(next(iter(weight.values()))[-1][1] if isinstance(weight, dict) else weight)


class LaneWeights:
    """The weights as arrays, by one lane's own count. Lanes advance together, so each has its part of every count."""

    def __init__(self, saved: Mapping[str, Any], names: Sequence[str], lanes: int) -> None:
        import numpy as np

        self.saved = saved
        first = next(iter(saved.values()))
        if isinstance(first, Mapping):
            (kind,) = first
            self._ramp, self._counts = kind == "ramp", [count / lanes for count, _ in first[kind]]
            unknown = [(0, 0)] * len(self._counts)
            columns = [[share for _, share in (saved[name][kind] if name in saved else unknown)] for name in names]
        else:
            self._ramp, self._counts, columns = False, [0], [[saved.get(name, 0)] for name in names]
        self._rows = np.array(columns, dtype=np.float64).T

    def at(self, count: float) -> tuple[Any, float]:
        """The weights at a count, and the count from which they no longer hold."""
        point = bisect_right(self._counts, count) - 1
        if point + 1 == len(self._counts):
            return self._rows[point], math.inf
        start, end = self._counts[point : point + 2]
        if not self._ramp:
            return self._rows[point], end
        # A ramp is a staircase. With this many steps, no source is ever an eighth of a unit away from the true line.
        steps = max(_FEWEST_RAMP_STEPS, math.ceil(math.sqrt(end - start)))
        width = (end - start) / steps
        step = min(int((count - start) / width), steps - 1)
        # Rounding may be off by one at a step's edge, and a resumed run has to be on the same step as an unbroken one.
        step += (step + 1 < steps and count >= start + (step + 1) * width) - (count < start + step * width)
        along = (step + 0.5) / steps
        weights = self._rows[point] * (1 - along) + self._rows[point + 1] * along
        return weights, end if step + 1 == steps else start + (step + 1) * width

    def later(self, count: float) -> Any:
        """A row of weights for each point that is still to come."""
        return self._rows[bisect_right(self._counts, count) :]
