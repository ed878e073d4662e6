"""The methods that order, cut and repeat a stream."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Literal
from weakref import WeakKeyDictionary

from feedline.core import checks
from feedline.core.buffers import DEFAULT_BUFFER, UNBOUNDED_BUFFER, BufferSize, buffer_spec
from feedline.core.stage import ENDLESS, WHOLE, Stage
from feedline.io.indexing.block_shuffle import block_shuffle
from feedline.pipe.base import PipeBase, T_co
from feedline.stages.cycle import Cycle
from feedline.stages.prefetch import Prefetch
from feedline.stages.sharding import ShardingFilter
from feedline.stages.shuffle import Permute, Shuffle
from feedline.stages.slicing import Header, Skip

if TYPE_CHECKING:
    from feedline.pipe import Pipe

_cuts: WeakKeyDictionary[Stage, set[str]] = WeakKeyDictionary()
"""For each shuffle, which of `header` and `skip` have been called on it."""


class Ordering(PipeBase[T_co]):
    def shuffle(
        self,
        buffer_size: BufferSize = DEFAULT_BUFFER,
        *,
        seed: int | None = None,
        checkpoint: Literal["positions", "items"] = "positions",
        blocks: int | None = None,
        reshuffle: bool = True,
    ) -> Pipe[T_co]:
        """Yield the items in a random order, which is another in each epoch and each pass of a `cycle`.

        With no `buffer_size`, an indexed pipe is permuted as a whole. Otherwise items pass through a sliding buffer.

        >>> list(fl.items(range(5)).shuffle())
        [4, 0, 3, 1, 2]

        Args:
            seed: Takes the place of the loader's seed. Shuffles of one length with the same seed move items alike.
            checkpoint: With `"positions"` a resume fills the buffer again by re-reading about four times its length.
                With `"items"` the state holds the buffer, which serves an input that cannot repeat itself.
            blocks: For an indexed reader: permute its blocks (row groups, Arrow batches, or else files), and then the
                records within each window of this many blocks. So each block is read once, and only a window is held.
            reshuffle: With `False` the order depends on `seed` alone, so it is the same in every epoch and for every
                loader. `header` and `skip` after it then cut the data into two parts that never overlap.
        """
        spec = buffer_spec(buffer_size)
        seed = None if seed is None else checks.integer("seed", seed)
        checks.one_of("checkpoint", checkpoint, ("positions", "items"))
        if blocks is not None:
            if buffer_size is not DEFAULT_BUFFER or checkpoint != "positions":
                raise ValueError("shuffle(blocks=) has no buffer.\nLeave out buffer_size and checkpoint.")
            if not reshuffle:
                raise ValueError("shuffle(blocks=) has another order in each epoch.\nLeave out blocks or reshuffle.")
            return self._of(block_shuffle(self._stage, seed, checks.positive("blocks", blocks)))
        if self._stage.indexed and (buffer_size is DEFAULT_BUFFER or spec == UNBOUNDED_BUFFER):
            return self._of(Permute(self._stage, seed, reshuffles=bool(reshuffle)))
        if buffer_size is DEFAULT_BUFFER:
            _warn_of_lost_index(self._stage)
        if spec == UNBOUNDED_BUFFER and self._stage.length(WHOLE) == ENDLESS:
            raise ValueError(
                "shuffle(buffer_size=None) would read this endless pipe until memory runs out.\n"
                "Shuffle before cycle(), or pass a buffer_size."
            )
        return self._of(Shuffle(self._stage, seed, spec, checkpoint, reshuffles=bool(reshuffle)))

    def header(self, n: int) -> Pipe[T_co]:
        """Yield the first `n` items, and read no further.

        >>> list(fl.items("abcd").header(2))
        ['a', 'b']
        """
        return self._of(_checked_cut(Header(self._stage, checks.non_negative("n", n))))

    def skip(self, n: int) -> Pipe[T_co]:
        """Leave out the first `n` items. One-to-one maps are not run for them.

        >>> list(fl.items("abcd").skip(3))
        ['d']
        """
        return self._of(_checked_cut(Skip(self._stage, checks.non_negative("n", n))))

    def cycle(self, count: int | None = None) -> Pipe[T_co]:
        """Repeat the pipe `count` times, or for ever, with fresh random numbers each time. An empty pass ends it.

        >>> list(fl.items("ab").cycle().header(5))
        ['a', 'b', 'a', 'b', 'a']
        """
        return self._of(Cycle(self._stage, None if count is None else checks.non_negative("count", count)))

    def sharding_filter(self) -> Pipe[T_co]:
        """Split into lanes here: every lane runs what comes before, and keeps item `k` if `k % lanes` is its number.

        >>> pipe = fl.items(range(4)).sharding_filter().batch(2)
        >>> list(fl.Loader(pipe, lanes=2))
        [[0, 2], [1, 3]]
        """
        return self._of(ShardingFilter(self._stage))

    def prefetch(self, depth: BufferSize = 10) -> Pipe[T_co]:
        """Read up to `depth` items ahead on a thread. A `BufferSpec` bounds it in bytes.

        >>> list(fl.items("abc").prefetch(2))
        ['a', 'b', 'c']
        """
        return self._of(Prefetch(self._stage, buffer_spec(depth, "depth")))


def _checked_cut(cut: Header | Skip) -> Stage:
    """Warn of what looks like a split into training and validation data, made where the order changes each epoch.

    Either cut alone has its uses, such as a fresh sample in each epoch. It looks like a split if one shuffle gets both,
    or if a shuffle with a `seed`, which reads as a fixed order, gets the `skip`.
    """
    stage = cut.source
    while len(stage.inputs) == 1 and not isinstance(stage, Header | Skip | Cycle):
        if isinstance(stage, Permute | Shuffle) and stage.reshuffles and cut.n:
            cuts = _cuts.setdefault(stage, set())
            cuts.add(cut.name)
            if len(cuts) == 2 or (cut.name == "skip" and stage.seed is not None):
                warnings.warn(
                    f"{cut.label} cuts by position after the shuffle at {stage.made_at}, which has another order in "
                    "each epoch, even with a seed. So header() and skip() do not keep two parts of the data apart. "
                    "Use random_split() for that, or shuffle(reshuffle=False).",
                    stacklevel=3,
                )
                break
        (stage,) = stage.inputs
    return cut


def _warn_of_lost_index(stage: Stage) -> None:
    loser = stage
    while len(stage.inputs) == 1 and not isinstance(stage, Permute | Shuffle):
        if not stage.indexed:
            loser = stage
        stage = stage.inputs[0]
    length = stage.length(WHOLE) if stage.indexed and not stage.inputs else None
    if length is not None and length > (DEFAULT_BUFFER.buffer_size or 0):
        warnings.warn(
            f"shuffle() can only slide a buffer of {DEFAULT_BUFFER.buffer_size:,} over these {length:,} items, because "
            f"{loser.label} loses their index. Shuffle before it, or pass buffer_size to keep the sliding buffer.",
            stacklevel=3,
        )
