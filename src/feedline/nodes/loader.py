"""`Loader`: epochs over a node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Generic

from feedline.nodes.adapters import IterableWrapper
from feedline.nodes.base import VERSION, BaseNode, State, T, fields
from feedline.nodes.planned import Source, check_source

_END = object()


class Loader(Generic[T]):
    """Makes a node iterable again and again, and saves and loads its state.

    >>> loader = Loader(IterableWrapper("abc"))
    >>> next(iter(loader))
    'a'
    >>> resumed = Loader(IterableWrapper("abc"))
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed), list(resumed)
    (['b', 'c'], ['a', 'b', 'c'])

    Args:
        restart_on_stop_iteration: After loading a state that is at the end of an epoch, begin the next epoch, and
            do not give an empty one.
    """

    def __init__(self, root: Source[T], restart_on_stop_iteration: bool = True) -> None:
        self.root: BaseNode[T] = root if isinstance(root, BaseNode) else IterableWrapper(check_source("root", root))
        self.restart_on_stop_iteration = restart_on_stop_iteration
        self._iterator = _Iterator(self.root)
        self._loaded: State | None = None
        self._begun = False
        self._unclaimed = False
        """`state_dict` has begun the pass that the next `iter` is to give."""

    def __iter__(self) -> Iterator[T]:
        if self._unclaimed:
            self._unclaimed = False
        elif self._loaded is None:
            self._iterator.reset(None)
        else:
            self._iterator.reset(self._loaded)
            if self.restart_on_stop_iteration and not self._iterator.has_next():
                self._iterator.reset(None)
        self._loaded, self._begun = None, True
        return self._iterator

    def state_dict(self) -> State:
        """The position after the last item of the latest pass."""
        if self._loaded is not None:
            return self._loaded
        if not self._begun:
            iter(self)
            self._unclaimed = True
        return self._iterator.get_state()

    def load_state_dict(self, state_dict: State) -> None:
        """Make the next pass go on from a state."""
        fields(self, state_dict, root=object, num_yielded=int)
        self._loaded, self._unclaimed = state_dict, False

    def shutdown(self) -> None:
        """End the pass and all its threads and processes. The state can still be read, and a later pass starts anew."""
        if self._unclaimed:
            self._loaded, self._unclaimed = self._iterator.get_state(), False
        self.root.shutdown()


class _Iterator(BaseNode[T]):
    def __init__(self, root: BaseNode[T]) -> None:
        self._root = root
        self._num_yielded = 0
        self._peeked: tuple[Any, State] | None = None
        """An item that was read to see if there is one, and the state before it."""

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._peeked = None
        state, self._num_yielded = (
            (None, 0) if initial_state is None else fields(self, initial_state, root=object, num_yielded=int)
        )
        self._root.reset(state)

    def has_next(self) -> bool:
        if self._peeked is None:
            before = self.get_state()
            if (item := next(self._root, _END)) is not _END:
                self._peeked = item, before
        return self._peeked is not None

    def next(self) -> T:
        if self._peeked is None:
            item = next(self._root)
        else:
            (item, _), self._peeked = self._peeked, None
        self._num_yielded += 1
        return item

    __next__ = next

    def get_state(self) -> State:
        if self._peeked is not None:
            return self._peeked[1]
        return {"feedline": VERSION, "root": self._root.state_dict(), "num_yielded": self._num_yielded}
