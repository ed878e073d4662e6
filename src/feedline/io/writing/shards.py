"""Cutting a stream of items into files, each of which appears whole or not at all."""

import glob
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, BinaryIO, cast

from feedline.core.traces import locate
from feedline.io.cache.atomic import atomic_write
from feedline.io.compression import zstd_module
from feedline.io.remote import is_url, redact
from feedline.io.writing.encoders import Encoder, JsonLinesEncoder, ParquetEncoder, TarEncoder

_EXTENSION = re.compile(r"\.(?:(tar|jsonl|ndjson)(?:\.(gz|bz2|xz|zst))?|(parquet)|t(gz))$", re.IGNORECASE)
_NUMBER = re.compile(r"(?<!\{)\{[^{}]*\}(?!\})")

_log = logging.getLogger("feedline")


def existing_shards(pattern: str) -> list[str]:
    """The files that writing to `pattern` could replace."""
    pieces = [piece.replace("{{", "{").replace("}}", "}") for piece in _NUMBER.split(os.path.expanduser(pattern))]
    fits = re.compile(r" *\d+".join(map(re.escape, pieces)))
    return sorted(filter(fits.fullmatch, glob.glob("*".join(map(glob.escape, pieces)), include_hidden=True)))


def refuse_to_replace(pattern: str, inputs: Iterable[str]) -> None:
    existing = {os.path.realpath(path) for path in existing_shards(pattern)}
    for path in inputs if existing else ():
        if os.path.realpath(path) in existing:
            raise ValueError(f"{path} is an input, and {pattern} would overwrite it.\nWrite to another folder.")


class ShardWriter:
    def __init__(self, pattern: str, max_items: int | None, max_bytes: int | None, schema: Any) -> None:
        if is_url(pattern):
            raise ValueError(f"write_shards writes local files, not {redact(pattern)}.\nUpload the folder afterwards.")
        self._pattern = os.path.expanduser(pattern)
        self._numbered = self._path(0) != self._path(1)
        if not self._numbered and (max_items or max_bytes):
            raise ValueError(f'{pattern} has no place for the number of a shard.\nWrite it like "part-{{:05d}}.tar".')
        if not (found := _EXTENSION.search(self._path(0))):
            raise ValueError(
                f"The extension of {pattern} names no format that can be written.\n"
                "Use .tar, .jsonl or .parquet. The first two may be followed by .gz, .bz2, .xz or .zst."
            )
        kind = (found[1] or found[3] or "tar").lower()
        if schema is not None and kind != "parquet":
            raise ValueError(f"schema= is for Parquet, and {pattern} is not.")
        self._encoder: Encoder = (
            ParquetEncoder(schema) if kind == "parquet" else TarEncoder() if kind == "tar" else JsonLinesEncoder()
        )
        self._compression = (found[2] or found[4] or "").lower()
        self._max_items, self._max_bytes = max_items or math.inf, max_bytes or math.inf

    def write(self, items: Iterator[Any], show: Callable[[int], None]) -> list[str]:
        encoder, paths = self._encoder, list[str]()
        prepared = self._prepared(items, show)
        ahead = next(prepared, None)
        while ahead is not None:
            path = self._path(len(paths))
            with atomic_write(path) as target, _compressing(target, self._compression) as file:
                count, size = 0, encoder.overhead
                try:
                    while ahead is not None and (not count or size + ahead[1] <= self._max_bytes):
                        encoder.write(file, *ahead)
                        count, size = count + 1, size + ahead[1]
                        # A full shard is kept even if the item after it fails.
                        ahead = next(prepared, None) if count < self._max_items else None
                    encoder.finish(file, size, self._max_bytes - size)
                except BaseException:
                    encoder.abandon()
                    raise
            paths.append(path)
            ahead = ahead or next(prepared, None)
        if (self._numbered or not paths) and os.path.exists(stale := self._path(len(paths))):
            _log.warning("%s is left from an earlier run. Delete such shards, or a pattern will read them too.", stale)
        return paths

    def _prepared(self, items: Iterator[Any], show: Callable[[int], None]) -> Iterator[tuple[Any, int]]:
        for number, item in enumerate(items):
            try:
                prepared = self._encoder.prepare(item, number)
            except Exception as error:
                error.add_note(f"In write_shards, on {locate((number, None), item)}.")
                raise
            show(number + 1)
            yield prepared

    def _path(self, number: int) -> str:
        try:
            return self._pattern.format(number)
        except (LookupError, ValueError) as error:
            raise ValueError(
                f"{self._pattern} is not a pattern for shards ({error!r}).\n"
                'Write it like "part-{:05d}.tar", and double any other braces.'
            ) from None


def _compressing(file: BinaryIO, compression: str) -> AbstractContextManager[BinaryIO]:
    import bz2
    import gzip
    import lzma

    wrappers: dict[str, Callable[[], Any]] = {
        "": lambda: nullcontext(file),
        "gz": lambda: gzip.GzipFile("", "wb", 6, file, mtime=0),
        "bz2": lambda: bz2.BZ2File(file, "wb"),
        "xz": lambda: lzma.LZMAFile(file, "wb"),  # noqa: SIM115
        "zst": lambda: _zstd_file(file),
    }
    return cast(AbstractContextManager[BinaryIO], wrappers[compression]())


def _zstd_file(file: BinaryIO) -> Any:
    zstd = zstd_module()
    return zstd.ZstdFile(file, "wb", options={zstd.CompressionParameter.checksum_flag: 1})
