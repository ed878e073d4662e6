"""A loader for Lightning's Trainer, whose checkpoints hold every rank at the last trained batch."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from feedline import Loader, StateError
from feedline.run.lanes.merge import merge_states
from feedline.run.ranks.place import default_group
from feedline.run.state_format import at_next_epoch, items_given, taking_apart
from feedline.torch.checkpoint import refuse_own_data

T_co = TypeVar("T_co", covariant=True)

VERSION = 1

_State = dict[str, Any]


class LightningLoader(Generic[T_co]):
    """What `train_dataloader` returns: `LightningLoader(fl.Loader(pipe), self.trainer)`.

    Lightning writes only rank 0's loader state, and reads one batch ahead when there is no length. This gives it the
    state of all ranks after the last batch that was trained on. Validation needs no adapter.

    Args:
        allow_changes: Passed to `Loader.load_state_dict`.
    """

    def __init__(self, loader: Loader[T_co], trainer: Any, *, allow_changes: bool = False) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(f"LightningLoader takes a feedline.Loader, not a {type(loader).__name__}.")
        if not hasattr(trainer, "fit_loop"):
            raise TypeError(f"trainer must be a Lightning Trainer, not {trainer!r}.\nPass self.trainer.")
        if trainer.world_size > 1 and default_group() is None:
            raise ValueError(
                "The Trainer has not started its processes yet, so this loader does not know its rank.\n"
                "Build it inside train_dataloader()."
            )
        refuse_own_data("LightningLoader", loader)
        self._loader, self._trainer, self._allow_changes = loader, trainer, allow_changes
        self._resumed_from: _State | None = None
        # Lightning loads no state into a loader that it has rebuilt for a new epoch, or resumed at an epoch's end.
        if loader.epoch == 0:
            self._load_state_passed_over()
            loader.set_epoch(trainer.fit_loop.epoch_progress.current.processed)
        self._states: deque[_State] = deque([loader.state_dict()], maxlen=2)
        """After the last batch handed over, and after the one before."""
        self._handed = 0
        self._trained_before: int | None = None
        self._ended = False

    def _load_state_passed_over(self) -> None:
        """In a resumed job, take the saved seed and lanes where Lightning is not going to load a state."""
        loop = self._trainer.fit_loop
        unloaded = [] if loop.restarting else getattr(loop, "_combined_loader_states_to_load", [])
        states = [each["state"] for each in unloaded if each.get("feedline.lightning") == VERSION]
        for replaced in getattr(loop._combined_loader, "flattened", []):
            if isinstance(replaced, LightningLoader) and replaced._resumed_from is not None:
                states = [replaced._resumed_from]
        if len(states) == 1:
            # Between epochs a job is free to go on with another pipeline, which then starts from its own arguments.
            with contextlib.suppress(StateError):
                self._loader.load_state_dict(at_next_epoch(states[0]), allow_changes=self._allow_changes)
                self._resumed_from = states[0]

    @property
    def _progress(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[T_co]:
        if self._trained_before is not None and not self._trained():
            # After a resume, Lightning may drop its first iterator without having trained on it.
            self._loader.load_state_dict(self._states[0])
        run = iter(self._loader)
        self._states = deque([run.state_dict()], maxlen=2)
        self._handed, self._trained_before, self._ended = 0, self._progress.total.processed, False
        return self._batches(run)

    def _batches(self, run: Iterator[T_co]) -> Iterator[T_co]:
        for batch in run:
            self._states.append(self._loader.state_dict())
            self._handed += 1
            yield batch
            del batch
        self._ended = True

    def _trained(self) -> int:
        return 0 if self._trained_before is None else int(self._progress.total.processed) - self._trained_before

    def _own_state(self) -> _State:
        behind = self._handed > self._trained()
        state = self._states[0 if behind else -1]
        at_limit = state["position"] is not None and items_given(state) >= self._trainer.num_training_batches
        if at_limit or (self._ended and not behind):
            # Lightning ends an epoch without asking for another batch, and resumes in the next one.
            return at_next_epoch(state)
        return state

    def state_dict(self) -> _State:
        """All ranks' states, merged. Like `Trainer.save_checkpoint`, it has to be called on every rank."""
        own = self._own_state()
        states = [own]
        if own["layout"]["world_size"] > 1:
            states *= dist.get_world_size()
            dist.all_gather_object(states, own)
        return {"feedline.lightning": VERSION, "state": merge_states(states), "batches": items_given(own)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or "feedline.lightning" not in state:
            raise StateError("This is not the state of a LightningLoader.\nResume with the loader that saved it.")
        if state["feedline.lightning"] != VERSION:
            raise StateError(
                f"The state has format version {state['feedline.lightning']!r}, and this feedline reads version "
                f"{VERSION}.\nUpgrade feedline."
            )
        with taking_apart():
            merged, batches = state["state"], state["batches"]
        self._loader.load_state_dict(merged, allow_changes=self._allow_changes)
        self._states, self._resumed_from = deque([self._loader.state_dict()], maxlen=2), merged
        self._handed, self._trained_before, self._ended = 0, None, False
        # On another world size an epoch has another number of steps, and Lightning's count would end it early.
        current, shift = self._progress.current, items_given(self._states[0]) - batches
        for name in ("ready", "started", "processed", "completed"):
            setattr(current, name, getattr(current, name) + shift)
