"""The base of the built-in nodes: each describes a plan, and the last of a chain runs it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from feedline.core import events, seeds
from feedline.loader import Loader
from feedline.nodes.base import VERSION, BaseNode, State, T, fields
from feedline.nodes.source import NodeSource, resetting_for
from feedline.nodes.unread import Unread
from feedline.pipe import Pipe
from feedline.pipe.base import PipeBase, stage_of
from feedline.run.driver import Run
from feedline.run.state_format import sealed

Source = BaseNode[T] | Pipe[T]

_PROTOCOL = ("reset", "next", "get_state", "state_dict", "__next__")


def check_source(name: str, source: Any) -> Any:
    if not isinstance(source, PipeBase) and not hasattr(type(source), "__feedline_pipe__"):
        raise TypeError(f"{name} must be a node, not a {type(source).__name__}.\nWrap it in IterableWrapper.")
    return source


class Planner:
    """Turns the sources of a node into pipes."""

    def __init__(self, *, native: bool, nested: bool = False) -> None:
        self.native = native
        """The plan is for a native pipe or loader, which owns the seed and the epoch."""
        self.same_on_all_ranks = native or nested
        """A native loader may split the plan's items, which needs every rank to have the same."""
        self.unseeded = False
        """The plan has a `Shuffler` with no seed."""
        self.unread: list[Unread] = []

    def __call__(self, source: Any) -> Pipe[Any]:
        if not isinstance(source, BaseNode):
            return Pipe(stage_of("source", source))
        if isinstance(source, PlannedNode) and not source._overrides_protocol():
            return source._plan(self)
        return Pipe(NodeSource(source, self.native))

    def putting_back(self, node: BaseNode[T]) -> Pipe[T]:
        """A pipe over a node that gets back, between epochs, the items that were read ahead from it."""
        self.unread.append(Unread(node))
        return Pipe(NodeSource(node, self.native, self.unread[-1]))


class PlannedNode(BaseNode[T]):
    NUM_YIELDED_KEY = "num_yielded"

    _loader: Loader[T] | None = None
    _run: Run[T] | None = None
    _epoch = 0
    _unread: Sequence[Unread] = ()
    _items: Iterator[T]
    _ended = _nested = False

    def _plan(self, plan: Planner) -> Pipe[T]:
        raise NotImplementedError

    def _own_plan(self, plan: Planner) -> Pipe[T]:
        """The plan for when this node is the one that is read."""
        return self._plan(plan)

    def _overrides_protocol(self) -> bool:
        """Whether this is a user's subclass whose methods a plan would bypass."""
        owners = (getattr(getattr(type(self), name), "__module__", "") for name in _PROTOCOL)
        return not all(owner.startswith("feedline.nodes.") for owner in owners)

    def __feedline_pipe__(self) -> Pipe[T]:
        return Planner(native=True)(self)

    def _new_loader(self) -> Loader[T]:
        planner = Planner(native=False, nested=self._nested)
        loader = Loader(self._own_plan(planner), rank=0, world_size=1)
        self._unread = planner.unread
        if planner.unseeded:
            loader.load_state_dict(sealed(loader.state_dict() | {"seed": int.from_bytes(os.urandom(6), "little")}))
        return loader

    def reset(self, initial_state: State | None = None) -> None:
        outer = resetting_for.get()
        if self._loader is not None and outer is not None and not self._nested:
            self._loader.close()
            self._loader = None
        self._nested |= outer is not None
        loader = self._loader = self._loader or self._new_loader()
        if initial_state is not None:
            saved, _ = fields(self, initial_state, pipe=dict, num_yielded=int)
            loader.load_state_dict(saved)
        elif outer is None:
            started = self._ended or (self._run is not None and self._run.driver.count > 0)
            loader.set_epoch(self._epoch + started)
        else:
            loader.set_epoch(sum(outer.passes))
            loader.load_state_dict(sealed(loader.state_dict() | {"seed": seeds.draw(outer.key(whole=True), 0) >> 16}))
        for unread in self._unread:
            # A reset by a stage that is itself reading ahead, such as a `Cycler`'s, leaves no item behind.
            if initial_state is None and events.reading.effects is None:
                unread.put_back()
            unread.clear()
        self._epoch, self._ended = loader.epoch, False
        self._run = self._items = run = iter(loader)
        # Opens the plan, which resets the sources and gives the state a position that holds theirs.
        run.driver.advance(0)
        super().reset(initial_state)

    def next(self) -> T:
        if self._run is None:
            self.reset()
        try:
            return next(self._items)
        except StopIteration:
            assert self._run is not None
            # A node that has ended stays at its end. Only `reset` begins the next epoch.
            self._items, self._ended, self._run.driver.finished = iter(()), True, False
            raise

    __next__ = next

    def shutdown(self) -> None:
        if self._loader is not None:
            self._loader.close()
        super().shutdown()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "next" in vars(cls) and "__next__" not in vars(cls):
            cls.__next__ = BaseNode.__next__

    def get_state(self) -> State:
        if self._run is None:
            self.reset()
            assert self._run is not None
        return {"feedline": VERSION, "pipe": self._run.state_dict(), "num_yielded": self._run.driver.count}

    def __getstate__(self) -> dict[str, Any]:
        running = ("_loader", "_run", "_items", "_ended", "_unread")
        return {name: value for name, value in vars(self).items() if name not in running}
