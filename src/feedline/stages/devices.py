"""Moving the tensors in an item to page-locked memory, or to a GPU."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Pin:
    device: Any
    arrays: bool = True
    """Whether NumPy arrays become tensors."""

    @property
    def __name__(self) -> str:
        return str(self.device)

    def __call__(self, item: Any) -> Any:
        import torch

        if not torch.cuda.is_available():
            _say_once("pin_memory")
            return item
        with torch.cuda.device(self.device):
            return _with_tensors(
                item, "pin_memory", lambda part: part.pin_memory() if _on_cpu(part) else part, self.arrays
            )


@dataclass(frozen=True)
class ToDevice:
    device: Any

    @property
    def __name__(self) -> str:
        return str(self.device)

    def __call__(self, item: Any) -> Any:
        import torch

        device = self.device
        if device.type != "cuda":
            return _with_tensors(item, "to", lambda part: part.to(device))
        if not torch.cuda.is_available():
            _say_once("to_device")
            return item
        side, trainers = _side_stream(device), torch.cuda.default_stream(device)

        def move(part: Any) -> Any:
            if not isinstance(part, torch.Tensor):
                # Its tensors are out of reach of `record_stream`, so they have to belong to the trainer's stream.
                with torch.cuda.stream(trainers):
                    return part.to(device)
            moved = (part.pin_memory() if part.is_cpu else part).to(device, non_blocking=True)
            # Or the allocator would reuse the memory for the next copy while the trainer's kernels still read it.
            moved.record_stream(trainers)
            return moved

        with torch.cuda.stream(side):
            item = _with_tensors(item, "to", move)
        # Waiting here, off the trainer's thread, makes the item safe on any stream and behind any later stage.
        side.synchronize()
        return item


def with_index(device: Any) -> Any:
    """The current CUDA device belongs to a thread, and the thread that copies would have device 0."""
    import torch

    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _on_cpu(part: Any) -> bool:
    return bool(getattr(part, "is_cpu", True))


@functools.cache
def _side_stream(device: Any) -> Any:
    return sys.modules["torch"].cuda.Stream(device)


@functools.cache
def _say_once(name: str) -> None:
    warnings.warn(f"{name} found no GPU, so it passes items through as they are.", stacklevel=2)


def _with_tensors(item: Any, method: str, change: Callable[[Any], Any], arrays: bool = True) -> Any:
    """A copy of a nest of containers, with `change` applied to tensors, numeric arrays and whatever has `method`."""
    torch, np = sys.modules["torch"], sys.modules.get("numpy")

    def visit(part: Any) -> Any:
        if arrays and np is not None and isinstance(part, np.ndarray) and part.dtype.kind in "biufc":
            return change(torch.from_numpy(np.require(part, part.dtype.newbyteorder("="), "CW")))
        if isinstance(part, MutableMapping):
            changed = copy.copy(part)
            changed.update({name: visit(value) for name, value in part.items()})
            return changed
        if callable(getattr(part, method, None)):
            return change(part)
        if isinstance(part, Mapping):
            return {name: visit(value) for name, value in part.items()}
        if isinstance(part, tuple) and hasattr(part, "_fields"):
            return type(part)(*map(visit, part))
        if type(part) in (list, tuple):
            return type(part)(map(visit, part))
        if isinstance(part, list | deque):
            parts = copy.copy(part)
            parts.clear()
            parts.extend(map(visit, part))
            return parts
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            copied = copy.copy(part)
            for field in dataclasses.fields(part):
                object.__setattr__(copied, field.name, visit(getattr(part, field.name)))
            return copied
        return part

    return visit(item)
