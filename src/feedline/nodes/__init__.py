"""`torchdata.nodes` on feedline's stages. A chain of these nodes runs as one plan."""

from feedline.nodes.adapters import IterableWrapper, MapStyleWrapper, SamplerWrapper
from feedline.nodes.base import BaseNode, Stateful, T
from feedline.nodes.loader import Loader
from feedline.nodes.mixing import MultiNodeWeightedSampler, StopCriteria
from feedline.nodes.ordering import Cycler, Header, Shuffler
from feedline.nodes.transforms import Batcher, Filter, Mapper, ParallelMapper, PinMemory, Prefetcher, Unbatcher

__all__ = [
    "BaseNode",
    "Batcher",
    "Cycler",
    "Filter",
    "Header",
    "IterableWrapper",
    "Loader",
    "MapStyleWrapper",
    "Mapper",
    "MultiNodeWeightedSampler",
    "ParallelMapper",
    "PinMemory",
    "Prefetcher",
    "SamplerWrapper",
    "Shuffler",
    "Stateful",
    "StopCriteria",
    "T",
    "Unbatcher",
]
