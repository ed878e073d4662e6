"""The node of a plan that several branches read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from feedline.core.buffers import BufferSpec, limits
from feedline.core.stage import Length, Share, Trait, Unary


class Outside(dict[str, Any]):
    """Holds the reading that branches share when they are iterated apart, with no loader (see `run/shared_pass.py`).

    It is the one mutable thing in a plan, so it is kept outside it: a copy or a pickle gets an empty one.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return Outside, ()


@dataclass(frozen=True, eq=False, repr=False)
class Junction(Unary):
    """It is never opened itself: its branches share a `ForkBuffer`, which opens its input."""

    branches: tuple[int, ...]
    buffer: BufferSpec
    """It only raises, so it is no part of the shape."""
    outside: Outside = field(default_factory=Outside, init=False)

    broadcasts: ClassVar[bool] = True
    """Every branch gets every item."""

    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS | Trait.SHARED | Trait.ONE_FOR_ONE.when(self.broadcasts)

    @property
    def label(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in limits(self.buffer).items())})"

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def classifier(self) -> Callable[[Any], Any] | None:
        """A function that sees each item once, and gives its branch. Where the junction broadcasts it gives `None`."""
        return None

    def branch_of(self, found: Any) -> int | None:
        """The branch, if any, for a result of the classifier."""
        return None

    def view(self, branch: int) -> Callable[[Any], Any] | None:
        """A function that makes an item into what one branch yields."""
        return None
