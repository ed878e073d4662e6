"""`files`, and the readers that turn files into records."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack

from feedline.core import checks
from feedline.core.extras import require
from feedline.io.formats.json_document import JsonDocument
from feedline.io.formats.jsonl import JsonLines
from feedline.io.formats.lines import Lines
from feedline.io.formats.parquet import Parquet
from feedline.io.formats.table import table_format
from feedline.io.formats.tar import Tar, WebDataset
from feedline.io.formats.tfrecord import TFRecord
from feedline.io.formats.whole import Whole
from feedline.io.formats.zip import Zip
from feedline.io.listing import Patterns, list_files
from feedline.io.reading.stage import Files
from feedline.io.tables.parquet import IndexedParquet
from feedline.pipe import Pipe
from feedline.pipe.reading import Paths, ReadOptions, checked_columns, checked_storage_options, is_pipe, read_files


def files(patterns: Patterns, *, storage_options: Mapping[str, Any] | None = None) -> Pipe[str]:
    """The files that a path, folder, glob, brace pattern or URL names, or a list of those.

    They are listed now, and it is an error if one of the patterns matches nothing. The matches of a folder or glob are
    sorted, and lists and braces keep the order in which they are written. The pipe is indexed, so `shuffle()` permutes
    all of it. Every reader takes this pipe, or the same patterns, and then the `ReadOptions`.

    >>> _ = fl.write_shards(range(3), "data/{:02d}.jsonl", max_items=1)
    >>> list(fl.files("data/{01..02}.jsonl"))
    ['data/01.jsonl', 'data/02.jsonl']
    """
    if is_pipe(patterns):
        raise TypeError("files() takes paths and patterns, not a pipe.\nPass the pipe of paths to the reader itself.")
    return Pipe(Files(list_files(patterns, checked_storage_options(storage_options)), storage_options))


def read_lines(paths: Paths, *, encoding: str | None = None, **options: Unpack[ReadOptions]) -> Pipe[str]:
    r"""Each line of text, without its line end. The text is UTF-8, unless a byte-order mark or `encoding` differs.

    >>> from pathlib import Path
    >>> _ = Path("a.txt").write_bytes(b"one\r\n\r\nthree")
    >>> list(fl.read_lines("a.txt"))
    ['one', '', 'three']
    """
    return read_files("read_lines", paths, Lines(encoding=_encoding(encoding)), options)


def read_jsonl(
    paths: Paths, *, indexed: bool = False, encoding: str | None = None, **options: Unpack[ReadOptions]
) -> Pipe[Any]:
    r"""The JSON value on each line that is not blank, as Python's `json` would give it.

    `indexed=True` gives uncompressed files a length, a whole shuffle and an instant resume.

    >>> from pathlib import Path
    >>> _ = Path("a.jsonl").write_text('{"x": 1}\n\n{"x": NaN}\n')
    >>> list(fl.read_jsonl("a.jsonl"))
    [{'x': 1}, {'x': nan}]
    """
    return read_files("read_jsonl", paths, JsonLines(encoding=_encoding(encoding)), options, indexed)


def read_json(paths: Paths, *, encoding: str | None = None, **options: Unpack[ReadOptions]) -> Pipe[Any]:
    """The elements of a file that holds a JSON array, parsed one by one. Any other document is one record.

    >>> from pathlib import Path
    >>> _ = Path("a.json").write_text('[{"x": 1}, {"x": 2}]')
    >>> list(fl.read_json("a.json"))
    [{'x': 1}, {'x': 2}]
    """
    return read_files("read_json", paths, JsonDocument(encoding=_encoding(encoding)), options)


def read_csv(
    paths: Paths,
    *,
    header: bool | Iterable[str] = True,
    types: Mapping[Any, Callable[[str], Any]] | None = None,
    delimiter: str | None = None,
    quoting: int | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
    **options: Unpack[ReadOptions],
) -> Pipe[Any]:
    r"""Each row of a CSV or TSV file that is not empty, as a dict of strings.

    `header=False` gives lists, and `header=[...]` names the columns of a file that does not. `types` converts columns,
    by name or for lists by index; an empty cell becomes `None`. The delimiter and a title above the header are worked
    out for each file. Where that is in doubt, an error asks for `delimiter` or `skip_rows`, which counts lines.
    With `quoting=csv.QUOTE_NONE`, quotes are plain text.

    >>> from pathlib import Path
    >>> _ = Path("a.csv").write_text("code;size\n007;3\nNA;\n")
    >>> list(fl.read_csv("a.csv", types={"size": int}))
    [{'code': '007', 'size': 3}, {'code': 'NA', 'size': None}]
    """
    table = table_format(header, types, delimiter, quoting, skip_rows)
    return read_files("read_csv", paths, replace(table, encoding=_encoding(encoding)), options)


def read_parquet(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    row_groups: Iterable[int] | None = None,
    batch_size: int | None = None,
    indexed: bool = False,
    **options: Unpack[ReadOptions],
) -> Pipe[Any]:
    """Each row as a dict, or with `batch_size`, Arrow record batches of that many rows at most.

    Only the given `columns` and `row_groups` of each file are read. `indexed=True` gives a length and an instant
    resume, and `shuffle(blocks=...)` after it reads each row group once.

    >>> _ = fl.write_shards([{"x": 1, "y": "a"}, {"x": 2, "y": "b"}], "a.parquet")
    >>> list(fl.read_parquet("a.parquet", columns=["y"]))
    [{'y': 'a'}, {'y': 'b'}]
    """
    require("pyarrow.parquet", "parquet", "read_parquet")
    if indexed and batch_size is not None:
        raise ValueError("indexed=True gives single rows.\nLeave out batch_size, and use batch().")
    parquet = (IndexedParquet if indexed else Parquet)(
        columns=checked_columns(columns),
        row_groups=None if row_groups is None else tuple(checks.non_negative("row_groups", n) for n in row_groups),
        batch_size=None if batch_size is None else checks.positive("batch_size", batch_size),
    )
    return read_files("read_parquet", paths, parquet, options, indexed)


def read_tfrecord(
    paths: Paths, *, raw: bool = False, indexed: bool = False, **options: Unpack[ReadOptions]
) -> Pipe[Any]:
    """Each `Example` or `SequenceExample` as a dict, or with `raw=True` as bytes. Checksums are verified.

    A feature is a NumPy array of int64 or float32, or a list of bytes. A sequence is a list of features.
    `indexed=True` gives uncompressed files a length, a whole shuffle and an instant resume.

    >>> record = "0e00000000000000 c5e5693f 0a0c0a0a0a017812051a030a0107 98993925"
    >>> from pathlib import Path
    >>> _ = Path("a.tfrecord").write_bytes(bytes.fromhex(record))
    >>> list(fl.read_tfrecord("a.tfrecord"))
    [{'x': array([7])}]
    """
    require("google_crc32c", "tfrecord", "read_tfrecord")
    return read_files("read_tfrecord", paths, TFRecord(raw=raw), options, indexed)


def read_webdataset(paths: Paths, *, indexed: bool = False, **options: Unpack[ReadOptions]) -> Pipe[dict[str, Any]]:
    """The samples of tar shards: dicts of `__key__`, `__url__`, and bytes by extension.

    Members in a row whose names agree up to the first dot of the base name make one sample. `indexed=True` gives
    uncompressed shards a length, a whole shuffle and an instant resume.

    >>> _ = fl.write_shards([{"__key__": "cat", "txt": "meow", "cls": 3}], "a.tar")
    >>> list(fl.read_webdataset("a.tar"))
    [{'__key__': 'cat', '__url__': 'a.tar', 'txt': b'meow', 'cls': b'3'}]
    """
    return read_files("read_webdataset", paths, WebDataset(), options, indexed)


def read_tar(paths: Paths, *, indexed: bool = False, **options: Unpack[ReadOptions]) -> Pipe[tuple[str, bytes]]:
    """Each regular file in tar archives as `(path, bytes)`. The path is the archive's, then the member's name.

    >>> _ = fl.write_shards([{"__key__": "cat", "txt": "meow"}], "a.tar.gz")
    >>> list(fl.read_tar("a.tar.gz"))
    [('a.tar.gz/cat.txt', b'meow')]
    """
    return read_files("read_tar", paths, Tar(), options, indexed)


def read_zip(paths: Paths, **options: Unpack[ReadOptions]) -> Pipe[tuple[str, bytes]]:
    """Each file in zip archives as `(path, bytes)`. The path is the archive's, then the member's name.

    >>> import zipfile
    >>> with zipfile.ZipFile("a.zip", "w") as archive:
    ...     archive.writestr("cat.txt", "meow")
    >>> list(fl.read_zip("a.zip"))
    [('a.zip/cat.txt', b'meow')]
    """
    return read_files("read_zip", paths, Zip(), options)


def read_bytes(paths: Paths, *, decompress: bool = True, **options: Unpack[ReadOptions]) -> Pipe[tuple[str, bytes]]:
    """Each whole file as `(path, bytes)`. A compressed one is unpacked, unless `decompress` is false.

    Unless errors are skipped, the pipe keeps the length and the index of its paths. `concurrency` says how many
    URLs are fetched at a time.

    >>> from pathlib import Path
    >>> _ = Path("cat.txt").write_text("meow")
    >>> list(fl.read_bytes("cat.txt"))
    [('cat.txt', b'meow')]
    """
    return read_files("read_bytes", paths, Whole(decompress=decompress), options)


def _encoding(name: str | None) -> str | None:
    if name is not None:
        try:
            "".encode(name)
            codecs.getincrementaldecoder(name)
        except LookupError:
            raise ValueError(f'encoding={name!r} is not a text encoding, such as "utf-8" or "cp1252".') from None
    return name
