"""A loader's batches as the Trainer's loop reads them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from feedline import Loader
from feedline.huggingface.prepared import as_tensors


def model_inputs(trainer: Any, batch: Any) -> Any:
    """A collated batch goes to the model as it is, and a list of examples through the Trainer's collator first."""
    if isinstance(batch, list):
        return trainer._get_collator_with_removed_columns(trainer.data_collator)(batch)
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"The Trainer needs each batch as a dict of the model's inputs, or as a list of examples for its "
            f"data_collator, and the loader gave a {type(batch).__name__}.\nEnd the pipe with batch(n) over dicts."
        )
    return as_tensors(batch)


class TrainingBatches:
    """What the Trainer takes for its training dataloader.

    It has no `len()`. With one, the Trainer would work out the epoch and the place in it from the step, which is wrong
    after a change in the number of ranks. Without, each of its epochs is simply one pass over the loader.
    """

    def __init__(self, trainer: Any, loader: Loader[Any]) -> None:
        self._trainer, self._loader = trainer, loader
        self._epoch: _Epoch | None = None

    def __iter__(self) -> Iterator[Any]:
        self._epoch = _Epoch(self._trainer, self._loader)
        return self._epoch

    def trained_state(self) -> dict[str, Any]:
        """The loader's state after the last batch that is in the weights.

        The Trainer takes all of a step's batches first, and `enable_jit_checkpoint` may save before it has stepped.
        """
        step, state = (self._epoch and self._epoch.before_step) or (None, {})
        return state if step == self._trainer.state.global_step else self._loader.state_dict()


class _Epoch(Iterator[Any]):
    def __init__(self, trainer: Any, loader: Loader[Any]) -> None:
        self._trainer, self._loader = trainer, loader
        self._batches = self._read()
        self._taken = self._in_step = 0
        """The batches that the Trainer has taken in this epoch, and for the optimiser step under way."""
        self.before_step: tuple[int, dict[str, Any]] | None = None
        """The steps done, and the loader's state, when the Trainer took the first batch of its latest step."""

    def _read(self) -> Iterator[Any]:
        if self._trainer.state.global_step >= self._trainer.state.max_steps:
            return  # Resumed from the last checkpoint of a finished job, where the Trainer would take another step.
        resumed = self._loader.state_dict()["position"] is not None
        for batch in self._loader:
            resumed = False
            yield batch
        if resumed:
            # The checkpoint was at the epoch's last batch, and the Trainer would take an empty epoch for the end.
            yield from self._loader

    def __next__(self) -> Any:
        if not self._in_step:
            self.before_step = self._trainer.state.global_step, self._loader.state_dict()
        try:
            batch = next(self._batches)
        except StopIteration:
            if not self._in_step:
                # Otherwise the Trainer goes on asking, once for each of `max_steps`.
                self._trainer.control.should_epoch_stop, self.before_step = True, None
            elif _leaves_short_steps_out():
                self._finish_short_step()
            self._in_step = 0
            raise
        self._taken += 1
        self._in_step = (self._in_step + 1) % self._trainer.args.gradient_accumulation_steps
        return model_inputs(self._trainer, batch)

    def _finish_short_step(self) -> None:
        """Make the Trainer step after the epoch's last batch, which would otherwise be in no checkpoint's weights.

        It steps when its count of batches is a multiple of `gradient_accumulation_steps`. `CountEpochs` puts that
        argument back before the optimiser runs.
        """
        trainer = self._trainer
        if self._taken > self._in_step:  # It finds the start of a step by the same rule, and would miss this one.
            trainer.control = trainer.callback_handler.on_step_begin(trainer.args, trainer.state, trainer.control)
        trainer.args.gradient_accumulation_steps = self._taken


def _leaves_short_steps_out() -> bool:
    """Whether the Trainer may fail to step when a loader with no length ends within an accumulation, as 4.57 does."""
    major, minor = sys.modules["transformers"].__version__.split(".")[:2]
    return (int(major), int(minor)) < (5, 27)
