"""The datapipes that give items by key."""

from feedline.datapipes.base import MapDataPipe
from feedline.datapipes.map.combining import Batcher, Concater, Mapper, Shuffler, UnZipper, Zipper
from feedline.datapipes.map.sources import InMemoryCacheHolder, IterToMapConverter, SequenceWrapper

__all__ = [
    "Batcher",
    "Concater",
    "InMemoryCacheHolder",
    "IterToMapConverter",
    "MapDataPipe",
    "Mapper",
    "SequenceWrapper",
    "Shuffler",
    "UnZipper",
    "Zipper",
]
