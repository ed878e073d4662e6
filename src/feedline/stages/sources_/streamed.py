"""`items`: a user's sequence, dataset, iterable or generator function as a source."""

from __future__ import annotations

import copy
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice, repeat
from types import GeneratorType
from typing import Any, Literal

from feedline.core import portable, seeds
from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.indices import Indices
from feedline.core.stage import Length, Share, Stage, Trait, function_name
from feedline.core.stream import Cursor, drain
from feedline.stages.maps import Map
from feedline.workers.global_seeds import preserved_globals, seed_globals

_END = object()

_loans: dict[int, list[Any]] = {}
"""By `id`, the sources with a state that are being read, each with the state that it started from."""


def _is_instance(data: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(data, kind)


def has_index(data: object) -> bool:
    return hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__")


def looks_indexed(data: object) -> bool:
    streams = isinstance(data, Mapping) or _is_instance(data, "torch.utils.data", "IterableDataset")
    return has_index(data) and not streams


def has_state(data: object) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def state_loses_records(data: Any) -> bool:
    """Whether this is a Hugging Face stream with a shuffle buffer, which its own state leaves out."""
    if not _is_instance(data, "datasets", "IterableDataset"):
        return False
    parts = [getattr(data, "_ex_iterable", None)]
    while parts:
        part = parts.pop()
        if part is None or "Shuffled" in type(part).__name__:
            return True
        parts += [part.ex_iterable] if hasattr(part, "ex_iterable") else getattr(part, "ex_iterables", [])
    return False


def _starting_state(data: Any) -> Any:
    if _is_instance(data, "datasets", "IterableDataset"):
        # Its `state_dict` tells where its last iterator stopped, and not where the next one will start.
        return portable.pack(getattr(data, "_starting_state_dict", None) or {})
    return portable.pack(data.state_dict())


def checked_source(data: Any) -> Any:
    if isinstance(data, set | frozenset):
        raise TypeError("items() cannot take a set, whose order changes between processes.\nPass sorted(data).")
    if _is_instance(data, "pandas", "DataFrame"):
        raise TypeError('items() would read a DataFrame\'s columns.\nPass frame.to_dict("records") for its rows.')
    if not (hasattr(data, "__iter__") or hasattr(type(data), "__getitem__") or callable(data)):
        raise TypeError(f"items() takes a sequence, an iterable or a generator function, not {data!r}.")
    # A Series is indexed by its labels, which after a filter or a sort are not its positions.
    return data.tolist() if _is_instance(data, "pandas", "Series") else data


@dataclass(frozen=True)
class _Lookup:
    dataset: Any

    @property
    def __name__(self) -> str:
        return type(self.dataset).__name__

    def __call__(self, index: int) -> Any:
        return self.dataset[index]


@dataclass(frozen=True, eq=False, repr=False)
class Indexed(Stage):
    data: Any
    seeded: bool = False

    name = "items"

    @property
    def label(self) -> str:
        return f"items({type(self.data).__name__})"

    @property
    def draws(self) -> bool:
        return self.seeded

    @property
    def indexed(self) -> bool:
        return True

    def shape(self) -> dict[str, Any]:
        return {"length": len(self.data)}

    def length(self, share: Share) -> Length:
        return len(self.data)

    def take(self, indices: Indices) -> Stage:
        # Data that is already in memory is not worth a copy in every worker.
        in_memory = type(self.data) in (list, tuple, range, str, bytes) or any(
            _is_instance(self.data, *kind) for kind in (("numpy", "ndarray"), ("torch", "Tensor"))
        )
        if in_memory:
            return replace(indices, table=self.data, made_at=self.made_at)
        random: Literal["globals"] | None = "globals" if self.seeded else None
        return Map(indices, _Lookup(self.data), title="items", random=random, node=self.node, made_at=self.made_at)


class _Use:
    """What has happened to a user's object, which unlike a plan changes as it is read."""

    def __init__(self, first_state: Any = _END) -> None:
        self.first_state = first_state
        self.iterator: Callable[[], Any] = lambda: None
        """Gives the last pass's, to recognise an object that hands out the same one again."""
        self.gave_items = self.exhausted = self.rewinds = False
        self.busy = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Use, () if self.first_state is _END else (self.first_state,)


@dataclass(frozen=True, eq=False, repr=False)
class Streamed(Stage):
    data: Any
    resume: Literal["state", "reread"]
    seeded: bool = False
    use: _Use = field(default_factory=_Use)

    name = "items"

    @property
    def traits(self) -> Trait:
        return Trait.SEEDS_GLOBALS.when(self.seeded) | Trait.REREADS.when(self.resume == "reread")

    @property
    def label(self) -> str:
        return f"items({function_name(self.data)})"

    @property
    def draws(self) -> bool:
        return self.seeded

    def shape(self) -> dict[str, Any]:
        return {"resume": self.resume}

    def length(self, share: Share) -> Length:
        # An iterable dataset's own `__len__` is often an estimate, so only the built-in containers are believed.
        return len(self.data) if type(self.data).__module__ == "builtins" and hasattr(self.data, "__len__") else None

    def open(self, ctx: Context, mark: Any) -> Cursor:
        reading = _Reading(self, ctx, mark)
        return Cursor(reading.items(), reading.mark if self.resume == "state" else None)


class _Reading:
    def __init__(self, stage: Streamed, ctx: Context, mark: Any) -> None:
        self._stage, self._ctx, self._data = stage, ctx, stage.data
        mark = mark or {"state": None, "at": 0, "read": 0, "ended": False}
        self._state, self._ended = mark["state"], bool(mark["ended"])
        self._saved_at, self._read = int(mark["at"]), int(mark["read"])
        self._next_save = 0.0
        self._iterator: Iterator[Any] | None = None
        if self._read and not self._ended:
            ctx.on_restore(self._start)

    def _start(self) -> Iterator[Any]:
        stage, ctx = self._stage, self._ctx
        if has_state(self._data):
            self._borrow()
        if hasattr(self._data, "set_epoch"):
            self._data.set_epoch(ctx.passes[0] if len(ctx.passes) == 1 else seeds.key(ctx.passes) % 2**31)
        if self._saved_at:
            self._data.load_state_dict(portable.unpack(self._state))
        data = self._data
        iterator: Iterator[Any] = iter(data if hasattr(data, "__iter__") or not callable(data) else data())
        if not has_state(data):
            self._check_reuse(iterator)
        if iterator is not data and isinstance(generator := iterator, GeneratorType):
            ctx.on_close(lambda: None if generator.gi_running else generator.close())
        # Calling `iter` on it a second time, as a loop would, might rewind it.
        iterator = map(next, repeat(iterator))
        self._iterator = iterator = self._seeded(iterator) if stage.seeded else iterator
        if (behind := self._read - self._saved_at) != drain(iterator, behind):
            raise ctx.diverged("it ended before the saved position")
        return iterator

    def _check_reuse(self, iterator: Iterator[Any]) -> None:
        """An object that is its own iterator may rewind in `__iter__`. That shows only once it has been exhausted."""
        use = self._stage.use
        rewinds = use.exhausted or use.rewinds or _is_instance(iterator, "torch.utils.data", "IterableDataset")
        if iterator is use.iterator() and (use.busy.locked() or not rewinds):
            raise self._read_already()
        if use.busy.acquire(blocking=False):
            self._ctx.on_close(use.busy.release)
        try:
            use.iterator = weakref.ref(iterator)  # It may own files or processes, which have to go with the run.
        except TypeError:
            use.iterator = lambda: iterator

    def _read_already(self) -> FeedlineError:
        return FeedlineError(
            f"{self._stage.label} at {self._stage.made_at} is a one-shot iterator, and has been read already.\n"
            "Pass a function that makes a new one (items(generate), not items(generate())), or a list."
        )

    def _borrow(self) -> None:
        """Put a source that keeps a state at its start, or a copy of it if any pipe is reading it already."""
        data, use = self._data, self._stage.use
        new = use.first_state is _END
        loan = [_starting_state(data) if new and id(data) not in _loans else use.first_state]
        holder = _loans.setdefault(id(data), loan)
        if new:
            use.first_state = holder[0] = _starting_state(data) if holder[0] is _END else holder[0]
        if holder is loan:
            self._ctx.on_close(self._give_back)
        else:
            try:
                self._data = copy.deepcopy(data)
            except Exception as error:
                raise FeedlineError(
                    f"{self._stage.label} keeps a state of its own, is being read twice at once, and cannot be copied "
                    f"({error}).\nClose the other iterator, or pass a function that builds a new source."
                ) from error
        if not (self._saved_at or (new and holder is loan)):
            self._data.load_state_dict(portable.unpack(use.first_state))

    def _give_back(self) -> None:
        """Leave the source as it was found, or the next pipe over it would take this position for its start."""
        self._iterator = None
        try:
            self._data.load_state_dict(portable.unpack(self._stage.use.first_state))
        finally:
            del _loans[id(self._data)]

    def _seeded(self, iterator: Iterator[Any]) -> Iterator[Any]:
        key, position = self._ctx.key(), self._saved_at
        while True:
            with preserved_globals():
                seed_globals(seeds.draw(key, position))
                item = next(iterator, _END)
            if item is _END:
                return
            position += 1
            yield item

    def items(self) -> Iterator[Any]:
        if self._ended:
            return
        use = self._stage.use
        try:
            iterator = self._start() if self._iterator is None else self._iterator
            for item in islice(iterator, 1):
                use.gave_items, use.rewinds = True, use.exhausted
                self._read += 1
                yield item
                for item in iterator:
                    self._read += 1
                    yield item
        except FeedlineError:
            raise
        except Exception as error:
            error.add_note(f"In {self._stage.label}, on item {self._read:,}.")
            raise
        if use.gave_items and not self._read:
            raise self._read_already()
        use.exhausted = True
        # Many sources rewind at their end, so from here on their state would repeat the pass.
        self._ended = True

    def mark(self) -> dict[str, Any]:
        if self._iterator is not None and not self._ended and self._read > self._saved_at:
            started = time.perf_counter()
            if started >= self._next_save or self._ctx.run.exact:
                self._state, self._saved_at = portable.pack(self._data.state_dict()), self._read
                cost = time.perf_counter() - started
                # A slow `state_dict` gets a tenth of the time at most; a restore then reads the few items since.
                self._next_save = started + 10 * cost if cost > 200e-6 else 0.0
        return {"state": self._state, "at": self._saved_at, "read": self._read, "ended": self._ended}
