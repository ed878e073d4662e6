"""Composable data pipelines for training loops that resume exactly."""

from feedline.core.buffers import DEFAULT_BUFFER, UNBOUNDED_BUFFER, BufferSpec
from feedline.core.errors import DataError, FeedlineError, StateError, WorkerError
from feedline.loader import Loader
from feedline.pipe import Pipe
from feedline.pipe.sources import items
from feedline.workers.per_worker import per_worker

__all__ = [
    "DEFAULT_BUFFER",
    "UNBOUNDED_BUFFER",
    "BufferSpec",
    "DataError",
    "FeedlineError",
    "Loader",
    "Pipe",
    "StateError",
    "WorkerError",
    "items",
    "per_worker",
]
