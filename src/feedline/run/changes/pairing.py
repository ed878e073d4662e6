"""The old and the new plan of a lane side by side, with the place at which each stage was saved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from feedline.core.errors import StateError
from feedline.core.marks import encode
from feedline.core.remainder import LeftOut, leaves_out
from feedline.core.stage import Stage, Trait, rewrite, transparent
from feedline.run.added_files import Growing
from feedline.run.changes.comparing import AFRESH, Comparison, refuse_before
from feedline.run.changes.former_filter import FormerFilter
from feedline.run.changes.kinds import KINDS, Kind, input_positions, kind_of
from feedline.run.changes.trials import Site, Trials


@dataclass(eq=False)
class Pair:
    """A stage that has a position. `old` is `None` for a new filter, and `new` for one that is gone."""

    old: Stage | None
    new: Stage | None
    inputs: list[Pair]
    differs: bool = False
    grew: bool = False
    """It gives what it gave before, and then more. So it keeps its position, but a later stage may have seen it end."""

    @property
    def stage(self) -> Stage:
        stage = self.new or self.old
        assert stage is not None
        return stage

    @property
    def rewindable(self) -> bool:
        return kind_of(self.stage) is not None

    @property
    def kind(self) -> Kind:
        """Only for one that is `rewindable`."""
        return KINDS[self.stage.name]

    def rewinds_by(self, method: str) -> bool:
        return self.rewindable and self.kind.rewinding == method

    @property
    def is_filter(self) -> bool:
        """Whether it drops items by a function that a state knows only by its log."""
        return self.stage.name == "filter"

    def walk(self) -> Iterator[Pair]:
        yield self
        for pair in self.inputs:
            yield from pair.walk()


def with_position(stage: Stage) -> Stage:
    while transparent(stage):
        (stage,) = stage.inputs
    return stage


def pair_up(former: Stage, plan: Stage, found: Comparison) -> Pair:
    """Line up two plans that have been split and lowered. Raises `StateError` if no position can go from one to one."""
    old, new = with_position(former), with_position(plan)
    if new.node in found.new_filters:
        return Pair(None, new, [pair_up(old, new.inputs[0], found)], differs=True)
    if old.node in found.old_filters:
        return Pair(old, None, [pair_up(old.inputs[0], new, found)], differs=True)
    if type(old) is not type(new):
        what = "where the data is split into lanes" if "split" in (old.name, new.name) else "which stages use an index"
        raise StateError(
            f"{found.changes[0]} That changes {what}, near {new.label} at {new.made_at}, so it can be done only "
            f"between epochs. Small inputs are split later than large ones; explain() shows where.\n{AFRESH}"
        )
    sources = new.inputs
    if new.node in found.mixes:
        by_name = dict(zip(new.names, sources, strict=True))  # type: ignore[attr-defined]
        sources = tuple(by_name[name] for name in old.names)  # type: ignore[attr-defined]
    pair = Pair(old, new, [pair_up(*both, found) for both in zip(old.inputs[: len(sources)], sources, strict=False)])
    pair.differs = new.node in found.resized
    if isinstance(new, Growing):
        pair.inputs, pair.grew = pair.inputs[:1], new.node in found.listings
    for source in pair.inputs if Trait.REOPENS in new.traits else ():
        source.grew = False  # This stage goes on to its next pass on meeting the end, so it has not met it.
    for earlier in () if pair.rewindable else list(pair.walk())[1:]:
        if earlier.differs or earlier.grew:
            refuse_before(earlier.stage, new, f"Make the change after {new.label}, or wait for the epoch to end.")
    return pair


@dataclass(eq=False)
class Saved:
    """A pair in one lane."""

    pair: Pair
    site: Site
    position: Any
    """As the stage that reads this one saved it. It may leave items out, from an earlier change."""
    inputs: list[Saved | None] = field(default_factory=list)
    """`None` for one that had ended."""
    differs: bool = False
    """Its arguments or its function have changed."""
    unrepeatable: bool = False
    """Nothing can give its old outputs again."""

    @property
    def own_position(self) -> Any:
        return LeftOut.of(self.position).input if leaves_out(self.position) else self.position

    @property
    def mark(self) -> Any:
        return self.own_position["mark"]

    @property
    def unchecked(self) -> bool:
        """Whether its mark is of format 1, and lacks a filter's log or the checksum of `pack`.

        A state of a later format has such marks if it was merged from old ones, or saved before the lane had moved.
        """
        if self.pair.old is None or self.mark is None:
            return False
        if self.pair.is_filter:
            return not _has_log(self)
        return Trait.CHECKSUMS in self.pair.stage.traits and "rows" not in self.mark

    def walk(self) -> Iterator[Saved]:
        """Inputs first."""
        for saved in filter(None, self.inputs):
            yield from saved.walk()
        yield self

    @property
    def starts_afresh(self) -> bool:
        return any(saved.differs or (saved.pair.grew and saved is not self) for saved in self.walk())

    def as_it_ran(self, stage: Stage | None = None) -> Stage:
        """The old stage, or an input of it, with each changed filter played back from its log."""
        if stage is None and self.pair.old is None:
            assert self.inputs[0] is not None
            return self.inputs[0].as_it_ran()
        nodes = {each.pair.old.node for each in self.walk() if each.pair.old and each.differs and _has_log(each)}

        def played_back(each: Stage) -> Stage:
            return FormerFilter(each.inputs[0], node=each.node) if each.node in nodes else each

        return rewrite(stage or self.pair.old or self.pair.stage, played_back)


def _has_log(saved: Saved) -> bool:
    return saved.pair.is_filter and isinstance(saved.mark, dict) and "dropped" in saved.mark


def place(pair: Pair, site: Site, position: Any, trials: Trials) -> Saved:
    """Find the saved position of each stage in a lane."""
    saved = Saved(pair, site, position, differs=pair.differs)
    if pair.old is None:
        saved.inputs = [place(pair.inputs[0], site, position, trials)]
    elif pair.rewindable and saved.mark is not None:
        with trials.opened(pair.old, site, saved.own_position, restore=False) as stream:
            sites = iter([Site(site.lane, each.ctx.share, each.ctx.passes) for each in stream.ctx.streams])
        positions = input_positions(pair.old, saved.mark)
        saved.inputs = [
            at and place(source, next(sites), at, trials) for source, at in zip(pair.inputs, positions, strict=True)
        ]
        saved.unrepeatable = pair.new is None and pair.is_filter and not _has_log(saved)
    elif pair.rewindable:
        saved.differs = any(each.differs for each in pair.walk())
    return saved


def in_next_pass(saved: Saved, trials: Trials) -> Saved:
    """The input of a cycle at the start of the pass after its saved one, of which no filter has left a log."""
    *outer, own = saved.site.passes
    site = saved.site._replace(passes=(*outer, own + 1))
    with trials.opened(saved.as_it_ran(), site, None) as stream:
        later = place(saved.pair, site, encode(stream.position(), {}), trials)
    changed = {each.pair for each in saved.walk() if each.differs}
    lost = {each.pair for each in saved.walk() if each.unrepeatable}
    for each in later.walk():
        each.differs |= each.pair in changed
        old_filter = each.pair.old is not None and each.pair.is_filter
        each.unrepeatable |= each.pair in lost or (each.differs and old_filter)
    return later
