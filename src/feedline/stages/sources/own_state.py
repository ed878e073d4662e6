"""Saving and restoring a user's object through its own `state_dict` and `load_state_dict`.

`items`, the nodes and the drop-in `DataLoader` all resume such objects, and share these rules for it. A saved place is
the object's state at some item, and the number of items to read again from there.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat
from time import perf_counter
from types import GeneratorType
from typing import Any

from feedline.core import portable
from feedline.core.context import Context
from feedline.stages.sources.kinds import hugging_face_steps, is_hugging_face_stream

NO_STATE: Any = object()
"""Stands for a state that was not saved, since `None` is a state like any other."""

_CHEAP_SECONDS = 100e-6


def has_state(data: object) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def resumes_by_state(data: Any) -> bool:
    """Whether the object's own state restores it in full. That of a Hugging Face stream leaves out a shuffle buffer."""
    if is_hugging_face_stream(data) and any(step is None or "Shuffled" in step for step in hugging_face_steps(data)):
        return False
    return has_state(data)


def state_of(data: Any) -> Any:
    """The object's state, in the form in which a checkpoint holds it."""
    return portable.pack(data.state_dict())


def starting_state(data: Any) -> Any:
    """The state from which the object's next iterator will start."""
    if is_hugging_face_stream(data):
        # Its `state_dict` tells where its last iterator stopped, which the next one ignores.
        return portable.pack(getattr(data, "_starting_state_dict", None) or {})
    return state_of(data)


def load_state(data: Any, state: Any) -> None:
    data.load_state_dict(portable.unpack(state))


def iterate_from(data: Any, state: Any = NO_STATE, iterator_state: Any = NO_STATE) -> Iterator[Any]:
    """An iterator over `data` that goes on from the object's saved state, from its iterator's, or from both."""
    if state is not NO_STATE:
        load_state(data, state)
    iterator: Iterator[Any] = iter(data if hasattr(data, "__iter__") or not callable(data) else data())
    # An object that is its own iterator often rewinds in `__iter__`, which undoes the load.
    if iterator is data and state is not NO_STATE and not stands_at(data, state):
        load_state(data, state)
    if iterator_state is not NO_STATE:
        load_state(iterator, iterator_state)
    return iterator


def stands_at(data: Any, state: Any) -> bool:
    return same_state(state_of(data), state)


def same_state(one: Any, other: Any) -> bool:
    """`==` for saved states, which may hold tensors."""
    if type(one) is not type(other):
        return False
    if type(one) is dict:
        return one.keys() == other.keys() and all(same_state(one[name], other[name]) for name in one)
    if type(one) is list:
        return len(one) == len(other) and all(map(same_state, one, other))
    if hasattr(one, "shape"):
        return bool(one.shape == other.shape and (one == other).all())
    return bool(one == other)


def stepping(iterator: Iterator[Any]) -> Iterator[Any]:
    """The same items, safe to loop over. A loop calls `iter` on its iterator, and that might rewind a user's."""
    return map(next, repeat(iterator))


def closing_with(ctx: Context, iterator: Iterator[Any]) -> None:
    """If the iterator is a generator, run its `finally` blocks when the stage closes."""
    if isinstance(iterator, GeneratorType):
        ctx.on_close(lambda: None if iterator.gi_running else iterator.close())


class Snapshots:
    """Keeps a recent `state` of an object that is being read, and the number of items `at` which it was taken.

    Marks are taken often, and a `state_dict` may be slow. A slow one gets a tenth of the time at most, and a restore
    then reads again the few items since.
    """

    def __init__(self, state: Any = None, at: int = 0) -> None:
        self.state, self.at = state, at
        self._due = self._last_cost = 0.0

    def update(self, data: Any, read: int, *, always: bool = False) -> None:
        """Take the state of `data`, which has given `read` items, if it has moved and the time is due."""
        if read > self.at and ((began := perf_counter()) >= self._due or always):
            self.state, self.at = state_of(data), read
            # One slow call may be a pause of the whole process, so it takes two in a row.
            cost = min(self._last_cost, perf_counter() - began)
            self._last_cost = perf_counter() - began
            self._due = began + 10 * cost if cost > _CHEAP_SECONDS else 0.0
