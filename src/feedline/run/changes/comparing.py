"""What differs between the plan in a state and the one that loads it, and whether the run can go on with that."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from feedline.core.buffers import BufferSpec
from feedline.core.errors import StateError
from feedline.core.skips import SkipPolicy
from feedline.core.stage import Stage, Trait, rewrite, transparent, walk
from feedline.run.changes.former_filter import FormerFilter
from feedline.run.changes.kinds import BUFFER, KINDS, is_optional, name_in
from feedline.run.state_format import State
from feedline.stages.skipping import SkipErrors

AFRESH = "Build the pipeline as it was when the state was saved, or start the epoch afresh with set_epoch()."

_FIELDS = {"length": "row_length", "split": "cuts"}
"""The keys of shapes whose stages have another name for them."""
_DIGESTS = ("contents", "fingerprint", "order")
"""Keys that older states lack, and that matter only in mid-epoch."""


@dataclass
class Comparison:
    former: Stage
    """The plan as it was, as far as a state tells: it has the new maps, and the new weights of a mix."""
    changes: list[str] = field(default_factory=list)
    resized: set[str] = field(default_factory=set)
    """The nodes with other arguments."""
    mixes: set[str] = field(default_factory=set)
    listings: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By node, how many files there were and are."""
    new_filters: set[str] = field(default_factory=set)
    old_filters: set[str] = field(default_factory=set)
    """Where filters have come or gone, nothing says which are the same. All there count as new, or as old."""
    renamed: dict[str, str] = field(default_factory=dict)
    """For the saved node of each filter, its node in `former`."""


def compare(state: State, named: Stage, allow_changes: bool) -> Comparison:
    """Raise `StateError` for a difference that cannot be allowed, or that has not been."""
    saved = {entry["node"]: {name: entry[name] for name in entry if name != "node"} for entry in state["plan"]}
    found = Comparison(named)
    try:
        found.former = rewrite(named, lambda stage: _former_stage(stage, saved, state, found))
        _restore_filters(list(saved), named, found)
        _refuse_before_fixed_inputs(named, found)
    except StateError as error:
        if state["position"] is not None:
            raise
        found.changes.append(str(error).partition("\n")[0])  # At the start of an epoch there is nothing to lose.
    if found.changes and not allow_changes:
        raise StateError(f"{found.changes[0]}\nTo go on with the change, pass allow_changes=True to load_state_dict.")
    return found


def _shape(stage: Any, saved: dict[str, Any], state: State) -> dict[str, Any]:
    """A stage's shape, in the form in which it can be compared with a saved one."""
    shape: dict[str, Any] = json.loads(json.dumps(stage.shape()))
    for digest in _DIGESTS:
        if digest not in saved or digest not in shape or state["position"] is None:
            shape.pop(digest, None)
            saved.pop(digest, None)
    if "order" in saved and not (shape["length"] == saved.get("length") and stage.has_other_order(saved["order"])):
        del shape["order"], saved["order"]
    return shape


def _former_stage(stage: Any, shapes: dict[str, dict[str, Any]], state: State, found: Comparison) -> Stage:
    if transparent(stage) or (saved := shapes.get(stage.node)) is None or (now := _shape(stage, saved, state)) == saved:
        return stage  # type: ignore[no-any-return]
    keys = [key for key in now | saved if saved.get(key, ...) != now.get(key, ...)]
    if "order" in keys:
        raise StateError(
            f"{stage.label} at {stage.made_at} has its items, but not in the order that they had when the state was "
            f"saved. Sort what comes from os.listdir, glob or a set, and leave shuffling to shuffle().\n{AFRESH}"
        )
    difference = f"{stage.label} at {stage.made_at} has {_shown(now, keys)}, but the state was saved with "
    difference += f"{_shown(saved, keys)}."
    former: Stage | None = None
    if hasattr(stage, "as_saved"):
        former, why = stage.as_saved(saved), "Only its weights may change, and sources may join. Retire one with 0."
        found.mixes.add(stage.node)
    elif "files" in now and set(keys) <= set(_DIGESTS):
        why = "The files have the names and sizes that they had, but other contents."
    elif "files" in now:
        why = "Files may only be added, and only at the end of the listing: the position counts from its start."
        if hasattr(stage, "between_files") and type(saved.get("files")) is int and 0 < saved["files"] < now["files"]:
            former = stage.between_files(0, saved["files"])
            found.listings[stage.node] = saved["files"], now["files"]
    elif stage.name == "shuffle" and ("buffer_size" in now) != ("buffer_size" in saved):
        why = "One permutes the indices, and the other has a buffer. Put a new filter after the shuffle, not before."
    elif stage.name in KINDS and set(keys) <= set(KINDS[stage.name].may_change):
        former, why = _with_arguments(stage, saved, keys), "Its old arguments cannot be told from the state."
        found.resized.add(stage.node)
    else:
        why = "That decides which items the saved position stands for, so it can change only between epochs."
    if former is None or (stage.node not in found.mixes and _shape(former, saved, state) != saved):
        raise StateError(f"{difference} {why}\n{AFRESH}")
    if stage.node in found.listings:
        difference = f"{stage.label} at {stage.made_at} has {now['files']:,} files, and had {saved['files']:,}."
    found.changes.append(difference)
    return former


def _shown(shape: dict[str, Any], keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={shape[key]!r:.300}" if key in shape else f"no {key}" for key in keys)


def _with_arguments(stage: Stage, saved: dict[str, Any], keys: Sequence[str]) -> Stage | None:
    arguments = {_FIELDS.get(key, key): saved[key] for key in keys if key in saved and key not in BUFFER}
    try:
        if set(keys) & set(BUFFER) and "buffer_size" in saved:
            arguments["buffer"] = BufferSpec(saved["buffer_size"], max_bytes=saved.get("max_bytes"))
        return replace(stage, **arguments)
    except (TypeError, ValueError):
        return None


def _filters_after(nodes: Sequence[str]) -> dict[str, list[str]]:
    """For each other node, the filters that follow it. A plan lists its stages inputs first."""
    after: dict[str, list[str]] = {}
    filters: list[str] = []
    for node in nodes:
        if is_optional(node):
            filters.append(node)
        else:
            filters = after[node] = []
    return after


def _restore_filters(saved: list[str], named: Stage, found: Comparison) -> None:
    """Take the new filters out of `found.former`, and put stand-ins for the old ones in."""
    stages = {stage.node: stage for stage in walk(found.former) if not transparent(stage)}
    if list(stages) == saved:
        return
    kinds = [", ".join(node.rpartition("#")[0] for node in nodes) for nodes in (saved, stages)]
    difference = (
        f"The state was saved with the stages [{kinds[0]}], and this pipeline has [{kinds[1]}] "
        "(maps and prefetching are not counted)."
    )
    old, new = _filters_after(saved), _filters_after(list(stages))
    if list(old) != list(new) or (saved and is_optional(saved[0])):
        raise StateError(f"{difference} In mid-epoch, only filters and the sources of a mix may come and go.\n{AFRESH}")
    found.changes.append(difference)
    stand_ins: dict[str, list[str]] = {}
    for node in old:
        if list(map(name_in, old[node])) == list(map(name_in, new[node])):
            found.renamed |= dict(zip(old[node], new[node], strict=True))
            continue
        _refuse_if_shared(named, node, difference)
        stand_ins[node] = old[node]
        found.new_filters.update(new[node])
        found.renamed |= {earlier: f"former {earlier}" for earlier in old[node]}
        found.old_filters.update(f"former {earlier}" for earlier in old[node])

    def change(stage: Stage) -> Stage:
        if stage.node in found.new_filters:
            return stage.inputs[0]
        for node in stand_ins.get(stage.node, ()):
            if name_in(node) == "filter":
                stage = FormerFilter(stage, node=f"former {node}")
            else:  # Its journal says what it skipped.
                stage = SkipErrors(stage, SkipPolicy("skip", None), "a map", node=f"former {node}")
        return stage

    found.former = rewrite(found.former, change)


def _refuse_if_shared(named: Stage, node: str, difference: str) -> None:
    """A state lists a stage that is used twice only once, so it does not say which use a filter belongs to."""
    uses = Counter(source for stage in walk(named) for source in stage.inputs)
    stage = next(stage for stage in walk(named) if stage.node == node)
    if max(uses.values(), default=0) <= 1:
        return
    while uses[stage] == 1:
        stage = next(later for later in walk(named) if stage in later.inputs)
        if len(stage.inputs) > 1:
            break
        if not transparent(stage) and not is_optional(stage.node):
            return
    if uses[stage] or len(stage.inputs) > 1:
        raise StateError(
            f"{difference} The pipeline uses a stage twice, and the state does not say which use a filter belongs to."
            "\nPut the filter after the stage that joins them."
        )


def _refuse_before_fixed_inputs(named: Stage, found: Comparison) -> None:
    changed = found.mixes | found.resized | found.new_filters | set(found.listings)
    for stage in walk(named) if changed else ():
        for earlier in walk(stage) if Trait.FIXED_INPUT in stage.traits else ():
            if earlier.node in changed:
                refuse_before(earlier, stage, f"Put {stage.name} on its inputs instead.")


def refuse_before(changed: Stage, later: Stage, advice: str) -> NoReturn:
    raise StateError(
        f"{changed.label} at {changed.made_at} comes before {later.label}, which cannot give back what it has read, so "
        f"it can change only between epochs.\n{advice}"
    )
