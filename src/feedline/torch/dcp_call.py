"""Finding out what `torch.distributed.checkpoint` wants a `state_dict()` for.

The library calls that one method both to save and to load. To load, it reads only the keys that it is shown, and fails
on one that the checkpoint lacks. It passes no argument that says which of the two it is doing, or from where. So an
entry whose keys depend on the job that saved it has to look at the call that it is in.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

_LIBRARY = "torch.distributed.checkpoint"


def _callers_in(module: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == f"{_LIBRARY}.{module}":
            yield frame
        frame = frame.f_back


def is_saving() -> bool:
    return any(_callers_in("state_dict_saver"))


def keys_being_loaded() -> list[str] | None:
    """The full keys in the checkpoint that a caller is loading, or `None` if there is no such caller.

    Where it can be seen, only those under the top-level name whose turn it is.
    """
    frames = [frame.f_locals for frame in _callers_in("state_dict_loader")]
    reader = next((names["storage_reader"] for names in frames if names.get("storage_reader") is not None), None)
    if reader is None:
        return None
    name = next((names["key"] for names in frames if "key" in names), None)
    return [key for key in reader.read_metadata().state_dict_metadata if name is None or key.startswith(f"{name}.")]
