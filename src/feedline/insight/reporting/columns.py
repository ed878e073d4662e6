"""The columns of a profile's table, in the terminal and on the page."""

COLUMNS = (
    "#",
    "stage",
    "made at",
    "runs on",
    "own time",
    "per item",
    "busy",
    "hand-over",
    "in",
    "out",
    "out/s",
    "buffer",
    "skips",
)
NUMBERS = frozenset(COLUMNS) - {"stage", "made at", "runs on"}
