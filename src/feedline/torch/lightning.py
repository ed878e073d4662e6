"""A loader for Lightning's Trainer, whose checkpoints hold every rank at the last trained batch."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from operator import length_hint
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from feedline import Loader, StateError
from feedline.loader import items_left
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
        if loader.epoch == 0:
            self._take_saved_layout()
            loader.set_epoch(trainer.fit_loop.epoch_progress.current.processed)
        self._length = length_hint(loader)
        """Of a whole epoch, or 0 if it has none. One that is resumed with a changed plan has a length of its own."""
        self._offset = 0, 0
        """An epoch that was resumed, and how far Lightning's count of its batches is ahead of the loader's."""
        self._states: deque[_State] = deque([loader.state_dict()], maxlen=2)
        """After the last batch handed over, and after the one before."""
        self._handed = 0
        self._trained_before: int | None = None
        self._ended = False

    def _take_saved_layout(self) -> None:
        """In a resumed job, take the saved seed and lanes at once.

        The lanes decide `len()`, which Lightning asks for before it loads a state. And it loads none into a loader
        that it has rebuilt for a new epoch, or resumed at an epoch's end.
        """
        loop = self._trainer.fit_loop
        states = [each["state"] for each in loop._combined_loader_states_to_load if _is_ours(each)]
        earlier = [
            each for each in getattr(loop._combined_loader, "flattened", []) if isinstance(each, LightningLoader)
        ]
        for state in [each._resumed_from for each in earlier if each._resumed_from is not None] or states:
            # A state may be another loader's, and between epochs a job is free to go on with another pipeline.
            with contextlib.suppress(StateError):
                self._loader.load_state_dict(at_next_epoch(state), allow_changes=self._allow_changes)
                self._resumed_from = state
                return

    @property
    def _progress(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    def __len__(self) -> int:
        # Lightning asks once, and cuts every epoch to the answer.
        length = len(self._loader)
        return self._length if self._allow_changes and self._length else length

    def _batches_before(self, state: _State) -> int:
        """Lightning's count of the epoch's batches at a state. It reaches `len()` with the last of them."""
        epoch, offset = self._offset
        return items_given(state) + (offset if state["epoch"] == epoch and state["position"] is not None else 0)

    def __iter__(self) -> Iterator[T_co]:
        was_empty = self._ended and not self._handed
        if self._trained_before is not None and not self._trained() and not was_empty:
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
        at_limit = state["position"] is not None and self._batches_before(state) >= self._trainer.num_training_batches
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
        return {"feedline.lightning": VERSION, "state": merge_states(states), "batches": self._batches_before(own)}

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
        own = self._loader.state_dict()
        self._states, self._resumed_from = deque([own], maxlen=2), merged
        self._handed, self._trained_before, self._ended = 0, None, False
        length, left = length_hint(self), items_left(self._loader)
        done = 0 if left is None else length - left  # Too few is harmless: the epoch then ends with the batches.
        self._offset = own["epoch"], int(done) - items_given(own) if length else 0
        # With other ranks or batches an epoch has another number of steps, and Lightning's count would miss its end.
        current = self._progress.current
        if own["position"] is None and self._progress.is_last_batch and current.processed:
            shift = max(0, length - current.processed)
        else:
            shift = self._batches_before(own) - batches
        for name in ("ready", "started", "processed", "completed"):
            setattr(current, name, getattr(current, name) + shift)


def _is_ours(state: Any) -> bool:
    return isinstance(state, Mapping) and state.get("feedline.lightning") == VERSION
