"""The methods that make several pipes of one, and those that work on a whole plan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from feedline.core import checks
from feedline.core.buffers import DEFAULT_BUFFER, BufferSize, BufferSpec, buffer_spec
from feedline.core.stage import WHOLE, Stage, rewrite, walk
from feedline.pipe.base import PipeBase, T_co, stage_of
from feedline.pipe.weights import checked_weights
from feedline.run.driver import Run
from feedline.run.shared_pass import run_bare
from feedline.stages.branching.branches import Branch, Demux, Fork, Unzip
from feedline.stages.branching.junction import Junction
from feedline.stages.branching.random_split import RandomPart, depth_in, unsteady

if TYPE_CHECKING:
    from feedline.pipe import Pipe

Graph: TypeAlias = dict[Stage, "Graph"]
Weights: TypeAlias = Mapping[Any, float] | Sequence[float]


class Branching(PipeBase[T_co]):
    def __iter__(self) -> Run[T_co]:
        return run_bare(self._stage)

    def _branches(self, junction: Junction) -> list[Pipe[Any]]:
        return [self._of(Branch(junction, index)) for index in junction.branches]

    def fork(
        self,
        num_instances: int,
        buffer_size: BufferSize = DEFAULT_BUFFER,
        copy: Literal["shallow", "deep"] | None = None,
    ) -> list[Pipe[T_co]]:
        """Give `num_instances` pipes that each yield every item, from one reading of this pipe.

        Join the branches again in one pipe to be able to save a state. Iterated apart they share a pass, and a second
        `iter()` on a branch that has been read restarts all of them.

        >>> a, b = fl.items(range(3)).fork(2)
        >>> list(a.map(str).zip(b))
        [('0', 0), ('1', 1), ('2', 2)]

        Args:
            buffer_size: How far the leading branch may be ahead of the slowest. One more read raises `BufferError`.
            copy: Give each branch a copy of its own, for branches that change items in place.
        """
        count = checks.positive("num_instances", num_instances)
        checks.one_of("copy", copy, (None, "shallow", "deep"))
        return self._branches(Fork(self._stage, tuple(range(count)), buffer_spec(buffer_size), copy))

    def demux(
        self,
        num_instances: int,
        classifier_fn: Callable[[T_co], int | None],
        drop_none: bool = False,
        buffer_size: BufferSize = DEFAULT_BUFFER,
    ) -> list[Pipe[T_co]]:
        """Give `num_instances` pipes, and send each item to the one that `classifier_fn` names.

        >>> even, odd = fl.items(range(5)).demux(2, lambda x: x % 2)
        >>> list(even), list(odd)
        ([0, 2, 4], [1, 3])

        Args:
            drop_none: Leave out the items whose class is `None`. Any other class out of range is a `ValueError`.
            buffer_size: How many items may wait, for all branches together. One more raises `BufferError`.
        """
        branches = tuple(range(checks.positive("num_instances", num_instances)))
        classifier_fn = checks.function("classifier_fn", classifier_fn)
        return self._branches(Demux(self._stage, branches, buffer_spec(buffer_size), classifier_fn, bool(drop_none)))

    def unzip(
        self,
        sequence_length: int,
        buffer_size: BufferSize = DEFAULT_BUFFER,
        columns_to_skip: Iterable[int] | None = None,
    ) -> list[Pipe[Any]]:
        """Give a pipe for each column of the items, which are sequences of `sequence_length`. Buffered like `fork`.

        >>> letters, numbers = fl.items([("a", 1), ("b", 2)]).unzip(2)
        >>> list(letters), list(numbers)
        (['a', 'b'], [1, 2])
        """
        length = checks.positive("sequence_length", sequence_length)
        listed = () if columns_to_skip is None else columns_to_skip
        skipped = {checks.integer("Each of columns_to_skip", column) for column in listed}
        if outside := skipped.difference(range(length)):
            raise ValueError(f"columns_to_skip has {min(outside)}, and the columns are 0 to {length - 1}.")
        if not (columns := tuple(column for column in range(length) if column not in skipped)):
            raise ValueError("columns_to_skip leaves no column.")
        return self._branches(Unzip(self._stage, columns, buffer_spec(buffer_size), length))

    # fmt: off
    @overload
    def random_split(self, weights: Weights, seed: int = ..., key_fn: Callable[[T_co], Any] | None = ..., *,
                     total_length: int | None = ..., target: None = ...) -> list[Pipe[T_co]]: ...
    @overload
    def random_split(self, weights: Weights, seed: int = ..., key_fn: Callable[[T_co], Any] | None = ..., *,
                     total_length: int | None = ..., target: str | int) -> Pipe[T_co]: ...
    # fmt: on
    def random_split(
        self,
        weights: Weights,
        seed: int = 0,
        key_fn: Callable[[T_co], Any] | None = None,
        *,
        total_length: int | None = None,
        target: str | int | None = None,
    ) -> list[Pipe[T_co]] | Pipe[T_co]:
        """Give a pipe for each of `weights`, a list or a dict. Each record is in one of them, and always the same.

        The split goes by `seed` and the record's index or key, and never by the loader's seed, the epoch or the rank.
        The parts of an indexed pipe are indexed, have exact sizes, and come in a fixed random order.

        >>> train, valid = fl.items(range(10)).random_split({"train": 0.8, "valid": 0.2})
        >>> len(train), sorted([*train, *valid]) == list(range(10))
        (8, True)

        Args:
            key_fn: Gives a record's key: a string, bytes, an integer or a tuple. Records with one key stay together,
                whatever their order and whatever others are added. After a shuffle it is required.
            total_length: The length of a stream that has no `len()`, which gives the parts exact sizes.
            target: Give only the part with this name.
        """
        if isinstance(weights, str) or not isinstance(weights, Iterable):
            raise TypeError(f"weights must be a list or a dict of numbers, not {weights!r}.")
        named = weights if isinstance(weights, Mapping) else dict(enumerate(weights))
        values, seed = checked_weights(named), checks.integer("seed", seed)
        if key_fn is not None:
            checks.function("key_fn", key_fn)
        elif (culprit := unsteady(self._stage)) is not None:
            raise ValueError(
                f"random_split goes by each record's index, which {culprit.label} at {culprit.made_at} can change "
                "(as it does after a shuffle, or after a skipped error), so records would leak from one part into "
                "another.\nSplit before that stage, or pass key_fn."
            )
        if total_length is not None:
            total_length = checks.non_negative("total_length", total_length)
            if key_fn is not None:
                raise ValueError("A split by key has no exact sizes.\nLeave total_length or key_fn out.")
            if (length := self._stage.length(WHOLE)) not in (None, total_length):
                raise ValueError(f"total_length is {total_length:,}, and the pipe has {length:,} items.")
        how = seed, key_fn, total_length, depth_in(self._stage, seed, by_key=key_fn is not None)
        parts = [self._of(RandomPart(self._stage, values, at, *how)) for at in range(len(values))]
        return parts if target is None else parts[list(named).index(checks.one_of("target", target, named))]

    def replace_buffer(self, old: BufferSpec, new: BufferSize) -> Pipe[T_co]:
        """Give this plan with `new` in every stage that was given the very object `old`. Equal ones are left alone.

        >>> small = fl.BufferSpec(2)
        >>> fl.items("abc").shuffle(small).replace_buffer(small, 100)
        <Pipe items(str).shuffle(buffer_size=100)>
        """
        if not isinstance(old, BufferSpec):
            raise TypeError(f"old must be the BufferSpec that the stages were given, not {old!r}.")
        spec = buffer_spec(new, "new")

        def swap(stage: Stage) -> Stage:
            changes: dict[str, Any] = {each.name: spec for each in fields(stage) if getattr(stage, each.name) is old}
            return replace(stage, **changes) if changes else stage

        return self._of(rewrite(self._stage, swap))


def traverse(pipe: Pipe[Any]) -> Graph:
    """Give a pipe's plan as nested dicts, from the last stage to the sources: `{stage: {input: {...}, ...}}`.

    A stage that several others read is one node: the same key, with the same dict, wherever it appears.

    >>> fl.traverse(fl.items("ab").batch(2))
    {batch(2): {items(str): {}}}
    """
    root = stage_of("pipe", pipe)
    inputs: dict[Stage, Graph] = {}
    for stage in walk(root):
        inputs[stage] = {source: inputs[source] for source in stage.inputs}
    return {root: inputs[root]}
