"""The stages behind `items`: a user's sequence, dataset, iterable or generator function as a source."""

from feedline.stages.sources.indexed import Indexed
from feedline.stages.sources.kinds import checked_source, has_index, looks_indexed
from feedline.stages.sources.own_state import has_state, resumes_by_state
from feedline.stages.sources.shards import sharded
from feedline.stages.sources.streamed import Streamed

__all__ = [
    "Indexed",
    "Streamed",
    "checked_source",
    "has_index",
    "has_state",
    "looks_indexed",
    "resumes_by_state",
    "sharded",
]
