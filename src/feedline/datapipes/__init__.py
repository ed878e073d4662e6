"""TorchData's DataPipes on feedline's stages. A graph of datapipes becomes a native plan each time it is run."""

from feedline.datapipes import iter, map, utils
from feedline.datapipes.base import DataChunk, IterDataPipe, MapDataPipe, functional_datapipe
from feedline.datapipes.graph import traverse, traverse_dps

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
