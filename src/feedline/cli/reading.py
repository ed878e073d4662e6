"""What the commands that read data files share: their options, and the choice of a reader."""

from __future__ import annotations

import argparse
import csv
import json
import os
import re
from typing import TYPE_CHECKING, Any

from feedline.cli.output import UsageError
from feedline.io.formats.guess import reader_for
from feedline.io.listing import list_files
from feedline.io.reading.opening import Storage
from feedline.io.reading.stage import selected
from feedline.io.remote import is_url, redact
from feedline.io.source import Source
from feedline.io.tables.arrow import Arrow
from feedline.io.tables.mds import Mds
from feedline.io.tokens import megatron
from feedline.pipe import readers, tables, tokens

if TYPE_CHECKING:
    from feedline.pipe import Pipe

PACKED = "webdataset", "tar", "zip", "bytes"
"""The formats whose records hold bytes under file names."""
_TEXTS = "lines", "jsonl", "json", "csv"
FORMATS = *_TEXTS, "parquet", "arrow", "mds", "tokens", "tfrecord", *PACKED
_QUOTING = {"none": csv.QUOTE_NONE, "minimal": csv.QUOTE_MINIMAL}
_FLAGS = {
    'on_error="skip"': "--skip-errors",
    "header=False": "--no-header",
    r"header=\[\.\.\.\]": "--header A,B",
    r"quoting=csv\.QUOTE_NONE": "--quoting none",
    r"quoting=csv\.QUOTE_MINIMAL": "--quoting minimal",
    r"use read_(\w+)": r"use --format \1",
    r"\b(delimiter|quoting|encoding)=": r"--\1 ",
    r"\bskip_rows=": "--skip-rows ",
    r"\bmax_record_bytes=?": "--max-record-bytes ",
    r"\bstorage_options\b": "--storage-options",
    r"(--[\w-]+) (?=[ ,.])": r"\1",
}


def with_flags(message: str) -> str:
    """A reader's message, with this command's flags in place of Python's arguments.

    >>> with_flags('Check delimiter=, or pass skip_rows=2 or on_error="skip".')
    'Check --delimiter, or pass --skip-rows 2 or --skip-errors.'
    """
    for argument, flag in _FLAGS.items():
        message = re.sub(argument, flag, message)
    return message


def positive(text: str) -> int:
    """An argument's type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def non_negative(text: str) -> int:
    """An argument's type."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def byte_count(text: str) -> int:
    """An argument's type."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    value = found and int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
    if not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500MB or 1GiB")
    return value


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        # The text is not repeated, since it may hold a key.
        raise argparse.ArgumentTypeError('expected a JSON object, such as {"anon": true}')
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, folder, glob, brace pattern or URL")
    group = parser.add_argument_group("how to read")
    group.add_argument(
        "--format", choices=FORMATS, metavar="NAME", help=f"{', '.join(FORMATS)} (default: worked out for each file)"
    )
    group.add_argument("--encoding", help="of text files (default: UTF-8, or what a byte-order mark says)")
    group.add_argument("--delimiter", help=r"of CSV files; \t is a tab (default: worked out)")
    group.add_argument(
        "--skip-rows", type=int, metavar="N", help="lines above a CSV file's header (default: worked out)"
    )
    group.add_argument("--no-header", action="store_true", help="a CSV file's first row is data")
    group.add_argument("--header", metavar="A,B", help="column names for a CSV file that has none")
    group.add_argument("--quoting", choices=_QUOTING, help="with none, quotes in a CSV file are plain text")
    group.add_argument("--max-record-bytes", type=byte_count, metavar="SIZE", help="the largest record to accept")
    group.add_argument("--storage-options", type=_json_object, metavar="JSON", help="fsspec's options for URLs")


def list_paths(arguments: argparse.Namespace) -> list[str]:
    listing, storage = list_files(arguments.paths, arguments.storage_options), Storage(arguments.storage_options)
    formats = {arguments.format} if arguments.format else set(map(_format_by_name, listing.paths))
    for name, format in ("arrow", Arrow()), ("mds", Mds()):
        if name in formats:
            listing, _ = selected(listing, format, storage)
    if "tokens" not in formats:
        return list(listing.paths)
    # A Megatron pair is read once, whichever of its files are named.
    return list(dict.fromkeys(_megatron_data(path) or path for path in listing.paths))


def _megatron_data(path: str) -> str | None:
    """The `.bin` of the local Megatron pair that a file belongs to, if any."""
    stem, extension = os.path.splitext(path)
    if extension not in (".bin", ".idx") or not all(os.path.isfile(stem + each) for each in (".bin", ".idx")):
        return None
    with open(f"{stem}.idx", "rb") as file:
        return f"{stem}.bin" if file.read(len(megatron.MAGIC)) == megatron.MAGIC else None


def _format_by_name(path: str) -> str | None:
    if _megatron_data(path):
        return "tokens"
    found = re.search(r"\.(?:(arrow|feather)|mds(?:\.\w+)?)$", redact(path))
    return found and ("arrow" if found[1] else "mds")


def format_of(path: str, arguments: argparse.Namespace) -> str:
    if arguments.format:
        return str(arguments.format)
    if arguments.delimiter or arguments.no_header or arguments.header:
        return "csv"
    if named := _format_by_name(path):
        return named
    if not is_url(path) and not os.path.isfile(path):
        raise UsageError(f"{path} can be read only once, so its format cannot be worked out first. Pass --format.")
    with Storage(arguments.storage_options).open(path, None, whole=False) as file:
        return reader_for(Source(file, redact(path), seekable=file.seekable())).removeprefix("read_")


def records(paths: str | list[str], format: str, arguments: argparse.Namespace, **options: Any) -> Pipe[Any]:
    options["storage_options"] = arguments.storage_options
    if arguments.max_record_bytes:
        options["max_record_bytes"] = arguments.max_record_bytes
    if format in _TEXTS:
        options["encoding"] = arguments.encoding
    if format == "csv":
        options |= {
            "header": arguments.header.split(",") if arguments.header else not arguments.no_header,
            "delimiter": "\t" if arguments.delimiter == r"\t" else arguments.delimiter,
            "skip_rows": arguments.skip_rows,
            "quoting": _QUOTING.get(arguments.quoting),
        }
    read = getattr({"arrow": tables, "mds": tables, "tokens": tokens}.get(format, readers), f"read_{format}")
    pipe: Pipe[Any] = read([paths] if isinstance(paths, str) else paths, **options)
    return pipe
