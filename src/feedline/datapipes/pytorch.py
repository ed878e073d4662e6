"""What torch's DataLoader needs of a datapipe. Nothing here imports torch before the program has.

The DataLoader treats a registered class as one of its own datapipes: it walks the graph, and calls `set_shuffle`,
`set_seed` and `apply_sharding` on whatever has them, with a seed that all workers and ranks share.
"""

from __future__ import annotations

import copy
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

_introduced: set[type] = set()


def installed(module: str = "torch") -> Any:
    """Import a part of torch, or return `None` where there is no torch."""
    found = sys.modules["torch"] if "torch" in sys.modules else importlib.util.find_spec("torch")
    return found and importlib.import_module(module)


def _data(name: str) -> Any:
    return getattr(sys.modules.get("torch.utils.data"), name, None)


def introduce(cls: type) -> None:
    if cls not in _introduced and (stream := _data("IterableDataset")) is not None:
        _introduced.add(cls)
        stream.register(cls)
        (_data("IterDataPipe") or stream).register(cls)


def traversal_step(datapipe: Any, inputs_of: Callable[[Any], list[Any]]) -> Any:
    """How a datapipe pickles while torch walks a graph by pickling it. At other times, `None`."""
    hook = getattr(_data("IterDataPipe"), "reduce_ex_hook", None)
    if hook is None:
        return None
    try:
        return hook(datapipe)
    except NotImplementedError:
        return list, (inputs_of(datapipe),)


def worker_serving(datapipe: object) -> Any:
    """The `WorkerInfo` of this process, if it is a DataLoader's worker and `datapipe` is the loader's dataset."""
    info = (_data("get_worker_info") or type(None))()
    if info is None or info.dataset is datapipe:
        return info
    wrapped = type(info.dataset).__name__.endswith("SerializationWrapper")
    return info if wrapped and any(value is datapipe for value in vars(info.dataset).values()) else None


def as_only_worker(step: Callable[[], Any]) -> Callable[[], Any]:
    """Make `get_worker_info()` report one worker during `step`.

    A user's datapipe that took its worker's part by itself, and was then split by feedline, would lose records.
    """
    info = (_data("get_worker_info") or type(None))()
    home = sys.modules.get("torch.utils.data._utils.worker")
    if info is None or info.num_workers == 1 or home is None:
        return step
    alone = copy.copy(info)
    for name, value in (("id", 0), ("num_workers", 1), ("seed", info.seed - info.id)):
        object.__setattr__(alone, name, value)

    def masked() -> Any:
        vars(home)["_worker_info"] = alone
        try:
            return step()
        finally:
            vars(home)["_worker_info"] = info

    return masked


def fresh_seed() -> int:
    """A seed for an unseeded pass. It follows `torch.manual_seed`, as ported programs expect."""
    torch = sys.modules.get("torch")
    if torch is None:
        return int.from_bytes(os.urandom(6), "little")
    return int(torch.randint(2**48, (), device="cpu"))
