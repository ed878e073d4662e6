"""Records of one format, in the shape that another takes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from feedline.cli.output import UsageError
from feedline.io.fields import FieldDecoder
from feedline.io.formats.tar import split_name

_NUMBERED = re.compile(r"\d{9}")
"""The keys that `write_shards` gives to samples that have none."""
_AS_JSON = re.compile(r"(.*\.)?(json|txt|text|transcript|cls|cls2|class|count|index|inx|id)")


def samples(members: Iterable[tuple[str, bytes]]) -> Iterator[dict[str, Any]]:
    """Gather files into samples, as a WebDataset's reader does.

    >>> list(samples([("a.jpg", b"1"), ("a.cls", b"2"), ("b.jpg", b"3")]))
    [{'__key__': 'a', 'jpg': b'1', 'cls': b'2'}, {'__key__': 'b', 'jpg': b'3'}]
    """

    def split(name: str) -> tuple[str, str]:
        if not (parts := split_name(name))[0]:
            raise UsageError(f"{name} is hidden or has no extension, so no sample can hold it. Rename or remove it.")
        return parts

    for key, group in groupby(((*split(name), data) for name, data in members), lambda member: member[0]):
        sample: dict[str, Any] = {"__key__": key}
        for _, extension, data in group:
            if sample.setdefault(extension, data) is not data:
                raise UsageError(f"Two files in a row are both named {key}.{extension}. Rename one.")
        yield sample


def to_sample(record: Any) -> dict[str, Any]:
    """A row's bytes become members of their own, and the rest of it one JSON member.

    >>> to_sample({"jpg": b"1", "label": 3}), to_sample("a line")
    ({'jpg': b'1', 'json': {'label': 3}}, {'txt': 'a line'})
    """
    if not isinstance(record, Mapping):
        return {"txt" if isinstance(record, str) else "json": record}
    record = {name: _single(value) for name, value in record.items()}
    sample = {name: value for name, value in record.items() if isinstance(value, bytes) or name == "__key__"}
    rest = {name: value for name, value in record.items() if name not in sample}
    if "__key__" in sample and all(value is None for value in rest.values()) and len(sample) > 1:
        return sample  # A table of samples has empty cells for the members that one lacks.
    if rest and "json" in sample:
        raise UsageError(f"A record has the bytes field 'json', so there is no member left for {', '.join(rest)}.")
    return sample | {"json": rest} if rest or not sample else sample


def _single(value: Any) -> Any:
    """A TFRecord's feature is a list, even of one image."""
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], bytes) else value


def from_sample(sample: dict[str, Any], *, binary: bool) -> Any:
    """A sample as a row. Without `binary`, members that hold text are decoded.

    >>> from_sample({"__key__": "a", "__url__": "x.tar", "cls": b"2"}, binary=False)
    {'__key__': 'a', 'cls': 2}
    """
    row = {name: value for name, value in sample.items() if name != "__url__"}
    if row.keys() == {"__key__", "json"} and _NUMBERED.fullmatch(row["__key__"]):
        return FieldDecoder()(row)["json"]
    return row if binary else row | FieldDecoder()({name: row[name] for name in row if _AS_JSON.fullmatch(name)})


def with_text(record: Any) -> Any:
    """A TFRecord keeps strings as bytes, which JSON cannot hold."""
    if isinstance(record, Mapping):
        return {name: with_text(value) for name, value in record.items()}
    if isinstance(record, list):
        return [with_text(value) for value in record]
    try:
        return record.decode() if isinstance(record, bytes) else record
    except UnicodeDecodeError:
        return record


def to_row(record: Any) -> Mapping[str, Any]:
    """Parquet needs columns."""
    return record if isinstance(record, Mapping) else {"text" if isinstance(record, str) else "value": record}
