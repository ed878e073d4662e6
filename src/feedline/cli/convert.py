"""`feedline convert`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

from feedline.cli import reading, reshaping, tokenizing
from feedline.cli.output import UsageError, print_json
from feedline.core.terminal import printable
from feedline.insight.text import counted
from feedline.io.remote import redact
from feedline.io.writing.destination import Destination, destination_of
from feedline.io.writing.shards import ShardSpec, refuse_to_replace
from feedline.loader.writing import write_shards
from feedline.pipe.tokens import read_tokens

SUMMARY = "Write the records of some files as shards of tar, JSON Lines, Parquet or tokens."
EXAMPLE = "Example: feedline convert 'raw/*.jsonl.gz' 'out/part-{:05d}.parquet' --max-bytes 500MB"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_arguments(parser)
    parser.add_argument(
        "output", metavar="OUTPUT", help="a file, or a pattern such as part-{:05d}.tar; its extension picks the format"
    )
    parser.add_argument("--max-items", type=reading.positive, metavar="N", help="records in a shard")
    parser.add_argument(
        "--max-bytes", type=reading.byte_count, metavar="SIZE", help="of a shard before compression, such as 500MB"
    )
    parser.add_argument("--skip-errors", action="store_true", help="leave out damaged records, and log each")
    parser.add_argument("--overwrite", action="store_true", help="replace files that fit OUTPUT")
    parser.add_argument("--resume", action="store_true", help="go on after the last whole shard of a killed --resume")
    tokenizing.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    paths = reading.list_paths(arguments)
    spec = ShardSpec(destination_of(arguments.output, arguments.storage_options), dtype=arguments.dtype)
    refuse_to_replace(spec.destination, paths)
    write = partial(
        write_shards,
        pattern=arguments.output,
        max_items=arguments.max_items,
        max_bytes=arguments.max_bytes,
        dtype=arguments.dtype,
        resume=arguments.resume,
        storage_options=arguments.storage_options,
    )
    skipped: int | None
    if spec.kind == "bin":
        with tokenizing.loader_of(paths, arguments, spec.destination.by_lane) as loader:
            layout = loader.state_dict()["layout"]
            _refuse_existing(spec.destination, range(layout["rank"], layout["lanes"], layout["world_size"]), arguments)
            written = write(loader)
            # Lanes are jobs of their own, which log their skips where they run.
            skipped = None if spec.destination.by_lane else int(loader.stats()["skips"])
        records = len(read_tokens(written, storage_options=arguments.storage_options)) if written else 0
    else:
        for flag in (flag for flag in tokenizing.FLAGS if getattr(arguments, flag) is not None):
            raise UsageError(f"--{flag.replace('_', '-')} is for an OUTPUT that ends in .bin.")
        if spec.destination.by_lane:
            raise UsageError("{lane} is for an OUTPUT that ends in .bin. For other formats use write_shards.")
        _refuse_existing(spec.destination, range(1), arguments)
        written = write(conversion := _Conversion(paths, arguments, spec.kind))
        records, skipped = conversion.records, conversion.skipped
    if arguments.json:
        print_json({"records": records, "skipped": skipped, "files": list(map(redact, written))})
    else:
        where = f": {' to '.join(map(redact, dict.fromkeys([written[0], written[-1]])))}" if written else ""
        errors = f" Skipped {counted(skipped, 'error')}." if skipped else ""
        print(printable(f"Wrote {counted(records, 'record')} to {counted(len(written), 'file')}{where}.{errors}"))
    return 0


def _refuse_existing(destination: Destination, lanes: range, arguments: argparse.Namespace) -> None:
    """Only this rank's lanes count, since other ranks may have started already."""
    for lane in () if arguments.overwrite else lanes:
        if arguments.resume and destination.exists(destination.note_path("progress", lane)):
            continue
        first = destination.path(0, lane)
        for path in filter(destination.exists, [first]) if destination.by_lane else destination.existing():
            raise UsageError(f"{redact(path)} exists. Write to another folder, or pass --overwrite.")


class _Conversion:
    def __init__(self, paths: list[str], arguments: argparse.Namespace, target: str) -> None:
        self._paths, self._arguments, self._target = paths, arguments, target
        self.records = self.skipped = 0

    def __iter__(self) -> Iterator[Any]:
        for format, paths in groupby(self._paths, self._format_of):
            for record in self._reshaped(format, paths):
                self.records += 1
                yield reshaping.to_row(record) if self._target == "parquet" else record

    def _format_of(self, path: str) -> str:
        return reading.format_of(path, self._arguments)

    def _skip(self, error: Exception) -> None:
        self.skipped += 1

    def _read(self, format: str, path: str) -> Iterable[Any]:
        policy = {"on_error": self._skip, "max_skips": None} if self._arguments.skip_errors else {}
        return reading.records(path, format, self._arguments, **policy)

    def _members(self, format: str, paths: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Files under their names within the archive, or below the folder that the inputs have in common."""
        first, last = min(map(redact, self._paths)), max(map(redact, self._paths))
        folder = max(
            (at + 1 for at, sign in enumerate(first) if sign in ("/", os.sep) and last.startswith(first[: at + 1])),
            default=0,
        )
        for path in paths:
            start = folder if format == "bytes" else len(redact(path)) + 1
            for name, data in self._read(format, path):
                yield name[start:], data

    def _reshaped(self, format: str, paths: Iterable[str]) -> Iterable[Any]:
        records: Iterable[Any] = (record for path in paths for record in self._read(format, path))
        if format not in reading.PACKED:
            if self._target == "tar":
                return map(reshaping.to_sample, records)
            return map(reshaping.with_text, records) if (format, self._target) == ("tfrecord", "jsonl") else records
        if format != "webdataset":
            records = reshaping.samples(self._members(format, paths))
        if self._target == "tar":
            return records
        return (reshaping.from_sample(sample, binary=self._target == "parquet") for sample in records)
