"""A measured figure, its target, and how it prints."""

from dataclasses import dataclass


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Figure:
    name: str
    median: float
    low: float
    high: float
    unit: str
    at_least: float | None
    at_most: float | None

    @property
    def met(self) -> bool | None:
        """Whether the median is on target, or `None` without one."""
        if self.at_least is None and self.at_most is None:
            return None
        high_enough = self.at_least is None or self.median >= self.at_least
        return high_enough and (self.at_most is None or self.median <= self.at_most)

    def __str__(self) -> str:
        spread = f"({_number(self.low)} to {_number(self.high)})" if self.low != self.high else ""
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        target = ", ".join(f"{sign} {_number(bound)}" for sign, bound in bounds if bound is not None)
        verdict = f"target {target}: {'met' if self.met else 'MISSED'}" if target else ""
        return f"{self.name:<58} {_number(self.median):>11} {self.unit:<10} {spread:<26} {verdict}".rstrip()
