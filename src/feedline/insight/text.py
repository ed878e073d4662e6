"""Numbers and tables as people read them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from feedline.core.terminal import printable


class Printed(str):
    """Text that has been printed already, so that a REPL or notebook does not show it again."""

    def __repr__(self) -> str:
        return ""

    def _ipython_display_(self) -> None:
        pass


def table(rows: Sequence[Sequence[str]], right: Collection[str] = ()) -> str:
    """Align rows under the first. Columns named in `right` are set flush right, and empty ones are left out."""
    columns = []
    for column in zip(*rows, strict=True):
        if any(column[1:]):
            cells = [printable(cell) for cell in column]
            width = max(map(len, cells))
            columns.append([cell.rjust(width) if column[0] in right else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def counted(n: int, noun: str) -> str:
    """
    >>> counted(1, "lane"), counted(2000, "process")
    ('1 lane', '2,000 processes')
    """
    return f"{n:,} {noun}" + ("" if n == 1 else "es" if noun.endswith("s") else "s")


def figure(value: float) -> str:
    """Three significant digits, and all those before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def duration(seconds: float) -> str:
    """
    >>> duration(0.01234), duration(75)
    ('12.3 ms', '75 s')
    """
    if seconds >= 0.9995 or not seconds:
        return f"{figure(seconds)} s"
    return f"{figure(seconds * 1e3)} ms" if seconds >= 0.9995e-3 else f"{figure(seconds * 1e6)} us"


def size(nbytes: float) -> str:
    if nbytes == 1:
        return "1 byte"
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{figure(nbytes)} {unit}"
        nbytes /= 1024
    return f"{figure(nbytes)} TiB"
