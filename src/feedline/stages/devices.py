"""Moving the tensors in an item to page-locked memory, or to a GPU.

The current device is a setting of each thread, and a new thread has device 0. So the thread that copies makes every
call under the trainer's device: one stray call would take memory on GPU 0 from every rank of a job.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from feedline.core.context import Context
from feedline.core.stream import Cursor
from feedline.stages.maps import Map
from feedline.stages.nested_tensors import change_tensors


@dataclass(frozen=True)
class Pin:
    device: Any = None
    """The accelerator to pin for. `None` is the current one."""
    arrays: bool = True
    """Whether NumPy arrays become tensors."""

    __name__ = "current device"

    def for_current_device(self) -> Self:
        """Call this on the trainer's thread."""
        return replace(self, device=_with_index(self.device or _accelerator()))

    def __call__(self, item: Any) -> Any:
        import torch

        device = self.device or _accelerator()
        if device is None or not (backend := getattr(torch, device.type)).is_available():
            _say_once("pin_memory")
            return item
        with backend.device(device), _one_thread():
            return change_tensors(item, "pin_memory", _pinned, arrays=self.arrays)


@dataclass(frozen=True)
class ToDevice:
    device: Any

    @property
    def __name__(self) -> str:
        return str(self.device)

    def for_current_device(self) -> Self:
        """Call this on the trainer's thread."""
        return replace(self, device=_with_index(self.device))

    def __call__(self, item: Any) -> Any:
        import torch

        if self.device.type != "cuda":
            return change_tensors(item, "to", lambda part: part.to(self.device))
        if not torch.cuda.is_available():
            _say_once("to_device")
            return item
        with torch.cuda.device(self.device), _one_thread():
            return _to_cuda(item, torch.device("cuda", torch.cuda.current_device()))


@dataclass(frozen=True, eq=False, repr=False)
class DeviceMap(Map):
    """A map of `Pin` or `ToDevice`, which takes the trainer's device as soon as the trainer has chosen one.

    It looks when it is built, compiled and opened. A later opening, such as `cycle` makes, can be on another thread.
    """

    fn: Pin | ToDevice
    settled: list[Pin | ToDevice] = field(default_factory=list)
    """`fn` with the device's number, once that is known. The compiler's copies of the stage share the list."""

    def __post_init__(self) -> None:
        import torch

        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._settle()

    def _settle(self) -> Pin | ToDevice:
        if not self.settled and getattr((fn := self.fn.for_current_device()).device, "index", None) is not None:
            self.settled.append(fn)
        return self.settled[0] if self.settled else self.fn

    def open(self, ctx: Context, mark: Any) -> Cursor:
        return Map.open(replace(self, fn=self._settle()), ctx, mark)


def _with_index(device: Any) -> Any:
    """Give `"cuda"` the number of this thread's device. Asking would start CUDA, so only if it has started."""
    backend = getattr(sys.modules["torch"], device.type, None) if device and device.type != "cpu" else None
    if backend is not None and device.index is None and getattr(backend, "is_initialized", bool)():
        return type(device)(device.type, backend.current_device())
    return device


def _accelerator() -> Any:
    """The kind of device that this machine trains on, if memory can be pinned for it."""
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda")
    if not hasattr(torch, "accelerator") or not torch.accelerator.is_available():  # It came with torch 2.6.
        return None
    device = torch.accelerator.current_accelerator()
    return None if device is None or device.type == "mps" else device  # Apple's GPUs share the CPU's memory.


def _to_cuda(item: Any, device: Any) -> Any:
    import torch

    side, trainers = _side_stream(device), torch.cuda.default_stream(device)

    def move(part: Any) -> Any:
        if not (_is_dense(part) and part.is_cpu):
            # `record_stream` cannot reach inside it, or the trainer's stream may still be computing it.
            with torch.cuda.stream(trainers):
                return part.to(device)
        moved = _pinned(part).to(device, non_blocking=True)
        # Or the allocator would reuse the memory for the next copy while the trainer's kernels still read it.
        moved.record_stream(trainers)
        return moved

    with torch.cuda.stream(side):
        item = change_tensors(item, "to", move)
    # Waiting here, off the trainer's thread, makes the item safe on any stream and behind any later stage.
    side.synchronize()
    return item


def _is_dense(part: Any) -> bool:
    torch = sys.modules["torch"]
    return isinstance(part, torch.Tensor) and part.layout is torch.strided and not (part.is_nested or part.is_quantized)


def _pinned(part: Any) -> Any:
    if not isinstance(part, sys.modules["torch"].Tensor):
        return part.pin_memory()
    if not part.is_cpu:
        return part
    if _is_dense(part):
        # Pinning keeps the strides, and torch refuses to write to an expanded tensor, whose elements share memory.
        return (part.contiguous() if 0 in part.stride() else part).pin_memory()
    try:
        return part.pin_memory()
    except RuntimeError:  # Which of the other layouts can be pinned depends on torch's version. All can be moved.
        return part


@contextmanager
def _one_thread() -> Iterator[None]:
    """Torch would copy on all cores, which the workers need. Its own setting would also reach other threads."""
    sys.modules["torch"].get_num_threads()  # Torch sets a new thread's count on first use, which would undo ours.
    with _openmp().limit(limits=1):
        yield


@functools.cache
def _openmp() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="openmp")


@functools.cache
def _side_stream(device: Any) -> Any:
    return sys.modules["torch"].cuda.Stream(device)


@functools.cache
def _say_once(name: str) -> None:
    warnings.warn(f"{name} found no GPU, so it passes items through as they are.", stacklevel=2)
