"""The state of a `DataLoader`'s dataset, apart from the position in a pass.

A dataset with `state_dict` may carry something from batch to batch and from pass to pass, such as a random generator or
a count of epochs. The trainer's process has one copy of the dataset, and each worker another.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from feedline.stages.sources.kinds import is_hugging_face_stream
from feedline.stages.sources.own_state import has_state, load_state, same_state, state_of


def carries_state(dataset: Any) -> bool:
    """Whether the dataset's state bears on later passes. A Hugging Face stream's is only its place in the last one."""
    return has_state(dataset) and not is_hugging_face_stream(dataset)


@dataclass
class DatasetCopies:
    persistent: bool
    in_workers: dict[int, Any] = field(default_factory=dict)
    """By worker, its copy's state after the last batch handed over. For an iterable dataset, between passes only."""
    may_be_at_end: bool = False
    """This process's copy has just been given a state from between passes."""

    def saved(self, dataset: Any, workers: int, *, mid_pass: bool) -> dict[str, Any]:
        # In mid-pass, the position has the state of each copy of an iterable dataset that is being read.
        in_position = mid_pass and isinstance(dataset, IterableDataset)
        if not carries_state(dataset) or (in_position and not workers):
            return {}
        saved = _own_state(dataset)
        if self.in_workers and not in_position and (mid_pass or self.persistent):
            saved["workers"] = [self.in_workers.get(worker) for worker in range(workers)]
        return saved

    def restore(self, dataset: Any, workers: int, saved: dict[str, Any]) -> None:
        self.in_workers, self.may_be_at_end = {}, False
        states = saved.get("workers", [])
        if len(states) == workers:
            self.in_workers = dict(enumerate(states))
        elif not all(state is None or same_state(state, saved.get("state")) for state in states):
            warnings.warn(
                f"The state has that of {type(dataset).__name__} in each of {len(states)} workers, and cannot give "
                f"them to {workers}. To restore them, pass num_workers={len(states)}.",
                stacklevel=3,
            )
        if "state" in saved and not same_state(_own_state(dataset), {"state": saved["state"]}):
            load_state(dataset, saved["state"])
            self.may_be_at_end = True


def _own_state(dataset: Any) -> dict[str, Any]:
    try:
        return {"state": state_of(dataset)}
    except (AttributeError, AssertionError, LookupError, TypeError):
        # The protocol lets a dataset build its state in `__iter__` or `worker_init_fn`, which this copy has not run.
        return {}
