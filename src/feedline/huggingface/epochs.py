"""The Trainer's count of epochs, taken from the loader's."""

from __future__ import annotations

import math
from typing import Any

from transformers import TrainerCallback

from feedline import Loader
from feedline.loader import driver_of
from feedline.run.state_format import items_given


def _length(loader: Loader[Any]) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def steps_left(loader: Loader[Any], args: Any) -> int:
    """The optimiser steps from where the loader stands to the end of `num_train_epochs`."""
    if (length := _length(loader)) is None:
        raise ValueError(
            "The loader's length is not known, as after pack or filter, and the Trainer needs the number of steps for "
            "its learning rate.\nSet max_steps in the TrainingArguments."
        )
    epoch, batches, accumulated = loader.epoch, items_given(loader.state_dict()), args.gradient_accumulation_steps
    per_epoch = math.ceil(length / accumulated)
    done = (epoch + 1) * per_epoch - math.ceil((length - batches) / accumulated)
    return max(0, math.ceil(args.num_train_epochs * per_epoch) - done)


class CountEpochs(TrainerCallback):  # type: ignore[misc]
    """Corrects `state.epoch`, which the Trainer would count from 0 again after a resume."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader = loader
        self._length: int | None = None
        self._accumulated = 1

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._length, self._accumulated = _length(self._loader), args.gradient_accumulation_steps

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        args.gradient_accumulation_steps = self._accumulated  # An epoch's short last step may have changed it.

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        epoch, driver = self._loader.epoch, driver_of(self._loader)
        batches = 0 if driver is None or driver.finished else driver.count
        # With no length, the Trainer's own measure of an epoch is the whole job.
        state.epoch = epoch + batches / (self._length or state.max_steps * args.gradient_accumulation_steps)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        epoch, batches = self._loader.epoch, items_given(self._loader.state_dict())
        if batches and not control.should_training_stop:
            # A callback has ended the epoch early, and a checkpoint from here has to leave its rest out too.
            self._loader.set_epoch(epoch + 1)
        elif not batches:
            state.epoch = float(epoch)
