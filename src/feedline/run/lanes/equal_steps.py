"""Ending an epoch after the same number of steps on every rank."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from feedline.core import seeds
from feedline.core.buffers import BufferSpec
from feedline.core.context import Context
from feedline.core.errors import DataError, FeedlineError
from feedline.core.marks import Position
from feedline.core.stage import ENDLESS, WHOLE, Length, Share, Stage, Trait, Unary, walk
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Trace
from feedline.run.lanes.padding import Padding
from feedline.run.lanes.round_robin import ABSENT, LaneRoundRobin, lane_counts
from feedline.run.ranks.agreement import DEFAULT_LOOKAHEAD, DEFAULT_TIMEOUT, Agreement, Peers, Rule, Survey
from feedline.run.ranks.channel import NEVER
from feedline.run.ranks.place import find_transport
from feedline.stages.slicing import Skip

_COUNTED_ROUNDS = 16
"""How far past the end a rank reads to tell how much is left out."""


@dataclass(frozen=True, eq=False, repr=False)
class EqualSteps(Unary):
    """Stops `LaneRoundRobin` at the end of the epoch, and with `pad` fills its empty slots."""

    pad: bool
    group: Any = None
    timeout: float | None = None
    lookahead: BufferSpec = DEFAULT_LOOKAHEAD

    name = "uneven"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    @property
    def label(self) -> str:
        return f'uneven="{"pad" if self.pad else "drop"}"'

    @property
    def round_robin(self) -> LaneRoundRobin:
        stage: Stage = self.source
        while not isinstance(stage, LaneRoundRobin):
            (stage,) = stage.inputs
        return stage

    @property
    def rule(self) -> Rule:
        return Rule(self.round_robin.lanes, self.round_robin.world_size, self.pad)

    def extremes(self) -> tuple[float, float] | None:
        """The lengths of the shortest and the longest lane, if they are known."""
        round_robin = self.round_robin
        # Dealing in turn never favours a later lane, unless `skip` takes more from the earlier ones.
        skips = round_robin.lengths is not None or any(isinstance(stage, Skip) for stage in walk(round_robin.source))
        lengths = [
            round_robin.lane_length(lane)
            for lane in (range(round_robin.lanes) if skips else (0, round_robin.lanes - 1))
        ]
        known = [length for length in lengths if length is not None]
        return (min(known), max(known)) if len(known) == len(lengths) else None

    def length(self, share: Share) -> Length:
        if (extremes := self.extremes()) is None or extremes[self.pad] == ENDLESS:
            return None if extremes is None else ENDLESS
        return self.rule.steps(0, self.rule.stop_after(int(extremes[self.pad])))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        epoch = _Epoch(self, ctx, ctx.open(self.source, mark))
        return Cursor(epoch.items(), epoch.position, epoch.skip, epoch.trace)


def steps_left(root: Stage, position: dict[str, Any] | None) -> Length:
    """How many items a rank's plan gives from a saved position to the end of the epoch.

    After a change of world size in mid-step, this may be one more than the length less the position's count.
    """
    length = root.length(WHOLE)
    if position is None or length is None or length == ENDLESS:
        return length
    for stage in walk(root):
        if isinstance(stage, EqualSteps) and (extremes := stage.extremes()) is not None:
            stop = stage.rule.stop_after(int(extremes[stage.pad]))
            return stage.rule.steps(position["mark"]["turn"] - stage.round_robin.rank, stop)
    return length - int(position["count"])


class _Counted:
    """The steps of an epoch whose length every rank can work out for itself."""

    def __init__(self, stream: Stream, round_robin: LaneRoundRobin, rule: Rule, rounds: float) -> None:
        self._input, self._round_robin, self._rule = stream, round_robin, rule
        self.position, self.trace = stream.position, stream.trace
        self.at: int = stream.position().mark["turn"] - round_robin.rank
        self._stop = NEVER
        if rounds != ENDLESS:
            self._stop = rule.stop_after(int(rounds))

    def items(self) -> Iterator[Any]:
        items, stride = self._input.items, self._rule.world_size
        while self.at < self._stop:
            self.at += stride
            if (item := next(items)) is ABSENT:
                self.check_lengths()
            yield item
            del item

    def skip(self, n: int) -> int:
        done = self._input.skip(min(n, self._rule.steps(self.at, self._stop)))
        self.at += done * self._rule.world_size
        self.check_lengths()
        return done

    def finish(self, longest: float) -> None:
        """Run the lanes to their ends, to be sure that none holds more than it promised."""
        if longest != ENDLESS:
            self._input.skip(self._rule.steps(self.at, (int(longest) + 1) * self._rule.lanes))
            self.check_lengths()

    def check_lengths(self) -> None:
        position, round_robin = self._input.position(), self._round_robin
        for lane, count in lane_counts(position).items():
            promised = round_robin.lane_length(lane) or 0
            if min(promised, round_robin.slots.due(position.mark["turn"], lane)) <= count <= promised:
                continue
            name = f"Lane {lane} of {round_robin.lanes}"
            if promised == ENDLESS:
                raise DataError(
                    f"{name} ended after {count:,} items, though the pipe is endless: a pass of "
                    "its cycle() had nothing for this lane.\nUse fewer lanes, or put sharding_filter() after cycle()."
                )
            raise DataError(
                f"{name} gave {'at least ' * (count > promised)}{count:,} items, and its length "
                f"is {promised:,}.\nKeep the data unchanged during an epoch, and make any len_fn exact."
            )


class _Epoch:
    def __init__(self, stage: EqualSteps, ctx: Context, stream: Stream) -> None:
        self._stage, self._ctx, self._input = stage, ctx, stream
        self._round_robin, self._rule = stage.round_robin, stage.rule
        self._steps: _Counted | Agreement | None = None

    def position(self) -> Position:
        return (self._steps or self._input).position()

    def trace(self) -> Trace:
        return (self._steps or self._input).trace()

    def skip(self, n: int) -> int:
        return self._begin().skip(n)

    def _begin(self) -> _Counted | Agreement:
        if self._steps is None:
            if (extremes := self._stage.extremes()) is not None:
                self._steps = _Counted(self._input, self._round_robin, self._rule, extremes[self._rule.pad])
            else:
                self._steps = Agreement(self._input, self._rule, self._survey, self._peers())
                self._ctx.on_interrupt(self._steps.interrupt)
                self._ctx.on_close(self._steps.close)
        return self._steps

    def _survey(self, position: Position) -> Survey:
        turn, counts = position.mark["turn"], lane_counts(position)
        slots = self._round_robin.slots
        gaps = [count * slots.lanes + lane for lane, count in counts.items() if count < slots.due(turn, lane)]
        return Survey(turn - self._round_robin.rank, min(gaps, default=NEVER), max(counts.values()))

    def _peers(self) -> Peers | None:
        stage, rule, run = self._stage, self._rule, self._ctx.run
        if rule.world_size == 1:
            return None
        transport = find_transport(stage.group)
        if transport is None or transport.size != rule.world_size:
            found = "there is no process group" if transport is None else f"torch.distributed has {transport.size}"
            raise FeedlineError(
                f"This pipe's length is not known, so with {stage.label} its {rule.world_size} ranks have to agree on "
                f"where the epoch ends, but {found}.\n"
                "Call torch.distributed.init_process_group() before reading, and pass group= if only some processes "
                'are data-parallel peers. Ranks that need not stay in step can pass uneven="keep".'
            )
        start = self._survey(self._input.position()).read
        standpoint = seeds.key(run.seed, run.epoch, rule.lanes, rule.pad, start) % NEVER
        alone = "For work on one rank alone, such as validation on rank 0, pass world_size=1 to its Loader."
        return Peers(transport, stage.timeout or run.timeout or DEFAULT_TIMEOUT, stage.lookahead, alone, standpoint)

    def items(self) -> Iterator[Any]:
        steps = self._begin()
        yield from self._padded(steps) if self._rule.pad else steps.items()
        left_out: float = 0
        if isinstance(steps, _Counted):
            shortest, longest = self._stage.extremes() or (0, 0)
            left_out = 0 if self._rule.pad else self._left_of_known(steps.at, shortest, longest)
            steps.finish(longest)
        elif not self._rule.pad:
            left_out = steps.total(self._count_rest(steps))
        self._warn(steps.at, left_out, exact=isinstance(steps, _Counted))

    def _padded(self, steps: _Counted | Agreement) -> Iterator[tuple[Any, bool]]:
        padding = Padding(self._ctx, self._round_robin)
        for item in steps.items():
            if item is ABSENT:
                yield padding.fill(steps.position()), True
            else:
                yield item, False
            del item

    def _left_of_known(self, at: int, shortest: float, longest: float) -> float:
        lanes = self._rule.lanes
        if at and at % lanes == 0 and longest - shortest <= 1:
            return 0  # Less than a round, and adding it up would take a look at every lane.
        return sum(self._round_robin.lane_length(lane) or 0 for lane in range(lanes)) - at

    def _count_rest(self, steps: Agreement) -> int:
        """The items that this rank leaves, counted only until they are enough for a warning."""
        lanes, found = self._rule.lanes, 0
        own = -(-lanes // self._rule.world_size)
        rest = steps.rest()
        for _ in range(min(self._rule.usual_loss + 1, _COUNTED_ROUNDS)):
            found += (more := sum(item is not ABSENT for item in islice(rest, own)))
            if not more or found > self._rule.usual_loss:
                break
        return found

    def _warn(self, at: int, left_out: float, *, exact: bool) -> None:
        lanes, world_size = self._rule.lanes, self._rule.world_size
        advice = 'Pass uneven="pad" or "keep" to get them all.'
        if left_out > self._rule.usual_loss or (left_out and not at):
            why = f"the {lanes:,} lanes have different lengths"
            advice += " If a mix or concat has many small inputs, pass it stagger=True."
        elif left_out and at % lanes and lanes % world_size == 0:
            why = f"it was resumed in the middle of a round, so its last step is not enough for {world_size:,} ranks"
        else:
            return
        warnings.warn(
            f'uneven="drop" left {"" if exact else "at least "}{left_out:,} items out of epoch {self._ctx.run.epoch}, '
            f"because {why}. {advice}",
            stacklevel=4,
        )
