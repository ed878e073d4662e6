"""`feedline origins`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, TypeAlias

from feedline.cli import targets
from feedline.cli.output import UsageError, plain
from feedline.cli.reading import positive
from feedline.cli.state import saved_states
from feedline.core.origins import Origin
from feedline.loader.loader import Loader, plan_of
from feedline.pipe.base import pipe_of
from feedline.run.lanes.merge import merge_states
from feedline.run.state_format import State

SUMMARY = "List the records that each rank of a saved job gets in some steps, as JSON Lines."
EXAMPLE = "Example: feedline origins train:make_pipe --state checkpoint.json --steps 30:50"

_MOST_ADVANCED = 1 << 16

_Item: TypeAlias = tuple[int, int, list[Origin], bool]
"""A step, a rank, the origins of its item, and whether that is a repeat for `uneven="pad"`."""


def _steps(text: str) -> tuple[int | None, int | None]:
    parts = text.split(":")
    if len(parts) > 2 or not all(part.isdecimal() for part in parts if part) or not text:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a step nor a range like 30:50")
    if len(parts) == 1:
        return int(text), int(text) + 1
    return int(parts[0]) if parts[0] else None, int(parts[1]) if parts[1] else None


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_argument(parser)
    add = parser.add_argument
    add("--state", required=True, nargs="+", metavar="FILE", help="a merged state, or the states of all ranks")
    add("--steps", type=_steps, default=(None, None), metavar="A:B", help="steps of the epoch, from 0 and without B")
    add("--epoch", type=_whole, metavar="N", help="another epoch than the state's")
    add("--world-size", type=positive, metavar="N", help="the job's ranks, for a merged state that does not say")
    add("--rank", type=_whole, metavar="N", help="only this rank")
    add("--path", metavar="FILE", help="only records of this file: a path, its last parts, or a glob")
    add("--index", type=_whole, metavar="N", help="only the record with this number in its file")
    add("--source", metavar="NAME", help="only records of this source of a mix")
    add("--records", action="store_true", help="show the records too")


def run(arguments: argparse.Namespace) -> int:
    out = sys.stdout
    with redirect_stdout(sys.stderr):
        job = _Job.of(arguments)
        searching = any(getattr(arguments, name) is not None for name in ("path", "index", "source"))
        for step, rank, origins, repeated in job.items(*arguments.steps):
            found = [origin for origin in origins if _is_sought(origin, arguments)]
            if found or not searching:
                line = {"epoch": job.epoch, "step": step, "rank": rank} | ({"padding": True} if repeated else {})
                # JSON's escapes keep control characters in names and records away from the terminal.
                print(json.dumps(line | {"origins": [_shown(each, arguments.records) for each in found]}), file=out)
    return 0


def _is_sought(origin: Origin, arguments: argparse.Namespace) -> bool:
    if (sought := arguments.path) is not None:
        path = origin.path or ""
        same = path in (sought, os.path.abspath(sought)) or path.endswith(f"/{sought}")
        if not (same or fnmatchcase(path, sought) or fnmatchcase(path, f"*/{sought}")):
            return False
    return arguments.source in (None, origin.source) and (arguments.index is None or arguments.index == origin.index)


def _shown(origin: Origin, with_record: bool) -> dict[str, Any]:
    shown: dict[str, Any] = {"source": origin.source, "path": origin.path, "index": origin.index}
    for name, span in ("tokens", origin.tokens), ("columns", origin.columns):
        if span is not None:
            shown[name] = [span.start, span.stop]
    if not origin.exact:
        shown["exact"] = False
    if with_record and origin.index is not None:
        shown["record"] = plain(origin.read())
    return shown


@dataclass
class _Job:
    pipe: Any
    state: State
    """That of all ranks, merged."""
    epoch: int
    world_size: int
    ranks: range

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> _Job:
        states = [state for path in arguments.state for _, state in saved_states(path)]
        layout = states[0]["layout"]
        saved = layout["world_size"]
        if saved > 1 and arguments.world_size not in (None, saved):
            raise UsageError(f"The states are those of {saved} ranks. Leave --world-size out.")
        world_size = arguments.world_size or (saved if saved > 1 else layout.get("merged_from", layout["lanes"]))
        if arguments.rank is not None and arguments.rank >= world_size:
            raise UsageError(f"There is no rank {arguments.rank} among {world_size}. Pass the job's --world-size.")
        state, pipe = merge_states(states), targets.build(arguments.target)
        return cls(
            pipe_of(plan_of(pipe)) if isinstance(pipe, Loader) else pipe,
            state,
            state["epoch"] if arguments.epoch is None else arguments.epoch,
            world_size,
            range(world_size) if arguments.rank is None else range(arguments.rank, arguments.rank + 1),
        )

    def items(self, first: int | None, stop: int | None) -> Iterator[_Item]:
        uneven = self.state["layout"].get("uneven", "drop")
        if uneven == "keep":
            return (item for rank in self.ranks for item in self._of_one_rank(rank, first, stop))
        return self._in_step(first, stop, uneven)

    def _of_one_rank(self, rank: int, first: int | None, stop: int | None) -> Iterator[_Item]:
        """Ranks that keep every item need not be in step, so each counts its own."""
        loader, step = self._loader(first, 1, rank=rank, world_size=self.world_size, uneven="keep")
        with loader:
            if loader.epoch == self.epoch:
                for at, _ in enumerate(islice(loader, None if stop is None else max(0, stop - step)), step):
                    yield at, rank, loader.origins(), False

    def _in_step(self, first: int | None, stop: int | None, uneven: str) -> Iterator[_Item]:
        """One loader that runs all lanes gives the items of all ranks in turn."""
        loader, step = self._loader(first, self.world_size, rank=0, world_size=1, uneven=uneven)
        with loader:
            run = iter(loader)
            while loader.epoch == self.epoch and (stop is None or step < stop):
                items, given = [], 0
                for given, item in enumerate(islice(run, self.world_size), 1):
                    if given - 1 in self.ranks:
                        items.append((step, given - 1, loader.origins(), uneven == "pad" and item[1]))
                if given == self.world_size or uneven == "pad":
                    yield from items
                step += 1

    def _loader(self, first: int | None, per_step: int, **options: Any) -> tuple[Loader[Any], int]:
        """A loader that stands before the step `first`, or else at the state's step, and that step."""
        lanes = self.state["layout"]["lanes"]
        loader: Loader[Any] = Loader(self.pipe, lanes=lanes, **options)
        loader.load_state_dict(self.state)
        step = (loader.state_dict()["position"] or {"count": 0})["count"] // per_step
        if self.epoch != loader.epoch or (first is not None and first < step):
            if self.state.get("changes"):
                raise UsageError(
                    f"The state is at step {step} of epoch {loader.epoch}, and its run has been changed, so other "
                    "steps cannot be worked out from the start. Pass an earlier state, and the pipe as it was then."
                )
            loader, step = Loader(self.pipe, seed=self.state["seed"], lanes=lanes, **options), 0
            loader.set_epoch(self.epoch)
        left = 0 if first is None else (first - step) * per_step
        # `advance` would go on into later epochs, for as long as it took to get there.
        while left and loader.epoch == self.epoch:
            loader.advance(now := min(left, _MOST_ADVANCED))
            left -= now
        return loader, step if first is None else first
