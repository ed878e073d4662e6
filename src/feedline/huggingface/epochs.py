"""The Trainer's count of epochs, taken from the loader's."""

from __future__ import annotations

import math
from operator import length_hint
from typing import Any

from transformers import TrainerCallback

from feedline import Loader
from feedline.core.stage import ENDLESS
from feedline.loader import compiled_of, driver_of, items_left, rebuilt
from feedline.run.state_format import items_given


def steps_left(loader: Loader[Any], args: Any) -> int:
    """The optimiser steps from where the loader stands to the end of `num_train_epochs`."""
    if (left := items_left(loader)) is None or left == ENDLESS:
        raise ValueError(
            "The loader's length is not known, as after pack, filter or cycle, and the Trainer needs the number of "
            "steps for its learning rate.\nSet max_steps in the TrainingArguments."
        )
    # After a change of the plan, the epoch under way has a length of its own.
    whole = rebuilt(loader, lanes=compiled_of(loader).layout.lanes) if compiled_of(loader).layout.lengths else loader
    per_epoch = math.ceil(len(whole) / args.gradient_accumulation_steps)
    done = (loader.epoch + 1) * per_epoch - math.ceil(left / args.gradient_accumulation_steps)
    return max(0, math.ceil(args.num_train_epochs * per_epoch) - done)


class CountEpochs(TrainerCallback):
    """Corrects `state.epoch`, which the Trainer would count from 0 again after a resume."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader = loader
        self._length = 0
        self._accumulated = 1

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._length, self._accumulated = length_hint(self._loader), args.gradient_accumulation_steps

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
