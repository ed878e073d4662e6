"""The node protocol."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

from feedline.core.errors import StateError
from feedline.nodes.source import NodeSource
from feedline.pipe import Pipe

T = TypeVar("T")
State = dict[str, Any]

VERSION = 1


@runtime_checkable
class Stateful(Protocol):
    """An iterable or sampler that saves and restores its own position."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state_dict: State) -> None: ...


class BaseNode(Iterator[T]):
    """An iterator that can be reset, to its start or to a saved state. Subclasses write the three methods below.

    >>> class Countdown(BaseNode):
    ...     def reset(self, initial_state=None):
    ...         super().reset(initial_state)
    ...         self.left = 3 if initial_state is None else initial_state["left"]
    ...
    ...     def next(self):
    ...         if not self.left:
    ...             raise StopIteration
    ...         self.left -= 1
    ...         return self.left
    ...
    ...     def get_state(self):
    ...         return {"left": self.left}
    >>> list(Countdown()), list(fl.items(Countdown()).map(str))
    ([2, 1, 0], ['2', '1', '0'])
    """

    __has_been_reset = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, initial_state: State | None = None) -> None:
        """Start the next pass, or go to a state. An override must call `super().reset(initial_state)`."""
        self.__has_been_reset = True

    def next(self) -> T:
        """Return the next item, or raise `StopIteration`."""
        raise NotImplementedError(f"{type(self).__name__} must define next().")

    def get_state(self) -> State:
        """Return what `reset` needs to go on after the last item. Callers use `state_dict`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_state().")

    def shutdown(self) -> None:
        """End the threads and processes of this node and of its sources. A later `reset` starts them again.

        This passes the call on to the attribute `source`. A node that holds anything else overrides it.
        """
        if isinstance(source := getattr(self, "source", None), BaseNode):
            source.shutdown()

    def state_dict(self) -> State:
        if not self.__has_been_reset:
            self.__first_reset()
        return self.get_state()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not self.__has_been_reset:
            self.__first_reset()
        return self.next()

    def __first_reset(self) -> None:
        self.reset(None)
        if not self.__has_been_reset:
            raise NotImplementedError(f"{type(self).__name__}.reset must call super().reset(initial_state).")

    def __feedline_pipe__(self) -> Pipe[T]:
        return Pipe(NodeSource(self, follows_epochs=True))


def fields(owner: object, state: Any, **kinds: Any) -> list[Any]:
    """The named values of a saved state, each of which must be there and of its kind."""
    name, advice = type(owner).__name__, "Load the state whole, into the nodes that it was saved from."
    if not isinstance(state, Mapping):
        raise StateError(f"The state of a {name} is the dict that state_dict() gives, not {state!r:.60}.")
    for key, kind in {"feedline": int, **kinds}.items():
        if key not in state:
            raise StateError(f"The state of this {name} lacks the key {key!r}; it has {list(state)}.\n{advice}")
        if not isinstance(state[key], kind):
            raise StateError(f"In the state of this {name}, {key!r} is damaged: {state[key]!r:.60}.\n{advice}")
        if state["feedline"] != VERSION:
            raise StateError(
                f"The state has format version {state['feedline']}, and this feedline reads version {VERSION}.\n"
                "Upgrade feedline."
            )
    return [state[key] for key in kinds]
