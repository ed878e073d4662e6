"""`feedline convert` to `.bin`: tokenizing a corpus."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from feedline.cli import reading
from feedline.cli.output import UsageError
from feedline.loader import Loader
from feedline.workers.cpus import usable_cpus

FLAGS = "tokenizer", "field", "end_token", "dtype", "workers", "lanes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tokenizing, for an OUTPUT that ends in .bin")
    group.add_argument("--tokenizer", metavar="NAME", help="a model's name or folder, or a tokenizer.json")
    group.add_argument("--field", metavar="NAME", help="the field of a record that holds its text (default: text)")
    group.add_argument("--end-token", type=reading.non_negative, metavar="ID", help="add this after each document")
    group.add_argument("--dtype", help="of the stored tokens (default: uint16 if the vocabulary fits, else int32)")
    group.add_argument(
        "--workers", type=reading.non_negative, metavar="N", help="processes (default: one for each CPU)"
    )
    group.add_argument("--lanes", type=reading.positive, metavar="N", help="parts that are written side by side")


def loader_of(paths: list[str], arguments: argparse.Namespace, by_lane: bool) -> Loader[Any]:
    """A loader of the documents' token ids."""
    if arguments.tokenizer is None:
        raise UsageError("A .bin file holds tokens. Pass --tokenizer, such as --tokenizer gpt2.")
    if arguments.lanes and not by_lane:
        raise UsageError("--lanes needs the lane in OUTPUT, such as part-{lane:03d}-{:05d}.bin.")
    policy: dict[str, Any] = {"on_error": "skip", "max_skips": None} if arguments.skip_errors else {}
    first, *others = (
        reading.records(list(group), format, arguments, **policy)
        for format, group in groupby(paths, partial(reading.format_of, arguments=arguments))
    )
    texts = (first.concat(*others) if others else first).map(_Text(arguments.field), **policy)
    documents = texts.tokenize(arguments.tokenizer, **policy)
    if arguments.end_token is not None:
        documents = documents.map(partial(_ended, arguments.end_token))
    workers = usable_cpus() if arguments.workers is None else arguments.workers
    return Loader(documents, workers, lanes=arguments.lanes, uneven="keep")


@dataclass(frozen=True)
class _Text:
    field: str | None

    __name__ = "text"

    def __call__(self, record: Any) -> str:
        value = record[1] if isinstance(record, tuple) else record
        if isinstance(record, Mapping):
            name = self.field or ("txt" if "__key__" in record and "text" not in record else "text")
            if name not in record:
                raise UsageError(f"A record has no field {name!r}, but {', '.join(map(repr, record))}. Pass --field.")
            value = record[name]
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], bytes):  # A TFRecord's feature.
            value = value[0]
        if not isinstance(value, str | bytes):
            raise UsageError(f"A record has {value!r:.40} in place of a text. Check --field, or pass --skip-errors.")
        return value.decode() if isinstance(value, bytes) else value


def _ended(token: int, ids: Any) -> Any:
    import numpy as np

    if token > np.iinfo(ids.dtype).max:
        raise UsageError(f"--end-token {token} is not in the tokenizer's vocabulary. Pass the id of its end of text.")
    return np.append(ids, ids.dtype.type(token))
