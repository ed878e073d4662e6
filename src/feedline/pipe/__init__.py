"""`Pipe`: the fluent, typed face of a plan. Its methods check their arguments and build a stage."""

from __future__ import annotations

from typing import Any

from feedline.core.stage import WHOLE
from feedline.pipe.base import PipeBase, T_co, exact_length
from feedline.pipe.batching import Batching
from feedline.pipe.branching import Branching
from feedline.pipe.bucketing import Bucketing
from feedline.pipe.caching import Caching
from feedline.pipe.decoding import Decoding
from feedline.pipe.devices import Devices
from feedline.pipe.grouping import Grouping
from feedline.pipe.looking import Looking
from feedline.pipe.mapping import Mapping
from feedline.pipe.merging import Merging
from feedline.pipe.ordering import Ordering
from feedline.pipe.text import Tokenizing

__all__ = ["Pipe"]


class Pipe(
    Mapping[T_co],
    Ordering[T_co],
    Batching[T_co],
    Grouping[T_co],
    Merging[T_co],
    Branching[T_co],
    Devices[T_co],
    Looking[T_co],
    Decoding[T_co],
    Caching[T_co],
    Tokenizing[T_co],
    Bucketing[T_co],
):
    """A plan for a stream of items. It is a value: each method gives a new pipe, and each pass gives the same stream.

    Iterating it runs epoch 0 with seed 0 in this process. A `Loader` adds epochs, workers and ranks.

    >>> pipe = fl.items(range(5)).map(lambda x: x * x).batch(2)
    >>> list(pipe), len(pipe)
    ([[0, 1], [4, 9], [16]], 3)
    """

    def __len__(self) -> int:
        """The exact number of items. Raises `TypeError` where only reading would tell."""
        return exact_length(self._stage.length(WHOLE), self._stage)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        labels, stage = [self._stage.label], self._stage
        while len(stage.inputs) == 1:
            stage = stage.inputs[0]
            if stage.label != labels[0]:
                labels.insert(0, stage.label)
        return f"<Pipe {'.'.join(labels)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Through cloudpickle, so that a pipe with lambdas survives plain pickle, as torch's spawned workers use it.
        import cloudpickle

        return _unpickle, (cloudpickle.dumps(self._stage),)

    def __copy__(self) -> Pipe[T_co]:
        return self


PipeBase._whole = Pipe


def _unpickle(plan: bytes) -> Pipe[Any]:
    import pickle

    return Pipe(pickle.loads(plan))
