"""Cutting a stream of items into files, each of which appears whole or not at all."""

from __future__ import annotations

import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

from feedline.core.terminal import printable
from feedline.core.traces import locate
from feedline.io.compression import zstd_module
from feedline.io.remote import identity, is_url, redact
from feedline.io.writing.destination import Destination
from feedline.io.writing.encoders import Encoder, JsonLinesEncoder, ParquetEncoder, TarEncoder
from feedline.io.writing.tokens import TokenEncoder

_EXTENSION = re.compile(r"\.(?:(tar|jsonl|ndjson)(?:\.(gz|bz2|xz|zst))?|(parquet|(?-i:bin))|t(gz))$", re.IGNORECASE)


def refuse_to_replace(destination: Destination, inputs: Iterable[str]) -> None:
    def resolved(path: str) -> str:
        return identity(path) if is_url(path) else os.path.realpath(path)

    inputs = [path for path in inputs if is_url(path) == is_url(destination.pattern)]
    existing = set(map(resolved, destination.existing() if inputs else ()))
    for path in inputs if existing else ():
        if resolved(path) in existing:
            raise ValueError(
                f"{redact(path)} is an input, and {destination} would overwrite it.\nWrite to another folder."
            )


@dataclass(frozen=True)
class ShardSpec:
    """What `write_shards` was asked for. It is checked when it is made, and can be sent to a worker."""

    destination: Destination
    max_items: int | None = None
    max_bytes: int | None = None
    schema: Any = None
    dtype: Any = None

    def __post_init__(self) -> None:
        if not self.destination.numbered and (self.max_items or self.max_bytes):
            raise ValueError(
                f'{self.destination} has no place for the number of a shard.\nWrite it like "part-{{:05d}}.tar".'
            )
        for name, value, kind in ("schema", self.schema, "parquet"), ("dtype", self.dtype, "bin"):
            if self.kind != kind and value is not None:
                raise ValueError(f"{name}= is for .{kind} files, and not for {self.destination}.\nLeave it out.")
        self.new_encoder()

    @property
    def _extension(self) -> re.Match[str]:
        if not (found := _EXTENSION.search(redact(self.destination.path(0, 0)))):
            raise ValueError(
                f"The extension of {self.destination} names no format that can be written.\n"
                "Use .tar, .jsonl, .parquet or .bin. The first two may be followed by .gz, .bz2, .xz or .zst."
            )
        return found

    @property
    def kind(self) -> str:
        """One of tar, jsonl, parquet and bin."""
        return (self._extension[1] or self._extension[3] or "tar").lower().replace("ndjson", "jsonl")

    @property
    def compression(self) -> str:
        return (self._extension[2] or self._extension[4] or "").lower()

    def new_encoder(self) -> Encoder:
        if self.kind == "parquet":
            return ParquetEncoder(self.schema)
        if self.kind == "bin":
            return TokenEncoder(self.dtype)
        return TarEncoder() if self.kind == "tar" else JsonLinesEncoder()


class ShardWriter:
    """Writes the shards of one lane. Set `shards` and `items` to go on after some that are written already."""

    def __init__(self, spec: ShardSpec, lane: int = 0, lanes: int = 1) -> None:
        self._spec, self._lane, self._lanes = spec, lane, lanes
        self.encoder = spec.new_encoder()
        self.shards = self.items = 0
        """What the whole shards hold so far."""
        self.checksum: int | None = None
        """Set it to 0 to have the items that are written added to it."""

    def path(self, number: int) -> str:
        return self._spec.destination.path(number, self._lane)

    def paths_of(self, number: int) -> list[str]:
        """A shard's file, and its companion if it has one."""
        path, extension = self.path(number), self.encoder.companion
        if extension is None:
            return [path]
        return [path, re.sub(r"\.\w+(?=\?|$)" if is_url(path) else r"\.\w+$", f".{extension}", path, count=1)]

    def write(self, items: Iterable[Any]) -> Iterator[None]:
        """Yield after each whole shard. One more item may have been read by then, which did not fit into it."""
        encoder, destination = self.encoder, self._spec.destination
        max_items, max_bytes = self._spec.max_items or math.inf, self._spec.max_bytes or math.inf
        prepared = self._prepared(items, self.items)
        ahead = next(prepared, None)
        while ahead is not None:
            path, *companions = self.paths_of(self.shards)
            with destination.create(path) as target, _compressing(target, self._spec.compression) as file:
                count, size = 0, encoder.overhead
                try:
                    while ahead is not None and (not count or size + ahead[1] <= max_bytes):
                        encoder.write(file, *ahead)
                        count, size = count + 1, size + ahead[1]
                        # A full shard is kept even if the item after it fails.
                        ahead = next(prepared, None) if count < max_items else None
                    encoder.finish(file, size, max_bytes - size)
                except BaseException:
                    encoder.abandon()
                    raise
                for companion in companions:
                    destination.delete(companion)  # A kill must not leave an earlier run's beside the new shard.
            for companion in companions:
                with destination.create(companion) as file:
                    encoder.write_companion(file)
            self.shards, self.items = self.shards + 1, self.items + count
            yield
            ahead = ahead or next(prepared, None)

    def _prepared(self, items: Iterable[Any], first: int) -> Iterator[tuple[Any, int]]:
        for own, item in enumerate(items, first):
            number = own * self._lanes + self._lane
            try:
                prepared = self.encoder.prepare(item, number)
            except Exception as error:
                error.add_note(printable(f"In write_shards, on {locate((number, None, None), item)}."))
                raise
            if self.checksum is not None:
                self.checksum = checksum_of(prepared[0], self.checksum)
            yield prepared


def checksum_of(prepared: Any, start: int = 0) -> int:
    """Of an item as an encoder has prepared it."""
    if isinstance(prepared, dict):
        for part in prepared.values():
            start = checksum_of(part, start)
        return start
    return zlib.crc32(prepared if isinstance(prepared, bytes) else repr(prepared).encode(), start)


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
