"""Rewriting a lane's position, so that the stages from the first change on start afresh and no record is lost.

It goes from the consumer towards the source. Each stage is told which of its outputs since its mark are *gone*, that
is, have reached the consumer. From those it works out which of its inputs are gone, by arithmetic or by running its old
self again, and takes a new mark that holds nothing. The first unchanged stage keeps its position, and leaves out what
is gone. Where outputs cannot be traced back, their inputs are not called gone, and come again.

Every stage goes on counting from the number of its outputs that are gone, so that `header` and the round robin over
lanes stay right.
"""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple, cast

from feedline.core.bitmaps import unpack_indices
from feedline.core.errors import StateError
from feedline.core.lineage import Groups, Order
from feedline.core.marks import encode
from feedline.core.remainder import LeftOut, leaves_out, leaving_out
from feedline.core.stage import ENDLESS, Stage, Trait
from feedline.core.stream import Stream
from feedline.run.changes.kinds import START, backlog_in, fresh_mark
from feedline.run.changes.pairing import Pair, Saved, in_next_pass
from feedline.run.changes.trials import Trials, can_read_twice


class _Step(NamedTuple):
    """An output of an old stage that is run again."""

    number: int
    output: Any
    stream: Stream

    @property
    def read(self) -> int:
        """How many inputs the stage had read when it gave the output."""
        return self.stream.ctx.streams[0].count()


class Rewinder:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self.repeats: Counter[str] = Counter()
        """By what they are, the most things that can come twice."""
        self.afresh: set[tuple[int, str]] = set()
        """The lanes and nodes of the stages that skip errors, and have started afresh."""
        self.consumed: dict[Saved, int] = {}
        self._splits: dict[Pair, list[tuple[Saved, set[int], dict[str, Any]]]] = defaultdict(list)

    def rewind(self, saved: Saved, gone: set[int]) -> Any:
        """The new position of a stage whose outputs `gone`, beyond its saved position, have reached the consumer."""
        position, stage = saved.position, saved.pair.stage
        if saved.pair.old is None:
            mark = self.rewind(_source(saved), gone)
            self._note_afresh(saved.site.lane, stage)
            return {"count": mark["count"], "skip": 0, "mark": fresh_mark(saved.pair.kind, mark)}
        consumed = self.consumed[saved] = position["count"] + len(gone)
        if not gone and not saved.starts_afresh:
            return position
        if not saved.starts_afresh:
            return _counting_from(position, consumed, gone)
        if leaves_out(position):
            position, gone = _under_remainder(position, gone)
        own_count = position["count"] + len(gone)
        self._note_afresh(saved.site.lane, saved.pair.old, stage)
        gone = gone | set(range(position["count"] - position["skip"], position["count"]))
        if saved.mark is None:
            self._repeat(saved, len(gone))
            return dict(START)
        mark = getattr(self, f"_{saved.pair.kind.rewinding}")(saved, gone)
        if saved.pair.new is None:
            return _counting_from(mark, consumed, set())
        return _counting_from({"count": own_count, "skip": 0, "mark": mark}, consumed, set())

    def _note_afresh(self, lane: int, *stages: Stage) -> None:
        self.afresh |= {(lane, stage.node) for stage in stages if Trait.SKIPS_ERRORS in stage.traits}

    def finish(self) -> None:
        """Rewind what comes before a split, once all lanes have said what is gone. They all get the same position."""
        for lanes in self._splits.values():
            by_progress = sorted(lanes, key=lambda lane: (lane[0].position["count"], max(lane[1], default=0)))
            sources = [source for source, _, _ in by_progress]
            start = sources[0].position["count"]
            gone = self._dealt(lanes, start).union(*(own for _, own, _ in lanes))
            # The later the position, the less has to be traced back, and the further its filters' logs reach.
            passed = start + _in_a_row_from(start, gone)
            first = [source for source in sources if source.position["count"] <= passed][-1]
            position = self.rewind(first, {index for index in gone if index >= first.position["count"]})
            for source, _, mark in lanes:
                mark.update(position)
                self.afresh |= {(source.site.lane, node) for lane, node in self.afresh if lane == first.site.lane}
                self._trials.journals[source.site.lane] = self._trials.journals.get(source.site.lane, {}) | {
                    each.pair.stage.node: entries
                    for each in first.walk()
                    if (entries := self._longest_journal(each.pair.stage.node))
                }

    def _dealt(self, lanes: list[tuple[Saved, set[int], dict[str, Any]]], start: int) -> set[int]:
        """The inputs of a split from `start` on that their lanes had passed before their marks."""
        step, gone = self._trials.lanes, set[int]()
        for source, _, mark in lanes:
            gone.update(range(start + (mark.pop("lane") - start) % step, source.position["count"], step))
        return gone

    def _longest_journal(self, node: str) -> list[list[Any]]:
        """The entries of all lanes in a journal from before the split. A lane's own may start later or end sooner."""
        entries = {repr(entry): entry for own in self._trials.journals.values() for entry in own.get(node, ())}
        return sorted(entries.values(), key=lambda entry: [part for part in entry if isinstance(part, int)])

    def _repeat(self, saved: Saved, n: int, what: str = "items of") -> None:
        if n > 0:
            self.repeats[f"{what} {(saved.pair.old or saved.pair.stage).label}"] += n

    # Reading

    def _steps(self, saved: Saved, gone: set[int], stage: Stage | None = None) -> Iterator[_Step]:
        """Run the old stage from its mark through the last output that is gone, or as far as that can be done."""
        if not gone or not _repeatable(saved):
            return
        stage, start, mark = saved.as_it_ran(stage), _start(saved), saved.mark
        if saved.pair.kind.windowed:
            start, mark = start - mark["given"], mark | {"given": 0}
        at_mark = {"count": start, "skip": 0, "mark": mark}
        with suppress(Exception), self._trials.opened(stage, saved.site, at_mark) as stream:
            for index, output in zip(range(start, max(gone) + 1), stream.items, strict=False):
                yield _Step(index, output, stream)

    def _within(self, saved: Saved, gone: set[int]) -> set[int]:
        """Those of the indices that a stage's outputs reach, for a stage that may have ended before them."""
        if not gone:
            return gone
        stage = saved.as_it_ran()
        end = stage.length(saved.site.share)
        # After an earlier change, a stage's count need not add up to its length.
        if end is None or (end != ENDLESS and (saved.pair.rewindable or leaves_out(saved.position))):
            end = saved.position["count"]
            if _repeatable(saved):
                with suppress(Exception), self._trials.opened(stage, saved.site, saved.position) as stream:
                    with suppress(Exception):
                        stream.skip(max(gone) + 1 - end)
                    end = stream.count()
        return {index for index in gone if index < end}

    # One method for each kind of stage. Each returns the stage's new mark.

    def _batch(self, saved: Saved, gone: set[int]) -> Any:
        source, size = _source(saved), saved.pair.old.n  # type: ignore[union-attr]
        first = source.position["count"] - _start(saved) * size
        inputs = {first + index * size + part for index in gone for part in range(size)}
        reached = self._within(source, inputs)
        self._repeat(saved, len(gone) - -(-len(reached) // size))
        return self.rewind(source, reached)

    def _header(self, saved: Saved, gone: set[int]) -> Any:
        return self.rewind(_source(saved), gone)

    def _skip(self, saved: Saved, gone: set[int]) -> Any:
        source = _source(saved)
        first = saved.pair.old.own(source.site.share)  # type: ignore[union-attr]
        skipped = set(range(source.position["count"], first)) if gone else set()
        return self.rewind(source, skipped | {first + index for index in gone})

    def _split(self, saved: Saved, gone: set[int]) -> Any:
        source, (lane, lanes) = _source(saved), saved.site.share
        first = source.position["count"] + (lane - source.position["count"]) % lanes
        mark = {"lane": lane}
        self._splits[saved.pair].append((source, {first + (index - _start(saved)) * lanes for index in gone}, mark))
        return mark

    def _dropping(self, saved: Saved, gone: set[int]) -> Any:
        """What the old stage dropped before an output that is gone is gone too."""
        source, inputs, traced = _source(saved), set[int](), 0
        passed = source.position["count"]
        for step in self._steps(saved, gone):
            inputs.update(range(passed, (passed := step.read) - (step.number not in gone)))
            traced += step.number in gone
        self._repeat(saved, len(gone) - traced)
        position = self.rewind(source, inputs)
        return position if saved.pair.new is None else fresh_mark(saved.pair.kind, position)

    def _flatten(self, saved: Saved, gone: set[int]) -> Any:
        """An input is gone when all its parts are. One more output than is gone shows where the last input ends."""
        source, parts = _source(saved), defaultdict[int, list[int]](list)
        beyond = max(gone, default=_start(saved) - 1) + 1
        for step in self._steps(saved, gone | {beyond}):
            parts[step.read - 1].append(step.number)
        first, given = source.position["count"], saved.mark["given"]
        passed = range(first, max(parts, default=first))
        inputs = {at for at in passed if gone.issuperset(parts[at])}
        self._repeat(saved, len(gone) - sum(len(parts[at]) for at in inputs) + given * (first not in inputs))
        return {"input": self.rewind(source, inputs), "given": 0, "earlier": saved.mark["earlier"] + given + len(gone)}

    def _holding(self, saved: Saved, gone: set[int]) -> Any:
        source, backlog, stage = _source(saved), backlog_in(saved.pair.kind, saved.mark), saved.pair.stage
        if "items" in backlog:
            if gone or source.starts_afresh:
                raise StateError(
                    f'{stage.label} at {stage.made_at} has checkpoint="items", so it cannot read its items again, and '
                    "the stages around it can change only between epochs.\nChange only its buffer, or later stages."
                )
            return saved.mark
        held = unpack_indices(backlog["held"], backlog["oldest"])
        inputs = set(range(source.position["count"], backlog["read"])).difference(held)
        inputs |= self._packed(saved, gone, held) if "used" in saved.mark else self._passed_on(saved, gone)
        mark = fresh_mark(saved.pair.kind, self.rewind(source, inputs))
        # Lanes that draw their buckets alike do so by the number of batches so far.
        return mark | {"given": self.consumed[saved]} if "given" in mark and not saved.pair.kind.windowed else mark

    def _passed_on(self, saved: Saved, gone: set[int]) -> set[int]:
        """For a stage that hands on the very items that it read, alone or in batches: which ones are gone."""
        if saved.pair.kind.windowed:  # Its whole window is held until the last batch has left.
            gone = gone | set(range(_start(saved) - saved.mark["given"], _start(saved)))
        inputs, traced = set[int](), 0
        for step in self._steps(saved, gone):
            if step.number in gone:
                entry = cast("Order | Groups", step.stream.lineage).entry_of(step.number)
                inputs.update([entry] if isinstance(entry, int) else entry)
                traced += 1
        self._repeat(saved, len(gone) - traced)
        return inputs

    def _packed(self, saved: Saved, gone: set[int], held: list[int]) -> set[int]:
        """The sequences whose rows are all gone. One with a part in a row that is not comes again whole."""
        waiting, read = set(held), saved.mark["backlog"]["read"]
        cut = set(held) if saved.mark["used"] else set[int]()
        in_gone, in_others, traced = set(cut), set[int](), 0
        for index, _, stream in self._steps(saved, gone):
            mark = encode(stream.position(), {})["mark"]
            backlog = mark["backlog"]
            before, waiting = (
                waiting.union(range(read, backlog["read"])),
                set(unpack_indices(backlog["held"], backlog["oldest"])),
            )
            read, cut = backlog["read"], set(waiting) if mark["used"] else set()
            (in_gone if index in gone else in_others).update(before - waiting, cut)
            traced += index in gone
        self._repeat(saved, len(gone) - traced)
        self._repeat(saved, len(in_gone & (in_others | cut)), "sequences cut by")
        return in_gone - in_others - cut

    def _in_a_row(self, saved: Saved, sources: Sequence[Saved | None], start: int, gone: set[int]) -> list[Any]:
        """The positions of inputs that are read one after the other, from the stage's output `start` on."""
        positions: list[Any] = []
        for source in sources:
            if source is None:
                positions.append(None)
                continue
            shift = source.position["count"] - start
            # An input's length is needed only if a later output is gone, and then it has been read to its end.
            span = self._within(source, set(range(start + shift, max(gone) + shift + 1))) if gone else set()
            own = {index for index in gone if index + shift in span}
            positions.append(self.rewind(source, {index + shift for index in own}))
            gone, start = gone - own, start + len(span)
            if gone and self._items_left(source, len(span) + 1) != len(span):
                self._repeat(saved, len(gone))
                gone = set()
        self._repeat(saved, len(gone))
        return positions

    def _items_left(self, saved: Saved, most: int) -> int:
        """How many more outputs a stage had. It is `most` if there were that many, or if nothing can tell."""
        if _repeatable(saved):
            with suppress(Exception), self._trials.opened(saved.as_it_ran(), saved.site, saved.position) as stream:
                return stream.skip(most)
        return most

    def _concat(self, saved: Saved, gone: set[int]) -> Any:
        return self._in_a_row(saved, saved.inputs, _start(saved), gone)

    def _cycle(self, saved: Saved, gone: set[int]) -> Any:
        """It goes on in the first pass that is not all gone. What is gone of the passes after that comes again."""
        source, start, passes = _source(saved), _start(saved), saved.mark["pass"]
        # Before a split, all lanes have to make the change in one pass.
        shared = any(each.pair.rewinds_by("split") and each.starts_afresh for each in source.walk())
        while not shared and (in_a_row := _in_a_row_from(start, gone)):
            left = self._items_left(source, in_a_row)
            if left == in_a_row or left == source.position["count"] == 0:
                break
            source, start, passes = in_next_pass(source, self._trials), start + left, passes + 1
            gone = {index for index in gone if index >= start}
        return saved.mark | {"pass": passes, "input": self._in_a_row(saved, [source], start, gone)[0]}

    def _mix(self, saved: Saved, gone: set[int]) -> Any:
        stage: Any = saved.pair.old
        mark, traced = copy.deepcopy(saved.mark), 0
        tallied = _tallied(saved)
        drawn = self._drawn(saved, gone, {name: items for name, (items, _) in tallied.items()})
        for name, source in zip(stage.names, saved.inputs, strict=True):
            if source is None:
                continue
            inputs = {source.position["count"] + index for index in drawn[name]}
            inputs = self._within(source, inputs) if stage.reopens else inputs
            own = mark["sources"].setdefault(name, {"passes": 0})
            own["input"], traced = self.rewind(source, inputs), traced + len(inputs)
            size = tallied.get(name, (0, 0))[1] if "total" in mark else len(inputs)
            if "items" in own:
                own["items"], own["size"] = own["items"] + len(inputs), own["size"] + size
                _tally_of(saved, mark, name).update(items=own["items"], size=own["size"])
            if "total" in mark:
                mark["total"] += size
                own.setdefault("owed", None)
        self._repeat(saved, len(gone) - traced)
        return mark | {"drawn": mark["drawn"] + traced}

    def _drawn(self, saved: Saved, gone: set[int], tallied: dict[str, int]) -> dict[str, set[int]]:
        """For each source of a mix, which of its items since the mark are gone, counted from 0.

        The first of them have been `tallied`. That holds even where a mix by size would now draw in another order.
        """
        stage: Any = saved.pair.old
        drawn = defaultdict(set, {name: set(range(items)) for name, items in tallied.items()})
        replayed, first = Counter[str](), _start(saved) + sum(tallied.values())
        later = {index for index in gone if index >= first}
        for index, (name, _), _ in self._steps(saved, later, replace(stage, tag=True)):
            if index == first and replayed != Counter(tallied):
                break
            if index in later:
                drawn[name].add(replayed[name])
            replayed[name] += 1
        return drawn


def _source(saved: Saved) -> Saved:
    assert saved.inputs[0] is not None
    return saved.inputs[0]


def _start(saved: Saved) -> int:
    """The index of a stage's first output after its mark."""
    position = saved.own_position
    return int(position["count"] - position["skip"])


def _in_a_row_from(start: int, gone: set[int]) -> int:
    """How many outputs are gone from `start` on, up to the first that is not."""
    return next(n for n in count() if start + n not in gone)


def _tally_of(saved: Saved, mark: Any, name: str) -> dict[str, Any]:
    scope = "".join(saved.pair.stage.node.rpartition("/")[:2])
    counts: dict[str, Any] = mark["tally"]["counts"][scope + name]
    return counts


def _tallied(saved: Saved) -> dict[str, tuple[int, float]]:
    """The items and the size that each source of a mix gave between its mark and its position, if the mark says so."""
    since = {}
    for name, own in saved.mark["sources"].items():
        if "items" in own:
            counts = _tally_of(saved, saved.mark, name)
            since[name] = counts["items"] - own["items"], counts["size"] - own["size"]
    return since


def _repeatable(saved: Saved) -> bool:
    return can_read_twice(saved.pair.stage) and not any(each.unrepeatable for each in saved.walk())


def _under_remainder(position: Any, gone: set[int]) -> tuple[Any, set[int]]:
    """From the outputs of a position that leaves items out, to those of the stage under it."""
    left_out = LeftOut.of(position)
    outputs = gone.union(range(left_out.start, position["count"]))
    return left_out.input, set(map(left_out.input_of, outputs)).union(left_out.gone)


def _counting_from(position: Any, start: int, gone: set[int]) -> Any:
    """A position that leaves out what is gone, and has the count that the stages after it expect."""
    while leaves_out(position):
        position, gone = _under_remainder(position, gone)
    if passed := _in_a_row_from(position["count"], gone):
        position = {"count": position["count"] + passed, "skip": position["skip"] + passed, "mark": position["mark"]}
    return leaving_out(position, {index for index in gone if index >= position["count"]}, start)
