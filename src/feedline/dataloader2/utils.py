"""The name that TorchData keeps in `dataloader2.utils`."""

from dataclasses import dataclass

__all__ = ["WorkerInfo"]


@dataclass(frozen=True)
class WorkerInfo:
    """What a reading service's functions are told of the process that they run in."""

    num_workers: int
    worker_id: int
