"""The warning for sources that are packed before they are mixed.

Such a mix counts rows, and each lane pads the last row of every pass. A small source on many lanes has few rows that
are not last, so it gets far fewer tokens than its weight says.
"""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any

_TOLERANCE = 0.05
"""The part of its share that a source may lose."""
_FEWEST_PADDED_ROWS = 4


class PaddingWatch:
    """Counts rows and tokens for all the lanes of one mix in this process."""

    def __init__(self, mix: str) -> None:
        self._mix = mix
        self._rows: Counter[str] = Counter()
        self._padded_rows: Counter[str] = Counter()
        self._padding: dict[str, float] = {}
        """In rows."""
        self._warned = False

    def see(self, name: str, row: Any) -> Any:
        self._rows[name] += 1
        segments = row.get("segment_ids") if type(row) is dict else None
        if not self._warned and getattr(segments, "ndim", 0) == 1 and segments is not None and segments[-1] == 0:
            self._padded_rows[name] += 1
            self._padding[name] = self._padding.get(name, 0) + int((segments == 0).sum()) / len(segments)
            self._check(name)
        return row

    def _check(self, name: str) -> None:
        rows, padding, all_rows = self._rows[name], self._padding[name], self._rows.total()
        if self._padded_rows[name] < _FEWEST_PADDED_ROWS:
            return
        of_rows, of_tokens = rows / all_rows, (rows - padding) / (all_rows - sum(self._padding.values()))
        if of_tokens < of_rows * (1 - _TOLERANCE):
            self._warned = True
            warnings.warn(
                f"{self._mix} counts packed rows, and those of {name!r} are {padding / rows:.0%} padding, so it has "
                f"{of_rows:.1%} of the rows but {of_tokens:.1%} of the tokens so far. "
                "Mix the documents by tokens and pack afterwards: fl.mix(sources, weights, by=len).pack(length).",
                stacklevel=1,
            )
