"""`attach`: a loader inside Hugging Face's `Trainer`.

The user has built the trainer already, perhaps from a subclass such as TRL's. So a few of its methods are wrapped on
that one object: those that give it data, `train`, and the one that writes a checkpoint.
"""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

from feedline import Loader, StateError
from feedline.core.extras import require
from feedline.huggingface.batches import TrainingBatches
from feedline.huggingface.evaluation import EVALUATED, EvaluationBatches, padded_loader
from feedline.huggingface.patching import replaced
from feedline.huggingface.ranks import check_split, merged_state
from feedline.io.cache.atomic import atomic_write
from feedline.loader import compiled_of

STATE_FILE = "feedline_state.json"

_CHANGED_ARGUMENTS = ("max_steps", "ignore_data_skip", "gradient_accumulation_steps")


def attach(trainer: Any, loader: Loader[Any], eval_loader: Any = None, *, allow_changes: bool = False) -> None:
    """Make a `Trainer` read its batches from a loader, and keep the loader's state in every checkpoint.

    `train(resume_from_checkpoint=...)` then goes on at the next batch at once, on any number of ranks. `evaluate` and
    `predict` take loaders and pipes of batches too, and count each example once.

    >>> import torch, transformers
    >>> class Model(torch.nn.Linear):
    ...     def forward(self, x):
    ...         return {"loss": super().forward(x.float()).mean()}
    >>> arguments = transformers.TrainingArguments("run", num_train_epochs=1, use_cpu=True, report_to=[])
    >>> trainer = transformers.Trainer(Model(1, 1), arguments)
    >>> attach(trainer, fl.Loader(fl.items([{"x": [n]} for n in range(6)]).batch(2).collate()))
    >>> print("Steps:", trainer.train().global_step)  # doctest: +ELLIPSIS
    {...Steps: 3

    Args:
        loader: Yields dicts of the model's inputs, or lists of examples for the trainer's `data_collator`.
        eval_loader: Becomes the trainer's `eval_dataset`: a loader, a pipe of batches, or a dict of them by name.
        allow_changes: Passed to `Loader.load_state_dict`.
    """
    transformers = require("transformers", "transformers", "feedline.huggingface.attach")
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"attach takes a transformers.Trainer and a loader, not {trainer!r:.60} first.")
    if not isinstance(loader, Loader):
        raise TypeError(f"attach takes a feedline.Loader, not a {type(loader).__name__}.\nPass fl.Loader(pipe).")
    if eval_loader is not None and not _is_ours(eval_loader):
        raise TypeError(f"eval_loader must be a feedline.Loader, a pipe or a dict of them, not {eval_loader!r:.60}.")
    if "get_train_dataloader" in vars(trainer):
        raise ValueError("This trainer has a loader attached already.\nBuild a new trainer for another loader.")
    if trainer.args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size cannot change a loader's batches.\nSet their size in the pipe.")
    check_split(loader, _data_parallel_size(trainer))
    layout = compiled_of(loader).layout
    if layout.uneven == "pad" or (layout.uneven == "keep" and layout.world_size > 1):
        raise ValueError(
            f'Training needs equally many real batches on every rank, and the loader has uneven="{layout.uneven}".\n'
            "Leave uneven out."
        )
    if eval_loader is not None:
        trainer.eval_dataset = eval_loader
    attached = _Attached(trainer, loader, allow_changes)
    for name in ("train", "evaluate", "get_eval_dataloader", "get_test_dataloader", "_save_checkpoint"):
        original = getattr(trainer, name)
        setattr(trainer, name, wraps(original)(partial(getattr(attached, name.lstrip("_")), original)))
    trainer.get_train_dataloader = attached.get_train_dataloader

    from feedline.huggingface.epochs import CountEpochs  # It needs transformers, which `register` does not.

    # First, so that the other callbacks see the corrected epoch.
    trainer.callback_handler.callbacks.insert(0, CountEpochs(loader))


def _data_parallel_size(trainer: Any) -> int:
    sizes = (getattr(trainer, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp"))
    return int(trainer.args.world_size // math.prod(sizes))


def _is_ours(data: Any) -> bool:
    return any(map(_is_ours, data.values())) if isinstance(data, dict) else isinstance(data, EVALUATED)


class _Attached:
    """The wrappers of the trainer's methods. Each takes the method that it wraps first."""

    def __init__(self, trainer: Any, loader: Loader[Any], allow_changes: bool) -> None:
        self._trainer, self._loader, self._allow_changes = trainer, loader, allow_changes
        self._batches = TrainingBatches(trainer, loader)
        self._first_state: dict[str, Any] | None = None
        self._steps_done = 0
        self._starting = False
        """`train` has been called, and has not asked for its batches yet."""
        self._users_arguments: dict[str, Any] = {}
        """While `train` runs, the user's values of the arguments that it changes."""

    def train(self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *rest: Any, **options: Any) -> Any:
        from transformers.trainer_utils import get_last_checkpoint

        args, loader = self._trainer.args, self._loader
        if resume_from_checkpoint is True:
            # With none found, the Trainer raises its own error.
            resume_from_checkpoint = get_last_checkpoint(args.output_dir) or True  # type: ignore[no-untyped-call]
        if self._first_state is None:
            self._first_state = loader.state_dict()
        else:
            # Each call of `train` is a job of its own, as in a search for hyperparameters.
            loader.load_state_dict(self._first_state)
        self._batches, self._steps_done = TrainingBatches(self._trainer, loader), 0
        if isinstance(resume_from_checkpoint, str | os.PathLike):
            self._resume(Path(resume_from_checkpoint))
        self._starting = True
        try:
            with loader:
                return train(resume_from_checkpoint, *rest, **options)
        finally:
            vars(args).update(self._users_arguments)
            self._starting, self._users_arguments = False, {}

    def get_train_dataloader(self) -> TrainingBatches:
        from feedline.huggingface.epochs import steps_left

        # Not before this call, since a search for hyperparameters sets its trial's arguments within `train`.
        if self._starting:
            self._starting, args = False, self._trainer.args
            self._users_arguments = {name: getattr(args, name) for name in _CHANGED_ARGUMENTS}
            args.ignore_data_skip = True
            if args.max_steps <= 0:
                args.max_steps = max(self._steps_done + steps_left(self._loader, args), 1)
        return self._batches

    def _resume(self, checkpoint: Path) -> None:
        file = checkpoint / STATE_FILE
        if not (progress := checkpoint / "trainer_state.json").exists():
            raise StateError(
                f"{checkpoint} has no {progress.name}, so it is not a whole checkpoint of a Trainer.\n"
                "If the job was killed while it saved this one, delete the folder and resume from the one before."
            )
        self._steps_done = json.loads(progress.read_bytes())["global_step"]
        if self._trainer.args.ignore_data_skip:
            warnings.warn(
                "With ignore_data_skip=True the loader does not resume, and repeats what was trained on. Leave the "
                "option out: an attached loader resumes at once.",
                stacklevel=3,
            )
            return
        if not file.exists():
            raise StateError(
                f"{checkpoint} has no {STATE_FILE}, so it was not saved with a loader attached.\n"
                "To go on from its weights with the loader as it stands, set ignore_data_skip=True."
            )
        try:
            state = json.loads(file.read_bytes())
        except ValueError as error:
            raise StateError(f"{file} is damaged ({error}).\nResume from an earlier checkpoint.") from error
        self._loader.load_state_dict(state, allow_changes=self._allow_changes)

    def save_checkpoint(self, save: Callable[..., Any], model: Any, trial: Any, *rest: Any, **options: Any) -> Any:
        trainer, state = self._trainer, merged_state(self._batches.trained_state())
        # Before the Trainer's own files, so that a checkpoint that it can resume from always has this one.
        if trainer.args.should_save:
            folder = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
            with atomic_write(folder / STATE_FILE) as file:
                file.write(json.dumps(state).encode())
        with replaced(trainer.args, **self._users_arguments):  # They are saved too, and a later job may use them.
            return save(model, trial, *rest, **options)

    def evaluate(self, evaluate: Callable[..., Any], eval_dataset: Any = None, *rest: Any, **options: Any) -> Any:
        if not _is_ours(eval_dataset):
            return evaluate(eval_dataset, *rest, **options)
        # TRL tokenizes a dataset that is passed in, and takes the trainer's own as it is.
        with replaced(self._trainer, eval_dataset=eval_dataset):
            return evaluate(None, *rest, **options)

    def get_eval_dataloader(self, get: Callable[..., Any], eval_dataset: Any = None) -> Any:
        data = self._trainer.eval_dataset if eval_dataset is None else eval_dataset
        data = self._trainer.eval_dataset[data] if isinstance(data, str) else data
        return self._evaluation(data) if isinstance(data, EVALUATED) else get(eval_dataset)

    def get_test_dataloader(self, get: Callable[..., Any], test_dataset: Any) -> Any:
        return self._evaluation(test_dataset) if isinstance(test_dataset, EVALUATED) else get(test_dataset)

    def _evaluation(self, data: Any) -> EvaluationBatches:
        trainer = self._trainer
        loader = padded_loader(data, self._loader, trainer.args.eval_batch_size)
        check_split(loader, _data_parallel_size(trainer))
        return EvaluationBatches(trainer, loader)
