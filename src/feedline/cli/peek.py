"""`feedline peek`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from typing import Any

from feedline.cli import contact_sheet, reading
from feedline.cli.output import UsageError, as_text, print_json
from feedline.core.terminal import printable
from feedline.insight.text import counted, size, table
from feedline.io.remote import redact

SUMMARY = "Show the first records of a file or URL, and their fields."
EXAMPLE = "Example: feedline peek 'data/train-{000..099}.tar' -n 3"

_MOST_CHARACTERS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_arguments(parser)
    parser.add_argument(
        "-n", "--records", type=reading.positive, metavar="N", help="how many (default: 5, or 24 with --sheet)"
    )
    parser.add_argument(
        "--sheet", metavar="FILE", help="draw the records' images as a contact sheet, such as sheet.png"
    )
    parser.add_argument("--skip-errors", action="store_true", help="pass over damaged records, and log each")
    parser.add_argument("--decode", action="store_true", help="decode a sample's fields by their extensions")


def run(arguments: argparse.Namespace) -> int:
    paths = reading.list_paths(arguments)
    if arguments.sheet:
        contact_sheet.check_name(arguments.sheet)
        if os.path.abspath(arguments.sheet) in map(os.path.abspath, paths):
            raise UsageError(f"--sheet would write over {arguments.sheet}, which is one of the files to read.")
    count = arguments.records or (24 if arguments.sheet else 5)
    records: list[Any] = []
    read = []
    for path in paths:
        format = reading.format_of(path, arguments)
        policy = "skip" if arguments.skip_errors else "raise"
        pipe = reading.records(path, format, arguments, on_error=policy).header(count - len(records))
        records += pipe.decode() if arguments.decode and format in reading.PACKED and not arguments.sheet else pipe
        read.append({"path": redact(path), "format": format})
        if len(records) == count:
            break
    fields = _fields(records)
    drawn = arguments.sheet and contact_sheet.save_sheet([_parts(record) for record in records], arguments.sheet)
    if arguments.json:
        sheet = {"sheet": {"path": arguments.sheet, "images": drawn}} if drawn else {}
        print_json({"files": len(paths), "read": read, "fields": fields, "records": records} | sheet)
        return 0
    more = f", the first of {counted(len(paths), 'file')}" if len(paths) > 1 else ""
    print(printable(f"{read[0]['path']} ({read[0]['format']}{more})"))
    if fields:
        print("\n" + table([("field", "type"), *fields.items()]))
    if drawn:
        print("\n" + printable(f"Drew {counted(drawn, 'image')} in {arguments.sheet}."))
        return 0
    for number, record in enumerate(records):
        print(f"\nrecord {number}")
        parts = _parts(record)
        width = max((len(name) for name in parts), default=0)
        for name, value in parts.items():
            print(printable(f"  {name:{width}}  {_show(value)}" if width else f"  {_show(value)}"))
    if not records:
        print("No records.")
    return 0


def _parts(record: Any) -> dict[str, Any]:
    if isinstance(record, Mapping) and record:
        return {str(name): value for name, value in record.items()}
    return dict(zip(("path", "data"), record, strict=True)) if isinstance(record, tuple) else {"": record}


def _fields(records: list[Any]) -> dict[str, str]:
    """The types that each field was seen with."""
    seen: dict[str, list[str]] = {}
    for record in records:
        if isinstance(record, Mapping | tuple) and record:
            for name, value in _parts(record).items():
                seen.setdefault(name, []).append(_type(value))
    return {
        name: " or ".join(dict.fromkeys(types)) + (" (not in all)" if len(types) < len(records) else "")
        for name, types in seen.items()
    }


def _type(value: Any) -> str:
    return f"{value.dtype} array" if hasattr(value, "dtype") else "null" if value is None else type(value).__name__


def _show(value: Any) -> str:
    if isinstance(value, bytes):
        text = as_text(value)
        return f"<{size(len(value))}>" + (f" {_show(text)}" if text else "")
    if hasattr(value, "dtype"):
        return f"<{value.dtype} {list(value.shape)}>" + (f" {_show(value.tolist())}" if value.size <= 16 else "")
    text = repr(value)
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."
