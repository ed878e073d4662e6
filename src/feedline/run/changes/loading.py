"""Turning a state of the old plan into one of the new plan."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from feedline.core.errors import StateError
from feedline.core.input_checks import hides_input
from feedline.core.journals import Journals, belongs_to
from feedline.core.stage import Stage, walk
from feedline.core.stream import Stream
from feedline.core.terminal import log
from feedline.run.added_files import Growing
from feedline.run.changes.comparing import Comparison, refuse_before
from feedline.run.changes.detecting import (
    compare_lanes,
    find_changed_functions,
    repeat_unchecked_cuts,
    shaped_by_functions,
    share_suspicions,
)
from feedline.run.changes.kinds import is_optional
from feedline.run.changes.lengths import lane_lengths
from feedline.run.changes.pairing import Pair, Saved, pair_up, place
from feedline.run.changes.rewinding import Rewinder
from feedline.run.changes.trials import Trials
from feedline.run.compile import lower
from feedline.run.lanes import Layout
from feedline.run.lanes.round_robin import ENDED
from feedline.run.ranks.channel import NEVER
from feedline.run.state import journals_of
from feedline.run.state_format import State
from feedline.stages.merging.mix import Mix
from feedline.stages.merging.weight_changes import AFTER_ALL_DRAWS, shared_change

_MERGE_FIRST = "Join the states of all ranks with feedline.merge_states(), and load that one on every rank."
_MOST_RECORDED = 300
"""The characters of one change that a state keeps."""


def changed_state(state: State, named: Stage, found: Comparison, layout: Layout) -> State:
    """The state from which the new plan goes on. It may read data, and changes neither argument.

    `state` is as it was saved, by one rank or merged. The result is right for the lanes that `layout` will take of it.
    """
    if state["position"] is None:
        return _recorded(state, found.changes, {}, 0)
    trials = Trials(state["seed"], state["epoch"], layout.lanes, journals_of(state))
    try:
        return _Change(copy.deepcopy(state), named, found, layout, trials).made()
    finally:
        trials.resources.close()


def _recorded(state: State, changes: Sequence[str], repeats: dict[str, int], at: int) -> State:
    if not changes:
        return state
    most = ", ".join(f"{count:,} {what}" for what, count in repeats.items())
    outcome = f"At most these can come twice: {most}." if repeats else "No record comes twice."
    log.warning(
        "Going on with changes after item %s of epoch %s. %s", f"{at:,}", state["epoch"], " ".join([*changes, outcome])
    )
    entry = {
        "epoch": state["epoch"],
        "at": at,
        "changed": [each[:_MOST_RECORDED] for each in changes],
        "repeats": repeats,
    }
    return state | {"changes": [*state.get("changes", ()), entry]}


class _Change:
    def __init__(self, state: State, named: Stage, found: Comparison, layout: Layout, trials: Trials) -> None:
        self._state, self._named, self._found, self._layout, self._trials = state, named, found, layout, trials
        saved, position = state["layout"], state["position"]
        self._whole = saved["world_size"] == 1
        self._positions: dict[str, Any] = position["mark"]["lanes"] if "uneven" in saved else {"0": position}
        self._slot: int = position["mark"]["turn"] - saved["rank"] if "uneven" in saved else position["count"]
        """The first slot of the next step."""
        before = saved.get("added_files", {})
        self._added = copy.deepcopy(before)
        for node, (old, new) in found.listings.items():
            before = {node: {"sizes": [old], "passes": []}} | before
            history = self._added.setdefault(node, {"sizes": [old], "passes": []})
            history["sizes"].append(new)
            history["passes"].append([NEVER])  # Until it is known how far the lanes are.
        self._former = lower(replace(layout, added_files=before).lane_plan(found.former))
        self._plan = self._new_plan()
        self._pair = pair_up(self._former, self._plan, found)

    def _new_plan(self) -> Stage:
        return lower(replace(self._layout, added_files=self._added).lane_plan(self._named))

    def made(self) -> State:
        found, trials = self._found, self._trials
        for own in trials.journals.values():
            own |= _renamed(own, found.renamed)
        shared_mixes = found.mixes & _before_split(self._plan) if self._layout.lanes > 1 else set()
        cycled = {each.node for each in walk(self._plan) if isinstance(each, Growing) and each.cycled}
        cycled &= set(found.listings)
        # Where lanes have to agree on the moment of a change, every rank works it out from all of them.
        together = bool(shared_mixes or cycled) or any(
            pair.rewinds_by("split")
            and any(each.differs or each.grew or shaped_by_functions(each) for each in pair.walk())
            for pair in self._pair.walk()
        )
        if (shared_mixes or cycled) and not self._whole:
            raise StateError(f"{found.changes[0]} All lanes have to make this change at one place.\n{_MERGE_FIRST}")
        own_lanes = self._layout.slots.lanes_of(self._slot + self._layout.rank)
        tops = {
            int(lane): place(self._pair, trials.top_of(int(lane)), position, trials)
            for lane, position in self._positions.items()
            if position not in (None, ENDED) and (together or int(lane) in own_lanes)
        }
        for top in tops.values():
            find_changed_functions(top, trials)
        if self._state["feedline"] == 1 or any(saved.unchecked for top in tops.values() for saved in top.walk()):
            share_suspicions(tops.values())
            _warn_of_unchecked(tops.values())
        self._align_splits(tops)
        _warn_of_hidden_inputs(self._named)
        suspects = (saved for top in tops.values() for saved in top.walk() if saved.differs and not saved.pair.differs)
        changes = [*found.changes, *dict.fromkeys(_other_function(saved.pair.stage) for saved in suspects)]
        # New weights alone go on as they did in the release that wrote such marks.
        for top in tops.values() if len(changes) > len(found.mixes) else ():
            repeat_unchecked_cuts(top)
        self._refuse_where_lanes_are_uneven(tops)

        rewinder = Rewinder(trials)
        self._positions |= {str(lane): rewinder.rewind(top, set()) for lane, top in tops.items()}
        rewinder.finish()
        self._drop_old_skips(rewinder)
        changes += self._fix_moments(shared_mixes, cycled)

        layout = self._state["layout"] | ({"added_files": self._added} if self._added else {})
        if found.resized or found.listings or found.new_filters or found.old_filters:
            old, plan = layout.pop("lengths", None), self._new_plan()
            if (lengths := lane_lengths(self._pair, plan, self._layout, self._slot, old, rewinder, tops)) is not None:
                layout["lengths"] = lengths
        state = self._state | {"layout": layout, "journals": {str(lane): own for lane, own in trials.journals.items()}}
        if "uneven" not in layout:
            state["position"] = self._positions["0"]
        return _recorded(state, changes, dict(rewinder.repeats), self._slot)

    def _align_splits(self, tops: dict[int, Saved]) -> None:
        splits: dict[Pair, list[Saved]] = defaultdict(list)
        for top in tops.values():
            for saved in top.walk():
                if saved.pair.rewinds_by("split") and saved.inputs:
                    splits[saved.pair].append(saved)
        for pair, lanes in splits.items():
            if len(lanes) == self._layout.lanes and len({split.site.passes for split in lanes}) == 1:
                compare_lanes(lanes, self._trials)
            elif changed := [each for split in lanes for each in split.walk() if each.differs or each.pair.grew]:
                stage = changed[0].pair.stage
                if not self._whole:
                    raise StateError(f"{stage.label} at {stage.made_at} has changed, before the split.\n{_MERGE_FIRST}")
                refuse_before(stage, pair.stage, "Not all lanes are in the same pass of it. Try a later checkpoint.")

    def _refuse_where_lanes_are_uneven(self, tops: dict[int, Saved]) -> None:
        saved, slots = self._state["layout"], self._layout.slots
        if any(top.starts_afresh for top in tops.values()):
            if saved["lanes"] % saved["world_size"]:
                raise StateError(f"The ranks that saved this state shared their lanes.\n{_MERGE_FIRST}")
            if "uneven" in saved and "taken" in self._state["position"]["mark"]:
                raise StateError(
                    'Ranks that shared their lanes were saved out of step, with uneven="keep", so the plan can change '
                    "only between epochs.\nLoad the state into the plan as it was."
                )
        if any(pair.grew for pair in self._pair.walk()):
            for lane, position in self._positions.items():
                if position == ENDED or (position and position["count"] < slots.before(self._slot, int(lane))):
                    raise StateError(
                        f"{self._found.changes[0]} Lane {lane} has come to the end of this epoch, and cannot take its "
                        "part of the new files.\nFinish the epoch with the old files."
                    )

    def _drop_old_skips(self, rewinder: Rewinder) -> None:
        """A stage that starts afresh numbers its inputs anew, so the old numbers would name the wrong ones."""
        for lane, own in self._trials.journals.items():
            nodes = [node for at, node in rewinder.afresh if at == lane]
            for name in [
                name for name in own if name.startswith("former ") or any(belongs_to(name, node) for node in nodes)
            ]:
                del own[name]

    def _fix_moments(self, mixes: set[str], cycled: set[str]) -> list[str]:
        """Restore every lane, and make the changes that all lanes share where the furthest of them then stands.

        It returns a sentence for each change that has to wait.
        """
        trials = self._trials
        passes: dict[str, list[int]] = {node: [trials.epoch] for node in self._found.listings}
        restored: Journals = {}

        def observe(stream: Stream) -> None:
            if isinstance(stage := stream.ctx.stage, Growing) and stage.node in cycled:
                passes[stage.node] = max(passes[stage.node], list(stream.ctx.passes))

        for lane, position in self._positions.items() if mixes or cycled else ():
            if position not in (None, ENDED):
                with trials.opened(self._plan, trials.top_of(int(lane)), position, observe) as stream:
                    restored[int(lane)] = stream.ctx.run.journals[int(lane)]
        begun = {lane: own for lane, own in trials.journals.items() if self._positions.get(str(lane)) is not None}
        changing = (stage for stage in walk(self._plan) if isinstance(stage, Mix) and stage.node in mixes)
        entries = {mix.node: shared_change(mix.node, mix.weights_by_name, begun, restored) for mix in changing}
        entries = {node: journal for node, journal in entries.items() if journal}
        for lane in self._positions:
            trials.journals[int(lane)] = trials.journals.get(int(lane), {}) | copy.deepcopy(entries)
        for node, joined in passes.items():
            *earlier, _ = self._added[node]["passes"]
            self._added[node]["passes"][-1] = max([joined, *earlier])
        waiting = (node for node, journal in entries.items() if journal[-1][-2] == AFTER_ALL_DRAWS)
        return [f"A lane is done with this pass of {node}, so its change waits for the next." for node in waiting]


def _warn_of_unchecked(tops: Iterable[Saved]) -> None:
    """For a state of format 1, in which a function that seems unchanged may have changed all the same."""
    seeming = [saved for top in tops for saved in top.walk() if shaped_by_functions(saved.pair) and not saved.differs]
    if labels := ", ".join(dict.fromkeys(saved.pair.stage.label for saved in seeming)):
        log.warning(
            "This position was saved in format 1, which cannot always show a changed filter or tokenizer. It goes on "
            "as if %s did what it did before. If that is not so, records can be lost: first resume the old pipeline, "
            "take one step from each lane, and save again.",
            labels,
        )


def _warn_of_hidden_inputs(named: Stage) -> None:
    def calls_functions(plan: Stage) -> bool:
        return any(getattr(stage, "fn", None) for stage in walk(plan))

    hiding = (stage for stage in walk(named) if hides_input(stage) and any(map(calls_functions, stage.inputs)))
    if labels := ", ".join(dict.fromkeys(stage.label for stage in hiding)):
        log.warning(
            "What %s has made of its input cannot be seen, so the run goes on as if that code, and the functions "
            "before it, did what they did before. If that is not so, records can be lost: change them between epochs.",
            labels,
        )


def _other_function(stage: Stage) -> str:
    what = "keeps other items" if is_optional(stage.node) else "is given other items, or has another function,"
    return f"{stage.label} at {stage.made_at} {what} than before."


def _renamed(journals: dict[str, Any], nodes: dict[str, str]) -> dict[str, Any]:
    """Take the journals of some nodes out, and return them under the nodes' new names."""
    moved = [(name, old) for name in journals for old in nodes if belongs_to(name, old)]
    return {nodes[old] + name.removeprefix(old): journals.pop(name) for name, old in moved}


def _before_split(plan: Stage) -> set[str]:
    """The nodes that every lane runs on all the data."""
    return {each.node for stage in walk(plan) if stage.name in ("split", "all paths") for each in walk(stage)}
