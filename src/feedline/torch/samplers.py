"""TorchData's samplers, which save and restore their own place.

`feedline.torch.DataLoader` resumes torch's samplers too. These are for programs that name them, or use them alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from feedline.core.errors import StateError
from feedline.core.stream import drain
from feedline.stages.sources.own_state import NO_STATE, has_state, iterate_from, state_of, stepping

_DRAWS_AT_ONCE = 32


def _count(state: Mapping[str, Any], name: str) -> int:
    if type(count := state.get(name)) is not int or count < 0:
        raise ValueError(f"The state needs a count of 0 or more under {name!r}, and has {count!r}.")
    return count


class RandomSampler(data.RandomSampler):
    """Indices in a random order, from a generator of its own. Its iterators have `state_dict` and `load_state_dict`.

    >>> from feedline.torch import RandomSampler
    >>> stopped, resumed = iter(RandomSampler(range(5))), iter(RandomSampler(range(5)))
    >>> first = next(stopped)
    >>> resumed.load_state_dict(stopped.state_dict())
    >>> sorted([first, *resumed])
    [0, 1, 2, 3, 4]
    """

    def __init__(
        self, data_source: Sized, replacement: bool = False, num_samples: int | None = None, generator: Any = None
    ) -> None:
        if generator is None:
            seed = torch.empty((), dtype=torch.int64, device="cpu").random_()
            generator = torch.Generator().manual_seed(int(seed))
        super().__init__(data_source, replacement, num_samples, generator)

    def __iter__(self) -> Iterator[int]:
        return _RandomIndices(self)


class _RandomIndices(Iterator[int]):
    def __init__(self, sampler: RandomSampler) -> None:
        self._sampler, self._generator = sampler, sampler.generator
        self._restart()

    def _restart(self) -> None:
        self._first_state, self._given = self._generator.get_state(), 0
        self._drawn = self._draw()

    def _draw(self) -> Iterator[int]:
        size, options = len(self._sampler.data_source), {"generator": self._generator, "device": self._generator.device}
        if self._sampler.replacement:
            return iter(torch.randint(size, (_DRAWS_AT_ONCE,), **options).tolist())
        return iter(torch.randperm(size, **options).tolist())

    def __next__(self) -> int:
        if self._given >= self._sampler.num_samples:
            raise StopIteration
        if (index := next(self._drawn, None)) is None:
            self._drawn = self._draw()
            index = next(self._drawn)
        self._given += 1
        return index

    def state_dict(self) -> dict[str, Any]:
        return {"yielded": self._given, "generator": self._first_state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        given = _count(state, "yielded")
        self._generator.set_state(state["generator"])
        self._restart()
        drain(self, given)


class BatchSampler(data.BatchSampler):
    """Lists of a sampler's indices. Its iterators have `state_dict` and `load_state_dict`.

    >>> from feedline.torch import BatchSampler
    >>> stopped, resumed = (iter(BatchSampler(range(5), 2, drop_last=False)) for _ in range(2))
    >>> next(stopped)
    [0, 1]
    >>> resumed.load_state_dict(stopped.state_dict())
    >>> list(resumed)
    [[2, 3], [4]]
    """

    def __iter__(self) -> Iterator[list[int]]:
        return _IndexBatches(self.sampler, self.batch_size, self.drop_last)


class _IndexBatches(Iterator[list[int]]):
    def __init__(self, sampler: Iterable[int], size: int, drop_last: bool) -> None:
        self._sampler, self._size, self._drop_last = sampler, size, drop_last
        self._indices, self._taken = iter(sampler), 0

    def __next__(self) -> list[int]:
        batch = list(islice(stepping(self._indices), self._size))
        self._taken += len(batch)
        if not batch or (self._drop_last and len(batch) < self._size):
            raise StopIteration
        return batch

    def state_dict(self) -> dict[str, Any]:
        parts = {"sampler_state": self._sampler, "sampler_iter_state": self._indices}
        return {"samples_yielded": self._taken} | {
            name: state_of(part) for name, part in parts.items() if has_state(part)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._taken = _count(state, "samples_yielded")
        own = [state.get(name, NO_STATE) for name in ("sampler_state", "sampler_iter_state")]
        self._indices = iterate_from(self._sampler, *own)
        if all(part is NO_STATE for part in own) and drain(stepping(self._indices), self._taken) < self._taken:
            raise StateError(
                f"The state is after index {self._taken:,}, and the sampler has fewer.\n"
                "Resume with the sampler that the state was saved with."
            )


class StatefulDistributedSampler(data.DistributedSampler[int]):
    """torch's `DistributedSampler`, whose next pass goes on from a state that has been loaded.

    >>> from feedline.torch import StatefulDistributedSampler
    >>> stopped, resumed = (StatefulDistributedSampler(range(6), 2, 0, shuffle=False) for _ in range(2))
    >>> next(iter(stopped))
    0
    >>> resumed.load_state_dict(stopped.state_dict())
    >>> list(resumed), list(resumed)
    ([2, 4], [0, 2, 4])
    """

    yielded = 0
    _next_start = 0

    def __iter__(self) -> Iterator[int]:
        self.yielded, self._next_start = self._next_start, 0
        for index in islice(super().__iter__(), self.yielded, None):
            self.yielded += 1
            yield index

    def state_dict(self) -> dict[str, Any]:
        return {"yielded": self.yielded}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.yielded = self._next_start = _count(state_dict, "yielded")
