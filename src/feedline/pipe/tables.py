"""`read_arrow` and `read_mds`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

from feedline.core.extras import require
from feedline.io.tables.arrow import Arrow
from feedline.io.tables.mds import Mds
from feedline.pipe import Pipe
from feedline.pipe.reading import Paths, ReadOptions, checked_columns, read_files


def read_arrow(
    paths: Paths, *, columns: Iterable[str] | None = None, indexed: bool = False, **options: Unpack[ReadOptions]
) -> Pipe[dict[str, Any]]:
    """Each row of Arrow or Feather files as a dict, or of a folder that Hugging Face's `save_to_disk` wrote.

    `indexed=True` gives a length, a whole shuffle and an instant resume. For URLs and for compressed batches, which
    have to be read whole, use `shuffle(blocks=...)`.

    >>> import pyarrow, pyarrow.feather
    >>> pyarrow.feather.write_feather(pyarrow.table({"x": [1, 2], "y": ["a", "b"]}), "a.feather")
    >>> list(fl.read_arrow("a.feather", columns=["y"]))
    [{'y': 'a'}, {'y': 'b'}]
    """
    require("pyarrow", "parquet", "read_arrow")
    return read_files("read_arrow", paths, Arrow(columns=checked_columns(columns)), options, indexed)


def read_mds(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    indexed: bool = False,
    allow_pickle: bool = False,
    **options: Unpack[ReadOptions],
) -> Pipe[dict[str, Any]]:
    r"""Each sample of Mosaic's MDS shards as a dict. Name their folder, its `index.json`, or the shards.

    JPEG and PNG columns stay bytes, for `decode_image`. A pickled column is refused without `allow_pickle=True`.
    `indexed=True` gives a length, a whole shuffle and an instant resume. For compressed shards, which have to be read
    whole, use `shuffle(blocks=...)`.

    >>> import pathlib, struct
    >>> header = b'{"column_names": ["n"], "column_encodings": ["uint8"], "column_sizes": [1]}'
    >>> offsets = [16 + len(header) + n for n in range(3)]
    >>> _ = pathlib.Path("a.mds").write_bytes(struct.pack("<4I", 2, *offsets) + header + b"\7\5")
    >>> [int(sample["n"]) for sample in fl.read_mds("a.mds")]
    [7, 5]
    """
    format = Mds(columns=checked_columns(columns), allow_pickle=bool(allow_pickle))
    return read_files("read_mds", paths, format, options, indexed)
