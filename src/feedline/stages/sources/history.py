"""Reading a user's object more than once.

A plan is a value, and gives the same items each time that it runs. A user's object changes as it is read. So one with a
state is put back at its start for each pass, and a one-shot iterator is refused when its second pass would be empty.
"""

from __future__ import annotations

import copy
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.stage import Stage
from feedline.stages.sources.kinds import is_instance
from feedline.stages.sources.own_state import NO_STATE, load_state, starting_state

_borrowed: dict[int, list[Any]] = {}
"""By `id`, the objects with a state that some pipe is reading, each with the state that it started from."""


def read_already(stage: Stage) -> FeedlineError:
    return FeedlineError(
        f"{stage.label} at {stage.made_at} is a one-shot iterator, and has been read already.\n"
        "Pass a function that makes a new one (items(generate), not items(generate())), or a list."
    )


class History:
    """What earlier passes have done to the object of one stage."""

    def __init__(self, first_state: Any = NO_STATE) -> None:
        self.gave_items = self.exhausted = False
        self.rewinds = False
        """It has given items again after it was exhausted."""
        self._first_state = first_state
        self._last_iterator: Callable[[], Any] = lambda: None
        self._in_use = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return History, () if self._first_state is NO_STATE else (self._first_state,)

    def check_reuse(self, stage: Stage, iterator: Iterator[Any], ctx: Context) -> None:
        """Refuse the iterator of the last pass, unless it may have been rewound by `__iter__`."""
        # Whether it rewinds shows only once it has been exhausted, so that pass is let through and checked after.
        rewinds = self.exhausted or self.rewinds or is_instance(iterator, "torch.utils.data", "IterableDataset")
        if iterator is self._last_iterator() and (self._in_use.locked() or not rewinds):
            raise read_already(stage)
        if self._in_use.acquire(blocking=False):
            ctx.on_close(self._in_use.release)
        try:
            # Weakly, as it may own files or processes, which have to go with the run.
            self._last_iterator = weakref.ref(iterator)
        except TypeError:
            self._last_iterator = lambda: iterator

    def borrow(self, stage: Stage, data: Any, ctx: Context, *, rewind: bool) -> Any:
        """An object with a state, to read until `ctx` closes: `data`, or a copy if any pipe is reading it already."""
        first_use = self._first_state is NO_STATE
        loan = [starting_state(data) if first_use and id(data) not in _borrowed else self._first_state]
        earlier = _borrowed.setdefault(id(data), loan)
        if first_use:
            self._first_state = earlier[0] = starting_state(data) if earlier[0] is NO_STATE else earlier[0]
        if earlier is loan:
            ctx.on_close(lambda: self._give_back(data))
        lent = data if earlier is loan else _copy(stage, data)
        if rewind and not (first_use and earlier is loan):
            load_state(lent, self._first_state)
        return lent

    def _give_back(self, data: Any) -> None:
        """Leave the object as it was found, or the next pipe over it would take this position for its start."""
        try:
            load_state(data, self._first_state)
        finally:
            del _borrowed[id(data)]


def _copy(stage: Stage, data: Any) -> Any:
    # A Hugging Face dataset refers to the process's cache of file systems, which grows while it is being copied.
    hub = sys.modules.get("huggingface_hub.hf_file_system")
    shared = [hub.HfFileSystem._cache] if hub else []
    try:
        return copy.deepcopy(data, {id(each): each for each in shared})
    except Exception as error:
        raise FeedlineError(
            f"{stage.label} keeps a state of its own, is being read twice at once, and cannot be copied "
            f"({error}).\nClose the other iterator, or pass a function that builds a new source."
        ) from error
