"""Composable data pipelines for training loops that resume exactly."""

from feedline.core.buffers import DEFAULT_BUFFER, UNBOUNDED_BUFFER, BufferSpec
from feedline.core.errors import DataError, FeedlineError, StateError, WorkerError
from feedline.core.origins import Origin
from feedline.io.audio import decode_audio
from feedline.io.images import center_crop, decode_image, random_resized_crop
from feedline.io.normalizing import normalize
from feedline.io.remote import NetworkError
from feedline.io.video import decode_video
from feedline.loader import Loader
from feedline.loader.profile import profile
from feedline.loader.writing import write_shards
from feedline.pipe import Pipe
from feedline.pipe.branching import traverse
from feedline.pipe.download import download
from feedline.pipe.image_folder import image_folder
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
from feedline.pipe.tables import read_arrow, read_mds
from feedline.pipe.tokens import read_tokens
from feedline.pipe.weights import schedule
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
    "Origin",
    "Pipe",
    "StateError",
    "WorkerError",
    "causal_lm",
    "center_crop",
    "decode_audio",
    "decode_image",
    "decode_video",
    "download",
    "files",
    "image_folder",
    "items",
    "merge_states",
    "mix",
    "normalize",
    "per_worker",
    "profile",
    "random_resized_crop",
    "read_arrow",
    "read_bytes",
    "read_csv",
    "read_json",
    "read_jsonl",
    "read_lines",
    "read_mds",
    "read_parquet",
    "read_tar",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "read_zip",
    "schedule",
    "traverse",
    "write_shards",
]
