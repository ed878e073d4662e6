"""Going on with a job that began when indexed archives counted files such as `._a.json` as records.

The first release did that. Its positions are indices, so such a job keeps that numbering for as long as it runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from feedline.core.stage import Stage, rewrite, walk
from feedline.io.indexing.records import IndexedRead
from feedline.io.indexing.scanning import ParsedIndex, complete_by_scanning
from feedline.io.indexing.table import RecordTable


def numbered_as_saved(plan: Stage, saved_plan: Sequence[Mapping[str, Any]]) -> Stage:
    """The plan, with side files as records in each reader for which that gives the saved length."""
    tables = {}
    for stage in walk(plan):
        if isinstance(stage, IndexedRead):
            lengths = [each.get("length") for each in saved_plan if each.get("names and sizes") == stage.listing.digest]
            if lengths and len(stage.records) not in lengths and len(table := _counting(stage.records)) in lengths:
                tables[stage] = table
    if not tables:
        return plan
    return rewrite(plan, lambda stage: replace(stage, records=tables[stage]) if stage in tables else stage)


def _counting(table: RecordTable) -> RecordTable:
    indexes = [copy(index) for index in table.indexes if isinstance(index, ParsedIndex) and index.format.has_side_files]
    if not indexes or len(indexes) < len(table.indexes):
        return table
    for index in indexes:
        index.counts_side_files = True
    complete_by_scanning(table.files, indexes, indexes[0].format, table.storage)
    return RecordTable(table.__name__, table.files, indexes, table.storage)
