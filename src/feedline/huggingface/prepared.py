"""A loader in the form of one that `Accelerator.prepare` has returned."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from feedline import Loader
from feedline.huggingface.ranks import gather_real
from feedline.loader import compiled_of, items_left

_END = object()


def as_tensors(batch: Any) -> Any:
    """The batch with its numeric NumPy arrays as tensors, which is what `collate()` leaves to do."""

    def is_numeric(part: Any) -> bool:
        return isinstance(part, np.ndarray) and part.dtype.kind in "biufc"

    return recursively_apply(
        lambda part: torch.from_numpy(np.require(part, requirements=["C", "W"])), batch, test_type=is_numeric
    )


class Prepared:
    """Hands a loader's batches over, and tells Accelerate which is the last of a pass and which are padding.

    Accelerate ends a gradient accumulation at the last batch, so it has to be told before that batch is used. Where no
    length tells, this reads one batch further to find out, and meanwhile answers `own_state` from before that batch.
    """

    end_of_dataloader = False
    remainder = -1
    """With `end_of_dataloader`, what Accelerate asks of the loader that is being read."""

    def __init__(
        self, accelerator: Any, loader: Any, convert: Callable[[Any], Any], last_matters: Callable[[], bool]
    ) -> None:
        """`last_matters` says whether it is worth reading ahead to know the last batch."""
        self._accelerator, self._loader, self._convert = accelerator, loader, convert
        self._last_matters = last_matters
        layout = compiled_of(loader).layout if isinstance(loader, Loader) else None
        self._padded_rank = layout.rank if layout is not None and layout.uneven == "pad" else None
        """The loader's rank, if its items are `(batch, is_padding)`."""
        self._is_padding = False
        self._state_behind: dict[str, Any] | None = None
        if self.is_padded:
            _gather_without_padding(accelerator)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        gradients = self._accelerator.gradient_state
        self.end_of_dataloader, self._state_behind = False, None
        gradients._add_dataloader(self)
        try:
            for item in self._items():
                batch, self._is_padding = (item, False) if self._padded_rank is None else item
                yield self._convert(batch)
                del item, batch
        finally:
            gradients._remove_dataloader(self)

    def _items(self) -> Iterator[Any]:
        items = iter(self._loader)
        left = items_left(self._loader) if isinstance(self._loader, Loader) else None
        if left is not None:
            return self._counting(items, left)
        return self._reading_ahead(items) if self._last_matters() else items

    def _counting(self, items: Iterator[Any], left: float) -> Iterator[Any]:
        for item in items:
            left -= 1
            self.end_of_dataloader = not left
            yield item
            del item

    def _reading_ahead(self, items: Iterator[Any]) -> Iterator[Any]:
        item = next(items, _END)
        while item is not _END:
            self._state_behind = self._loader.state_dict()
            try:
                following = next(items, _END)
            except Exception:
                yield item  # The error belongs to the next batch.
                raise
            self.end_of_dataloader = following is _END
            yield item
            item = following
        self._state_behind = None

    def own_state(self) -> dict[str, Any]:
        """This rank's state after the last batch handed over."""
        return self._state_behind or self._loader.state_dict()

    def load_own_state(self, state: Mapping[str, Any], **options: Any) -> None:
        self._loader.load_state_dict(state, **options)
        self._state_behind = None

    @property
    def is_padded(self) -> bool:
        return self._padded_rank is not None

    def gather(self, data: Any, use_gather_object: bool = False) -> Any:
        """The results of all ranks for this step, without those of padding."""
        assert self._padded_rank is not None
        return gather_real(self._accelerator, data, self._padded_rank, self._is_padding, as_objects=use_gather_object)


def _gather_without_padding(accelerator: Any) -> None:
    """Make `gather_for_metrics` leave out padding while a padded loader is being read.

    Its own way is to cut rows off the last step, but padding can fill a rank's batches of several steps.
    """
    if "gather_for_metrics" in vars(accelerator):
        return
    original = accelerator.gather_for_metrics

    def gather_for_metrics(input_data: Any, use_gather_object: bool = False) -> Any:
        active = accelerator.gradient_state.active_dataloader
        gather = active.gather if isinstance(active, Prepared) and active.is_padded else original
        return gather(input_data, use_gather_object=use_gather_object)

    accelerator.gather_for_metrics = gather_for_metrics
