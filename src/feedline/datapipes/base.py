"""The classes that users derive from, and the method form of a datapipe."""

from __future__ import annotations

import copy
import functools
import pickle
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, Self, SupportsIndex, TypeVar

from feedline.datapipes import pytorch
from feedline.pipe import Pipe
from feedline.pipe.sources import items

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

KEPT = "_feedline_kept"
"""The attribute for what a datapipe keeps between passes. It is no part of the graph, or of a copy."""


class DataChunk(list[T]):
    """The list that a batch comes in."""

    @property
    def items(self) -> list[T]:
        return self

    def as_str(self, indent: str = "") -> str:
        return f"{indent}[{', '.join(map(str, self))}]"

    def raw_iterator(self) -> Iterator[T]:
        return iter(self)


class Runner(Protocol):
    """What runs a graph. It has to know the classes here, so the package hands it to them when it is imported."""

    def iterate(self, datapipe: IterDataPipe[Any]) -> Iterator[Any]: ...
    def run_plan(self, datapipe: IterDataPipe[Any]) -> Iterator[Any]: ...
    def native_pipe(self, datapipe: IterDataPipe[Any]) -> Pipe[Any]: ...
    def traversal_step(self, datapipe: IterDataPipe[Any]) -> Any: ...


_runner: Runner


def set_runner(runner: Runner) -> None:
    global _runner
    _runner = runner


class _ByValue:
    """Lets a lambda through plain pickle, which is what torch's spawned workers use."""

    def __init__(self, fn: object) -> None:
        self._fn = fn

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return pickle.loads, (cloudpickle.dumps(self._fn),)


def _sendable(value: object) -> object:
    if isinstance(value, list | tuple) and type(value) in (list, tuple) and value and callable(value[0]):
        return type(value)(map(_sendable, value))
    inner = value
    while isinstance(inner, functools.partial):
        inner = inner.func
    return _ByValue(value) if isinstance(inner, FunctionType) and "<" in inner.__qualname__ else value


class DataPipe:
    """What the two kinds of datapipe share."""

    functions: ClassVar[dict[str, Callable[..., Any]]]
    getstate_hook: ClassVar[None] = None
    """A ported `__getstate__` tests this."""

    @classmethod
    def register_function(cls, function_name: str, function: Callable[..., Any]) -> None:
        """Make `function(datapipe, ...)` a method of every datapipe of this kind."""
        cls.functions[function_name] = function

    @classmethod
    def register_datapipe_as_function(
        cls, function_name: str, cls_to_register: type, enable_df_api_tracing: bool = False
    ) -> None:
        if function_name in cls.functions:
            raise ValueError(f"The method name {function_name!r} is taken.\nGive {cls_to_register.__name__} another.")
        cls.register_function(function_name, cls_to_register)

    def __getattr__(self, name: str) -> Any:
        if name not in self.functions:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
        return MethodType(self.functions[name], self)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.functions]

    def __repr__(self) -> str:
        return type(self).__name__

    def __add__(self, other: Any) -> Any:
        return self.concat(other)

    def _keep(self, make: Callable[[], T], of: object = None) -> T:
        """What `make` gave on the first call with this very `of`."""
        kept = vars(self).get(KEPT)
        if kept is None or kept[0] is not of:
            kept = vars(self)[KEPT] = of, make()
        made: T = kept[1]
        return made

    def _drawn_as(self) -> DataPipe:
        """The node that stands for this datapipe in a drawing of the graph."""
        return self

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != KEPT}

    def __getstate__(self) -> Any:
        return {name: _sendable(value) for name, value in self._attributes().items()}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(self._attributes())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin


class IterDataPipe(DataPipe, Generic[T_co]):
    """A stream of items. A subclass defines `__iter__`, and keeps the datapipes that it reads in attributes.

    >>> class Twice(IterDataPipe):
    ...     def __init__(self, source):
    ...         self.source = source
    ...
    ...     def __iter__(self):
    ...         for item in self.source:
    ...             yield from (item, item)
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(Twice(IterableWrapper("ab")).map(str.upper))
    ['A', 'A', 'B', 'B']
    """

    functions: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = cls.__iter__
        if hasattr(own, "feedline_own"):
            return

        @functools.wraps(own)
        def __iter__(self: IterDataPipe[Any]) -> Iterator[Any]:
            # A call through `super()` is in the middle of a pass.
            return _runner.iterate(self) if type(self).__iter__ is __iter__ else own(self)

        __iter__.feedline_own = own  # type: ignore[attr-defined]
        cls.__iter__ = __iter__  # type: ignore[method-assign]

    def __iter__(self) -> Iterator[T_co]:
        return _runner.iterate(self) if own_iter(self) is None else _runner.run_plan(self)

    __iter__.feedline_own = None  # type: ignore[attr-defined]

    def reset(self) -> None:
        """Called at the start of each pass, for a subclass to clear what it holds."""

    def __feedline_pipe__(self) -> Pipe[T_co]:
        return _runner.native_pipe(self)

    def __feedline_epoch__(self, epoch: int) -> None:
        """Number the next pass in a DataLoader's worker. One that was restarted has not seen the earlier ones."""
        self._feedline_passes = epoch

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            # `isinstance` reads this, so torch knows the class by the time it asks, whichever was imported first.
            pytorch.introduce(IterDataPipe)
            return type(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _runner.traversal_step(self) or super().__reduce_ex__(protocol)


def own_iter(datapipe: IterDataPipe[T]) -> Callable[[Any], Iterator[T]] | None:
    """The `__iter__` that a user wrote, if there is one."""
    own: Callable[[Any], Iterator[T]] | None = getattr(type(datapipe).__iter__, "feedline_own", type(datapipe).__iter__)
    return own


class MapDataPipe(DataPipe, Generic[T_co]):
    """Items by key. A subclass defines `__getitem__`, and `__len__` if it can.

    >>> class Squares(MapDataPipe):
    ...     def __getitem__(self, index):
    ...         return index * index
    >>> Squares().map(str)[3]
    '9'
    """

    functions: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __getitem__(self, index: Any) -> T_co:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def __feedline_pipe__(self) -> Pipe[T_co]:
        return items(_Rows(self), indexed=True)


class _Rows:
    """Hides `__feedline_pipe__` from `items`."""

    def __init__(self, datapipe: Any) -> None:
        self._datapipe = datapipe

    def __len__(self) -> int:
        return len(self._datapipe)

    def __getitem__(self, index: int) -> Any:
        return self._datapipe[index]


def functional_datapipe(name: str, enable_df_api_tracing: bool = False) -> Callable[[T], T]:
    """Decorate a datapipe class, so that `datapipe.name(...)` stands for `Class(datapipe, ...)`.

    >>> @functional_datapipe("backwards")
    ... class Backwards(IterDataPipe):
    ...     def __init__(self, source):
    ...         self.source = source
    ...
    ...     def __iter__(self):
    ...         return reversed(list(self.source))
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").backwards())
    ['b', 'a']
    """

    def register(cls: T) -> T:
        if not isinstance(cls, type) or not issubclass(cls, IterDataPipe | MapDataPipe):
            raise TypeError(f"functional_datapipe is for subclasses of IterDataPipe and MapDataPipe, not for {cls!r}.")
        cls.register_datapipe_as_function(name, cls)
        return cls

    return register
