"""Composable data pipelines for training loops that resume exactly."""

from feedline.core.buffers import DEFAULT_BUFFER, UNBOUNDED_BUFFER, BufferSpec
from feedline.core.errors import DataError, FeedlineError, StateError, WorkerError
from feedline.insight.profile import profile
from feedline.io.images import decode_image
from feedline.io.remote import NetworkError
from feedline.loader import Loader
from feedline.pipe import Pipe
from feedline.pipe.branching import traverse
from feedline.pipe.download import download
from feedline.pipe.merging import mix
from feedline.pipe.readers import (
    files,
    read_bytes,
    read_csv,
    read_json,
    read_jsonl,
    read_lines,
    read_parquet,
    read_tar,
    read_tfrecord,
    read_webdataset,
    read_zip,
)
from feedline.pipe.sources import items
from feedline.pipe.tokens import read_tokens
from feedline.pipe.writing import write_shards
from feedline.run.lanes.merge import merge_states
from feedline.stages.text.causal_lm import causal_lm
from feedline.workers.per_worker import per_worker

__all__ = [
    "DEFAULT_BUFFER",
    "UNBOUNDED_BUFFER",
    "BufferSpec",
    "DataError",
    "FeedlineError",
    "Loader",
    "NetworkError",
    "Pipe",
    "StateError",
    "WorkerError",
    "causal_lm",
    "decode_image",
    "download",
    "files",
    "items",
    "merge_states",
    "mix",
    "per_worker",
    "profile",
    "read_bytes",
    "read_csv",
    "read_json",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_tar",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "read_zip",
    "traverse",
    "write_shards",
]
