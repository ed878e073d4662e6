"""TorchData's `DataLoader2` and its reading services, on `feedline.Loader`."""

from feedline.dataloader2.graph import find_dps, replace_dp
from feedline.dataloader2.loader import DataLoader2, DataLoader2Iterator, PauseIteration, ShuffleSpec
from feedline.dataloader2.reading_service import (
    CheckpointableReadingServiceInterface,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    PrototypeMultiProcessingReadingService,
    ReadingServiceInterface,
    SequentialReadingService,
)

__all__ = [
    "CheckpointableReadingServiceInterface",
    "DataLoader2",
    "DataLoader2Iterator",
    "DistributedReadingService",
    "InProcessReadingService",
    "MultiProcessingReadingService",
    "PauseIteration",
    "PrototypeMultiProcessingReadingService",
    "ReadingServiceInterface",
    "SequentialReadingService",
    "ShuffleSpec",
    "find_dps",
    "replace_dp",
]
