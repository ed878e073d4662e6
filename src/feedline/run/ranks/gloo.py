"""Agreeing through torch.distributed, over a gloo group of our own that never meets the trainer's collectives."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from feedline.core import seeds
from feedline.run.ranks.transport import Operation, Reduce, Transport, poll

# Waiting is timed where the consumer waits. An exchange may rightly stay open while every rank validates for hours.
_PATIENCE = timedelta(days=365)
_CONNECTING = timedelta(minutes=10)

_connecting = threading.Lock()
"""Keeps a rank from being counted twice at a rendezvous."""


class GlooTransport(Transport):
    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()

    def connect(self, name: str, given_up: Callable[[], bool]) -> Reduce:
        dist: Any = importlib.import_module("torch.distributed")
        store = _store_of(dist, self._group)
        with _connecting:
            # Connecting takes all the ranks, so they have all done it equally often, whatever each has tried alone.
            connections = f"{name}/connections of {self.rank}"
            name = f"{name}/{store.add(connections, 0)}"
            arrivals = f"{name}/arrivals"
            store.add(arrivals, 1)
            # gloo's own rendezvous could not be given up, and would keep the trainer from using the store meanwhile.
            poll(lambda: given_up() or store.add(arrivals, 0) >= self.size, 0.1)
            if store.add(arrivals, 0) < self.size:
                if store.add(arrivals, -1) < self.size - 1:
                    raise ConnectionError("The pass ended before all the ranks had come.")
                store.add(arrivals, 1)
            store.add(connections, 1)
            gloo = dist.ProcessGroupGloo(dist.PrefixStore(name, store), self.rank, self.size, _CONNECTING)
        return partial(_reduce, gloo)


def _store_of(dist: Any, group: Any) -> Any:
    """A store that only the group's members use. Up to torch 2.9, the groups of one `split_group` share theirs."""
    if hasattr(group, "get_group_store"):
        store = group.get_group_store()
    else:  # Before torch 2.9.
        store = dist.distributed_c10d._get_process_group_store(group)
    try:
        members = dist.get_process_group_ranks(group)
    except KeyError:  # A group that was built by hand, on a store of its own.
        return store
    return dist.PrefixStore(f"ranks {seeds.key(*members):x}", store)


def _reduce(gloo: Any, values: list[int], operation: Operation) -> list[int]:
    import torch
    import torch.distributed as dist

    options = dist.AllreduceOptions()
    options.reduceOp, options.timeout = getattr(dist.ReduceOp, operation), _PATIENCE
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
    work = gloo.allreduce([tensor], options)
    poll(work.is_completed, 0.02)
    work.wait()
    return tensor.tolist()
