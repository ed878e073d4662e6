"""The nodes that repeat, cut and shuffle."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from feedline.core import checks
from feedline.core.buffers import BufferSize, buffer_spec
from feedline.core.context import Context
from feedline.core.stage import Trait, Unary
from feedline.core.stream import Cursor, Following, Stream
from feedline.nodes.base import State, T, fields
from feedline.nodes.planned import PlannedNode, Planner, Source, check_source
from feedline.pipe import Pipe


@dataclass(frozen=True, eq=False, repr=False)
class _Watched(Unary):
    """Shows which pass of the enclosing cycle is open. A mark cannot, being older than the last item."""

    latest: list[Stream]

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, mark)
        self.latest[:] = [stream]
        return Following(stream)


class Cycler(PlannedNode[T]):
    """Repeats the source `max_cycles` times, or for ever. An empty source ends it at once.

    >>> from feedline.nodes import IterableWrapper
    >>> node = Cycler(IterableWrapper("ab"), max_cycles=2)
    >>> list(node), node.state_dict()["num_cycles"]
    (['a', 'b', 'a', 'b'], 2)
    """

    NUM_CYCLES_KEY = "num_cycles"

    def __init__(self, source_node: Source[T], max_cycles: int | None = None) -> None:
        self.source = check_source("source_node", source_node)
        self.max_cycles = None if max_cycles is None else checks.positive("max_cycles", max_cycles)
        self._latest: list[Stream] = []

    def _plan(self, plan: Planner) -> Pipe[T]:
        return plan(self.source).cycle(self.max_cycles)

    def _own_plan(self, plan: Planner) -> Pipe[T]:
        return Pipe[T](_Watched(plan(self.source)._stage, self._latest)).cycle(self.max_cycles)

    def reset(self, initial_state: State | None = None) -> None:
        if initial_state is not None:
            fields(self, initial_state, num_cycles=int)
        super().reset(initial_state)

    def get_state(self) -> State:
        state, (stream,) = super().get_state(), self._latest
        return state | {"num_cycles": stream.ctx.passes[-1] + (self._ended and stream.count() > 0)}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_latest": []}


class Header(PlannedNode[T]):
    """Yields the first `n` items, and reads no further.

    >>> from feedline.nodes import IterableWrapper
    >>> list(Header(IterableWrapper("abc"), 2))
    ['a', 'b']
    """

    def __init__(self, source_node: Source[T], n: int) -> None:
        self.source = check_source("source_node", source_node)
        self.n = checks.non_negative("n", n)

    def _plan(self, plan: Planner) -> Pipe[T]:
        return plan(self.source).header(self.n)


class Shuffler(PlannedNode[T]):
    """Shuffles through a sliding buffer, anew in each epoch, and resumes exactly in a fresh object.

    >>> from feedline.nodes import IterableWrapper
    >>> node = Shuffler(IterableWrapper(range(6)), buffer_size=3)
    >>> first, state = next(node), node.state_dict()
    >>> fresh = Shuffler(IterableWrapper(range(6)), buffer_size=3)
    >>> fresh.reset(state)
    >>> list(fresh) == list(node), state["num_yielded"]
    (True, 1)

    Args:
        seed: With `None` each new object has an order of its own, and the state holds the seed that it drew.
        checkpoint: With `"positions"` a resume fills the buffer again from the source. With `"items"` the state holds
            the buffer.
    """

    def __init__(
        self,
        source_node: Source[T],
        buffer_size: BufferSize = 1000,
        seed: int | None = None,
        *,
        checkpoint: Literal["positions", "items"] = "positions",
    ) -> None:
        buffer_spec(buffer_size)
        self.source = check_source("source_node", source_node)
        self.buffer_size = buffer_size
        self.seed = None if seed is None else checks.integer("seed", seed)
        self.checkpoint = checks.one_of("checkpoint", checkpoint, ("positions", "items"))

    def _plan(self, plan: Planner) -> Pipe[T]:
        plan.unseeded |= self.seed is None
        return plan(self.source).shuffle(self.buffer_size, seed=self.seed, checkpoint=self.checkpoint)
