"""What all readers share: their options, and the choice between streaming files and indexing them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias, TypedDict

from feedline.core import checks
from feedline.core.skips import DEFAULT_MAX_SKIPS, OnError, skip_policy
from feedline.core.stage import Stage
from feedline.io.formats.format import Format
from feedline.io.indexing.building import indexed_read
from feedline.io.listing import Path, Patterns, list_files
from feedline.io.reading.opening import Storage
from feedline.io.reading.stage import Files, read_stage, with_selected_files
from feedline.pipe import Pipe
from feedline.pipe.base import stage_of

Paths: TypeAlias = "Patterns | Pipe[Any]"

MAX_CONCURRENCY = 1024


class ReadOptions(TypedDict, total=False):
    """What every reader takes."""

    storage_options: Mapping[str, Any] | None
    """fsspec's options for URLs, and `timeout` and `retries`."""
    cache_dir: Path | None
    """Keep whole downloads in this folder."""
    cache_bytes: int | None
    """The most that `cache_dir` may hold."""
    concurrency: int | None
    """How many requests may be under way: for the records of an indexed reader, and else for the next files."""
    interleave: int
    """Read this many files at once, one record from each in turn. The default is 1."""
    on_error: OnError
    """With "skip" or a function, pass over a bad record, or the rest of a damaged file. Never a network failure."""
    max_skips: int | None
    """The skips allowed in a pass, 1,000 by default. `None` removes the limit."""
    max_record_bytes: int
    """The largest record, once unpacked: by default 256 MiB of text, or 1 GiB in other formats."""


def read_files(title: str, paths: Paths, format: Format, options: ReadOptions, indexed: bool = False) -> Pipe[Any]:
    """The pipe of a reader that is called `title`."""
    refuse_unknown(title, options, ReadOptions.__optional_keys__)
    interleave = checks.positive("interleave", options.get("interleave", 1))
    policy = skip_policy(options.get("on_error", "raise"), options.get("max_skips", DEFAULT_MAX_SKIPS))
    limit = checks.positive("max_record_bytes", options.get("max_record_bytes", format.max_record_bytes))
    format = replace(format, max_record_bytes=limit)
    storage = storage_of(options)
    source, format = with_selected_files(paths_stage(paths, storage), format, storage)
    if not indexed and format.can_stream:
        return Pipe(read_stage(source, title, format, interleave, policy, storage))
    reader = f"{title}(indexed=True)" if format.can_stream else title
    advice = "Put shuffle() after the reader: it permutes the records of all files."
    if interleave > 1:
        raise ValueError(f"{reader} takes no interleave.\n{advice}")
    if not isinstance(source, Files):
        raise ValueError(f"{reader} takes paths or files(...) as they are.\n{advice}")
    storage = replace(storage, options=storage.options or source.storage_options)
    return Pipe(indexed_read(title, source.listing, format, storage, policy))


def paths_stage(paths: Paths, storage: Storage) -> Stage:
    if is_pipe(paths):
        return stage_of("paths", paths)
    return Files(list_files(paths, storage.options, storage.cache_dir), storage.options)


def checked_columns(columns: Iterable[str] | None) -> tuple[str, ...] | None:
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}].")
    if columns is not None and not (columns := tuple(columns)):
        raise ValueError("columns must name a column. None reads all of them.")
    return columns


def refuse_unknown(title: str, options: Mapping[str, Any], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            raise TypeError(f"{title}() got an unexpected keyword argument {name!r}")


def is_pipe(paths: object) -> bool:
    return isinstance(paths, Pipe) or hasattr(type(paths), "__feedline_pipe__")


def storage_of(options: ReadOptions) -> Storage:
    folder, most = options.get("cache_dir"), options.get("cache_bytes")
    if most is not None and folder is None:
        raise ValueError("cache_bytes limits the size of cache_dir, which is not given.")
    return Storage(
        checked_storage_options(options.get("storage_options")),
        None if folder is None else os.path.abspath(os.path.expanduser(folder)),
        None if most is None else checks.positive("cache_bytes", most),
        None if (at_once := options.get("concurrency")) is None else _concurrency(at_once),
    )


def checked_storage_options(storage_options: Any) -> Mapping[str, Any] | None:
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    return storage_options


def _concurrency(value: object) -> int:
    if (count := checks.positive("concurrency", value)) > MAX_CONCURRENCY:
        raise ValueError(f"concurrency may be {MAX_CONCURRENCY:,} at most, not {count:,}: each request takes a thread.")
    return count
