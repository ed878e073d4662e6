"""`feedline convert`."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from feedline.cli import reading, reshaping
from feedline.cli.output import UsageError, print_json
from feedline.insight.text import counted, printable
from feedline.io.remote import redact
from feedline.io.writing.destination import destination_of
from feedline.io.writing.shards import refuse_to_replace
from feedline.pipe.writing import write_shards

SUMMARY = "Write the records of some files as shards of tar, JSON Lines or Parquet."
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


def run(arguments: argparse.Namespace) -> int:
    paths = reading.list_paths(arguments)
    refuse_to_replace(destination_of(arguments.output), paths)
    if not arguments.overwrite and (existing := destination_of(arguments.output).existing()):
        raise UsageError(f"{existing[0]} exists. Write to another folder, or pass --overwrite.")
    conversion = _Conversion(paths, arguments)
    written = write_shards(conversion, arguments.output, max_items=arguments.max_items, max_bytes=arguments.max_bytes)
    if arguments.json:
        print_json({"records": conversion.records, "skipped": conversion.skipped, "files": written})
    else:
        where = f": {' to '.join(dict.fromkeys([written[0], written[-1]]))}" if written else ""
        skipped = f" Skipped {counted(conversion.skipped, 'error')}." if conversion.skipped else ""
        print(
            printable(
                f"Wrote {counted(conversion.records, 'record')} to {counted(len(written), 'file')}{where}.{skipped}"
            )
        )
    return 0


class _Conversion:
    def __init__(self, paths: list[str], arguments: argparse.Namespace) -> None:
        self._paths, self._arguments = paths, arguments
        self.records = self.skipped = 0
        name = os.path.basename(arguments.output).lower()
        self._target = (
            "parquet" if name.endswith(".parquet") else "tar" if re.search(r"\.(tgz|tar(\.\w+)?)$", name) else "jsonl"
        )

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
