"""The methods that bring items to a device, and keep ranks in step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from feedline.core import checks
from feedline.core.buffers import BufferSize, buffer_spec
from feedline.core.extras import require
from feedline.pipe.base import PipeBase, T_co
from feedline.run.ranks.agreement import DEFAULT_LOOKAHEAD, DEFAULT_TIMEOUT
from feedline.run.ranks.fullsync import FullSync
from feedline.stages.devices import DeviceMap, Pin, ToDevice
from feedline.stages.prefetch import Prefetch

if TYPE_CHECKING:
    from feedline.pipe import Pipe


class Devices(PipeBase[T_co]):
    def pin_memory(self, *, depth: BufferSize = 2) -> Pipe[T_co]:
        """Copy each item's tensors to page-locked memory, on a thread that runs `depth` items ahead.

        Numeric NumPy arrays become tensors. Without a GPU, items pass through as they are, with one warning.

        >>> list(fl.items([{"id": 1}]).pin_memory())
        [{'id': 1}]
        """
        require("torch", "torch", "pin_memory()")
        return self._of(Prefetch(DeviceMap(self._stage, Pin(), "pin_memory", inline=True), buffer_spec(depth, "depth")))

    def to_device(self, device: Any, *, depth: BufferSize = 2) -> Pipe[T_co]:
        """Copy each item's tensors to `device` on a side CUDA stream, on a thread that runs `depth` items ahead.

        Numeric NumPy arrays become tensors. `"cuda"` is the current device at the time of this call or, if CUDA has
        not started by then, when the pipe is first run. Without a GPU, items for a CUDA device pass through as they
        are, with one warning.

        >>> next(iter(fl.items(range(4)).batch(2).collate().to_device("cpu")))
        tensor([0, 1])
        """
        torch = require("torch", "torch", "to_device()")
        try:
            device = torch.device("cuda", device) if type(device) is int else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f'device must be a torch.device or a name such as "cuda:0", not {device!r}.') from error
        move = ToDevice(device)
        return self._of(Prefetch(DeviceMap(self._stage, move, "to_device", inline=True), buffer_spec(depth, "depth")))

    def fullsync(self, timeout: float = DEFAULT_TIMEOUT, *, depth: BufferSize = DEFAULT_LOOKAHEAD) -> Pipe[T_co]:
        """End on all ranks as soon as one runs out or fails, for ranks that each bring data of their own.

        A `Loader` that splits the pipe over ranks does this anyway, and only takes the two settings from here. In a
        single process, items pass through.

        >>> list(fl.items("abc").fullsync(timeout=60))
        ['a', 'b', 'c']

        Args:
            timeout: The seconds to wait for the other ranks.
            depth: How far to read ahead, so that one exchange between the ranks serves many steps.
        """
        return self._of(FullSync(self._stage, checks.seconds("timeout", timeout), buffer_spec(depth, "depth")))
