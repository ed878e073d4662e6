"""Hive's and Spark's partitioned folders, whose names hold columns, as in `table/label=3/part-0.parquet`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from feedline.core.terminal import log
from feedline.io.listing import Listing
from feedline.io.remote import redact

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,10}")


@dataclass(frozen=True, eq=False)
class Partitions:
    """The columns that the folders of some listings hold, with the types that PyArrow gives them."""

    levels: dict[str, list[Any]]
    """For each column its distinct values, which are integers if all of them are."""
    by_folder: dict[str, dict[str, int | None]]
    """For each folder, the index of its value in each column's levels."""

    def add_to(self, batch: Any, name: str, wanted: Sequence[str] | None) -> Any:
        """Append the columns to a batch of the file `name`. A column that the file has itself stays as it is."""
        import pyarrow

        indices = self.by_folder.get(os.path.dirname(name), {})
        for column, levels in self.levels.items():
            if (wanted is None or column in wanted) and column not in batch.schema.names:
                kind = pyarrow.int32() if levels and isinstance(levels[0], int) else pyarrow.string()
                repeated = pyarrow.repeat(pyarrow.scalar(indices.get(column), pyarrow.int32()), batch.num_rows)
                values = pyarrow.DictionaryArray.from_arrays(repeated, pyarrow.array(levels, kind))
                batch = batch.append_column(column, values)
        return batch


def find_partitions(listings: Sequence[Listing]) -> Partitions | None:
    """Look at the folders below those that the user named. A `run=3` above them is no column of the data."""
    texts: dict[str, dict[str, str]] = {}
    for listing in listings:
        for folder in dict.fromkeys(os.path.dirname(redact(path)) for path in listing.paths if "=" in path):
            pairs = (name.partition("=") for name in listing.folders_below_root(folder))
            texts[folder] = {unquote(key): unquote(value) for key, equals, value in pairs if key and equals}
    columns = dict.fromkeys(column for values in texts.values() for column in values)
    if not columns:
        return None
    levels: dict[str, list[Any]] = {}
    by_folder: dict[str, dict[str, int | None]] = {folder: {} for folder in texts}
    for column in columns:
        found = {folder: text for folder, values in texts.items() if (text := values.get(column, _NULL)) != _NULL}
        convert = int if all(map(_is_int32, found.values())) else str
        indices: dict[Any, int] = {}
        for folder, text in found.items():
            by_folder[folder][column] = indices.setdefault(convert(text), len(indices))
        levels[column] = list(indices)
    return Partitions(levels, by_folder)


def warn_of_partitions(listings: Sequence[Listing]) -> None:
    """For the formats that Spark also writes this way, but whose records need not be dicts."""
    if (partitions := find_partitions(listings)) is not None:
        log.warning(
            "The folders of %s are named like partitions, by %s. Only read_parquet and read_arrow add those as "
            "columns. If you need them, read each folder by itself and add its value with map.",
            listings[0],
            ", ".join(partitions.levels),
        )


def _is_int32(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text)) and -(2**31) <= int(text) < 2**31
