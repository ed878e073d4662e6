"""Finding the functions that have changed. A state does not hold them, so they are tried on what they saw before."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from feedline.core.bitmaps import YES
from feedline.core.drops import saved_drops
from feedline.core.errors import StateError
from feedline.core.events import effects_into
from feedline.core.stage import Trait, counts_by_content
from feedline.core.traces import numbers_in
from feedline.run.changes.pairing import Pair, Saved
from feedline.run.changes.trials import Trials, can_read_twice


def shaped_by_functions(pair: Pair) -> bool:
    """Whether a stage's outputs, or their order, depend on what a function returns."""
    stage: Any = pair.stage
    weighs = getattr(stage, "by", None) or (pair.rewinds_by("holding") and stage.buffer.max_bytes)
    return bool(pair.is_filter or counts_by_content(stage) or weighs)


def find_changed_functions(top: Saved, trials: Trials) -> None:
    """Set `differs` on the stages of a lane that no longer do what they did."""
    if not can_read_twice(top.pair.stage):
        return
    for saved in top.walk():
        if saved.pair.is_filter and not saved.differs:
            saved.differs = not _filters_alike(saved, trials)
    if any(shaped_by_functions(saved.pair) for saved in top.walk()):
        _suspect_where_it_fails(top, trials)


def _filters_alike(saved: Saved, trials: Trials) -> bool:
    if not (flags := saved_drops(saved.mark)):
        return True
    position = saved.own_position
    at_mark = {"count": position["count"] - position["skip"], "skip": 0, "mark": saved.mark}
    # The log may reach past the consumer, to errors that have not been counted yet, and do not matter here.
    try:
        with effects_into([]), trials.opened(saved.as_it_ran(), saved.site, at_mark) as stream, suppress(Exception):
            stream.skip(len(flags) - flags.count(YES) + 1)
    except StateError:
        return False
    return True


def _suspect_where_it_fails(saved: Saved, trials: Trials) -> bool:
    """Restore a stage as it ran, and return whether that failed. If so, blame the earliest stages that fail."""
    try:
        with trials.opened(saved.as_it_ran(), saved.site, saved.position):
            return False
    except Exception as error:
        if not any([_suspect_where_it_fails(source, trials) for source in filter(None, saved.inputs)]):  # noqa: C419
            if not (suspects := list(_suspects(saved))):
                raise
            if not isinstance(error, StateError) and not saved.starts_afresh:
                raise
            _blame(suspects)
        # Its own check has not been passed, so a later function may have changed as well, or that of another input.
        if saved.own_position["skip"] or saved.pair.rewinds_by("holding") or saved.pair.rewinds_by("flatten"):
            _blame(_packs(saved))
        _blame([saved] if shaped_by_functions(saved.pair) else [])
        return True


def _suspects(failed: Saved) -> Iterator[Saved]:
    """The stages that can have sent a replay astray.

    One with a backlog has checked its own input as far as its mark. What it reads later shows only in checksums,
    and in the logs of filters, if they have any.
    """
    if shaped_by_functions(failed.pair):
        yield failed
    for saved in filter(None, failed.inputs):
        if not saved.pair.rewinds_by("holding"):
            yield from _suspects(saved)
        else:
            yield from [saved] * shaped_by_functions(saved.pair)
            yield from _packs(saved)
            yield from (each for each in saved.walk() if each.unchecked)


def _packs(top: Saved) -> list[Saved]:
    return [saved for saved in top.walk() if Trait.CHECKSUMS in saved.pair.stage.traits]


def _blame(suspects: Sequence[Saved]) -> None:
    for saved in suspects:
        saved.differs = True
        if saved.pair.old is not None and (not saved.pair.is_filter or saved_drops(saved.mark) is None):
            saved.unrepeatable = True


def share_suspicions(tops: Iterable[Saved]) -> None:
    """For a state without logs and checks, in which a changed function may pass unnoticed in one lane by chance."""
    everything = [saved for top in tops for saved in top.walk()]
    changed = {saved.pair for saved in everything if saved.differs and not saved.pair.differs}
    _blame([saved for saved in everything if saved.pair in changed])


def repeat_unchecked_cuts(saved: Saved) -> None:
    """A mark of format 1 does not say which tokens a cut sequence had, so it comes again whole in case they differ."""
    if not saved.pair.rewinds_by("holding"):
        for source in filter(None, saved.inputs):
            repeat_unchecked_cuts(source)
    elif saved.mark is not None and saved.mark.get("used") and "cut_check" not in saved.mark:
        saved.differs = True


def compare_lanes(splits: Sequence[Saved], trials: Trials) -> None:
    """For the same split in all lanes. What comes before it has to change in all of them or in none."""
    sources = sorted((split.inputs[0] for split in splits if split.inputs[0]), key=lambda each: each.position["count"])
    everything = [saved for source in sources for saved in source.walk()]
    changed = {saved.pair for saved in everything if saved.differs}
    lost = {saved.pair for saved in everything if saved.unrepeatable}
    for saved in everything:
        saved.differs, saved.unrepeatable = saved.pair in changed, saved.pair in lost
    suspects = [saved for saved in everything if shaped_by_functions(saved.pair)]
    if suspects and not changed and can_read_twice(sources[0].pair.stage) and not _one_stream(sources, trials):
        _blame(suspects)


def _one_stream(sources: Sequence[Saved], trials: Trials) -> bool:
    """Whether reading on from the lane that is least far leads through the places of the others."""
    try:
        with effects_into([]), trials.opened(sources[0].as_it_ran(), sources[0].site, sources[0].position) as stream:
            for count, saved in {saved.position["count"]: saved for saved in sources}.items():
                with trials.opened(saved.as_it_ran(), saved.site, saved.position) as own:
                    stream.skip(count - stream.count())
                    arrived = [each.skip(1) and numbers_in(each.trace()) for each in (stream, own)]
                if arrived[0] != arrived[1]:
                    return False
    except StateError:
        return False
    return True
