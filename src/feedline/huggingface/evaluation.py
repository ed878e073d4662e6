"""The Trainer's `evaluate` and `predict` over a pipe or a loader, with each example counted once."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from feedline import Loader, Pipe
from feedline.core.stage import ENDLESS, WHOLE, pinned
from feedline.huggingface.batches import model_inputs
from feedline.huggingface.patching import replaced
from feedline.huggingface.prepared import Prepared
from feedline.loader import compiled_of, plan_of, rebuilt
from feedline.stages.sharding import ShardingFilter
from feedline.torch.dataset import PipeDataset

EVALUATED = (Loader, Pipe, PipeDataset)
"""What `evaluate` and `predict` take beside the Trainer's own kinds of dataset."""


def padded_loader(data: Loader[Any] | Pipe[Any] | PipeDataset[Any], train: Loader[Any], batch_size: int) -> Loader[Any]:
    """A loader that gives all of `data` to the ranks of the training loader, in equally many steps."""
    if isinstance(data, PipeDataset):
        data = data.pipe.batch(batch_size)
    if not isinstance(data, Loader):
        layout = compiled_of(train).layout
        data = Loader(data, rank=layout.rank, world_size=layout.world_size, group=layout.group)
    plan = plan_of(data)
    if plan.length(WHOLE) == ENDLESS:
        raise ValueError("This pipe is endless, so an evaluation over it would never end.\nCut it with header(n).")
    if compiled_of(data).layout.uneven == "pad":
        return data
    # Dealing out whole batches keeps the predictions in the pipe's order, and the loss equal on any number of ranks.
    return rebuilt(data, plan if pinned(plan) else ShardingFilter(plan), uneven="pad")


class _Examples:
    """The Trainer reports the length of this as the number of examples, which is known once they have been read."""

    count: int | None = None

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("The examples have not been counted yet.")
        return self.count


class EvaluationBatches:
    """What the Trainer takes for the dataloader of one evaluation."""

    def __init__(self, trainer: Any, loader: Loader[Any]) -> None:
        self._trainer, self._loader = trainer, loader
        self._batches = Prepared(
            trainer.accelerator, loader, partial(model_inputs, trainer), lambda: trainer.args.batch_eval_metrics
        )
        self.dataset = _Examples()
        self._rows = 0
        self._loss_is_next = False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        from transformers.trainer_pt_utils import find_batch_size

        trainer, count = self._trainer, 0
        predict = trainer.prediction_step

        def prediction_step(*arguments: Any, **options: Any) -> Any:
            loss, *rest = predict(*arguments, **options)
            self._loss_is_next = loss is not None
            return loss, *rest

        self._loader.set_epoch(0)
        # Averaged over all ranks' tokens, a batch's loss would depend on the padding beside it.
        with (
            self._loader,
            replaced(trainer, prediction_step=prediction_step, gather_function=self._gather),
            replaced(trainer.args, average_tokens_across_devices=False),
        ):
            for batch in self._batches:
                if (rows := find_batch_size(batch)) is None:  # type: ignore[no-untyped-call]
                    raise TypeError(
                        "An evaluation takes batches, and this item has no array or tensor with rows.\n"
                        "End the pipe with batch(n), and perhaps collate()."
                    )
                self._rows = rows
                count += int(self._batches.gather(torch.tensor(self._rows, device=trainer.args.device)).sum())
                yield batch
        self.dataset.count = count

    def _gather(self, data: Any) -> Any:
        if self._loss_is_next:
            # The Trainer weighs the loss by the batch size in its arguments, which need not be this batch's.
            data, self._loss_is_next = data.mean().repeat(self._rows), False
        return self._batches.gather(data, self._trainer.args.eval_use_gather_object)
