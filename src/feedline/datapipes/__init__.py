"""TorchData's DataPipes on feedline's stages. A graph of datapipes becomes a native plan each time it is run."""

from feedline.datapipes import iter, map, running, utils
from feedline.datapipes.base import DataChunk, IterDataPipe, MapDataPipe, functional_datapipe, set_runner
from feedline.datapipes.graph import traverse, traverse_dps

set_runner(running)

__all__ = [
    "DataChunk",
    "IterDataPipe",
    "MapDataPipe",
    "functional_datapipe",
    "iter",
    "map",
    "traverse",
    "traverse_dps",
    "utils",
]
