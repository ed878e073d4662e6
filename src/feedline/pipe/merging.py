"""The methods that make one pipe of several, and `mix`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, get_args, overload

from feedline.core import checks
from feedline.core.buffers import DEFAULT_BUFFER, BufferSize, buffer_spec
from feedline.core.stage import Stage
from feedline.pipe.base import PipeBase, T_co, pipe_of, stage_of
from feedline.pipe.weights import checked_weights
from feedline.stages.cycle import Cycle
from feedline.stages.maps import Map
from feedline.stages.merging.concat import Concat
from feedline.stages.merging.inputs import staggered
from feedline.stages.merging.join import Join, Merged
from feedline.stages.merging.mix import Mix, pass_length
from feedline.stages.merging.mux_longest import MuxLongest
from feedline.stages.merging.rounds import Mux, Zip, ZipLongest
from feedline.stages.merging.samplers import Stop
from feedline.stages.merging.schedule import Schedule

if TYPE_CHECKING:
    from feedline.pipe import Pipe

U = TypeVar("U")
V = TypeVar("V")
Weights: TypeAlias = Mapping[str, float] | Schedule


class Merging(PipeBase[T_co]):
    def _with(self, method: str, others: tuple[object, ...]) -> tuple[Stage, ...]:
        return self._stage, *(stage_of(f"Each argument of {method}", other) for other in others)

    def concat(self, *others: Pipe[U], stagger: bool = False) -> Pipe[T_co | U]:
        """Yield this pipe's items, and then those of each of `others`. If all are indexed, so is the result.

        `stagger=True` starts each input in another lane, which keeps the lanes level when there are many small ones.

        >>> list(fl.items("ab").concat(fl.items("c")))
        ['a', 'b', 'c']
        """
        sources = self._with("concat", others)
        return self._of(Concat(sources, offsets=staggered(sources) if stagger else ()))

    @overload
    def zip(self, other: Pipe[U], /) -> Pipe[tuple[T_co, U]]: ...
    @overload
    def zip(self, second: Pipe[U], third: Pipe[V], /) -> Pipe[tuple[T_co, U, V]]: ...
    @overload
    def zip(self, *others: Pipe[Any]) -> Pipe[tuple[Any, ...]]: ...
    def zip(self, *others: Pipe[Any]) -> Pipe[tuple[Any, ...]]:
        """Yield tuples of one item from each pipe, until the shortest ends. If all are indexed, so is the result.

        >>> list(fl.items("ab").zip(fl.items(range(5))))
        [('a', 0), ('b', 1)]
        """
        return self._of(Zip(self._with("zip", others)))

    def zip_longest(self, *others: Pipe[Any], fill_value: Any = None) -> Pipe[tuple[Any, ...]]:
        """Yield tuples of one item from each pipe, with `fill_value` for those that have ended, until all have.

        >>> list(fl.items("ab").zip_longest(fl.items([1]), fill_value=0))
        [('a', 1), ('b', 0)]
        """
        return self._of(ZipLongest(self._with("zip_longest", others), fill_value))

    def mux(self, *others: Pipe[U]) -> Pipe[T_co | U]:
        """Yield one item from each pipe in turn. It ends with the last round that all of them take part in.

        >>> list(fl.items("abc").mux(fl.items([1, 2])))
        ['a', 1, 'b', 2]
        """
        return self._of(Mux(self._with("mux", others)))

    def mux_longest(self, *others: Pipe[U], stagger: bool = False) -> Pipe[T_co | U]:
        """Yield one item from each pipe in turn, passing over those that have ended, until all have.

        `stagger` is as for `concat`.

        >>> list(fl.items("abc").mux_longest(fl.items([1])))
        ['a', 1, 'b', 'c']
        """
        sources = self._with("mux_longest", others)
        return self._of(MuxLongest(sources, offsets=staggered(sources) if stagger else ()))

    def zip_with_iter(
        self,
        ref: Pipe[U],
        key_fn: Callable[[T_co], Hashable],
        ref_key_fn: Callable[[U], Hashable] | None = None,
        keep_key: bool = False,
        buffer_size: BufferSize = DEFAULT_BUFFER,
        merge_fn: Callable[[T_co, U], Any] | None = None,
    ) -> Pipe[Any]:
        """Pair each item with the item of `ref` that has the same key, in this pipe's order.

        A key that `ref` lacks is a `DataError`, and so is one that comes twice on either side while it is waiting or
        is among the last `buffer_size` matched. `ref` may have keys to spare, but each takes up room in the buffer.

        >>> images, labels = fl.items(["a.jpg", "b.jpg"]), fl.items(["b.cls", "a.cls"])
        >>> list(images.zip_with_iter(labels, lambda name: name[0]))
        [('a.jpg', 'a.cls'), ('b.jpg', 'b.cls')]

        Args:
            ref_key_fn: Gives the keys of `ref`'s items. Defaults to `key_fn`.
            keep_key: Yield `(key, pair)`.
            buffer_size: How many items of `ref` may wait for their match. One more raises `BufferError`.
            merge_fn: Makes one item of the two, in place of the pair.
        """
        sources = self._stage, stage_of("ref", ref)
        checks.function("key_fn", key_fn)
        ref_key = key_fn if ref_key_fn is None else checks.function("ref_key_fn", ref_key_fn)
        join = Join(sources, key_fn, ref_key, bool(keep_key), buffer_spec(buffer_size))
        if merge_fn is None:
            return self._of(join)
        return self._of(Map(join, Merged(checks.function("merge_fn", merge_fn), bool(keep_key)), "merge_fn"))


# fmt: off
@overload
def mix(sources: Mapping[str, Pipe[U]], weights: Weights | None = ..., *, stop: Stop = ...,
        by: Callable[[U], float] | None = ..., stagger: bool = ...,
        tag: Literal[False] = ..., seed: int | None = ...) -> Pipe[U]: ...
@overload
def mix(sources: Mapping[str, Pipe[U]], weights: Weights | None = ..., *, stop: Stop = ...,
        by: Callable[[U], float] | None = ..., stagger: bool = ...,
        tag: Literal[True], seed: int | None = ...) -> Pipe[tuple[str, U]]: ...
# fmt: on
def mix(
    sources: Mapping[str, Pipe[U]],
    weights: Weights | None = None,
    *,
    by: Callable[[U], float] | None = None,
    stop: Stop = "all_exhausted",
    tag: bool = False,
    seed: int | None = None,
    stagger: bool = False,
) -> Pipe[Any]:
    """Take each item from one of several named pipes, by weight: at random, or with `by` in exact proportion.

    With `load_state_dict(state, allow_changes=True)` the weights may differ from the state's, and new sources may join.

    >>> mixed = fl.mix({"web": fl.items("abc"), "code": fl.items([1])}, {"web": 3, "code": 1}, tag=True)
    >>> sorted(mixed, key=lambda pair: pair[0])
    [('code', 1), ('web', 'a'), ('web', 'b'), ('web', 'c')]
    >>> "".join(fl.mix({"long": fl.items(["LLL"] * 2), "short": fl.items("s" * 6)}, by=len))
    'LLLsssLLLsss'

    Args:
        weights: One for each source, or a `schedule` of them; equal by default. A source with weight 0 is not read, and
            no stop rule waits for it.
        by: Gives an item's size, such as `len` for its tokens. The weights are then shares of that and not of the
            items, and each lane stays within about one item of them. `len` of a dict is that of its `input_ids` or
            `tokens`.
        stop: `"all_exhausted"` gives each record once, and goes on with the sources that are left.
            `"first_exhausted"` ends when a source that is drawn has nothing left. `"cycle_until_all_exhausted"` starts
            sources again until each has come to its end once, and `"never"` does so for ever.
        tag: Yield `(name, item)`.
        seed: Takes the place of the loader's seed.
        stagger: Start each source in another lane, which keeps the lanes level when there are many small ones.
    """
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) and name for name in sources):
        raise TypeError("sources must be a dict of pipes by name, such as {'web': web, 'code': code}.")
    if not sources:
        raise ValueError("mix needs at least one source.")
    # In the order of their names, so that the order of a config file's entries does not shape the stream.
    names = tuple(sorted(sources))
    weights = dict.fromkeys(names, 1) if weights is None else weights
    scheduled = isinstance(weights, Schedule)
    weights = weights.by_source() if isinstance(weights, Schedule) else weights
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict with a number for each of {list(names)}, not {weights!r}.")
    if set(weights) != set(names):
        raise ValueError(f"weights names {sorted(weights, key=str)}, and the sources are {list(names)}.")
    in_order = {name: weights[name] for name in names}
    values = tuple(in_order.values()) if scheduled else checked_weights(in_order)
    checks.one_of("stop", stop, get_args(Stop))
    stages = tuple(stage_of(f"sources[{name!r}]", sources[name]) for name in names)
    lengths, offsets = tuple(map(pass_length, stages)), staggered(stages) if stagger else ()
    by = None if by is None else checks.function("by", by)
    seed = None if seed is None else checks.integer("seed", seed)
    no_source_ends = stop == "never" and all(lengths) and all(stage.indexed for stage in stages)
    if stop == "never":
        stages = tuple(map(Cycle, stages))
    return pipe_of(Mix(stages, names, values, stop, bool(tag), seed, by, lengths, no_source_ends, offsets=offsets))
