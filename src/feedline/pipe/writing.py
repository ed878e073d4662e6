"""`write_shards`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from feedline.core import checks
from feedline.core.progress import progress_bar
from feedline.core.stage import ENDLESS, WHOLE, Stage, walk
from feedline.io.listing import Listing, Path, as_path
from feedline.loader import Loader
from feedline.pipe import Pipe


def write_shards(
    pipe: Iterable[Any],
    pattern: Path,
    *,
    max_items: int | None = None,
    max_bytes: int | None = None,
    schema: Any = None,
    progress: bool = True,
) -> list[str]:
    """Write the items of a pipe, loader or other iterable as numbered files, and return their paths.

    The extension picks the format: `.tar` (WebDataset samples), `.jsonl`, either with `.gz`, `.bz2`, `.xz` or `.zst`
    after it, or `.parquet`, for which `schema` may give the column types. A shard ends at `max_items`, or before it
    would pass `max_bytes`, counted before compression. Each file appears whole or not at all. A pattern that
    fits a file which the pipe reads is refused.

    >>> fl.write_shards(fl.items(range(5)).map(lambda n: {"cls": n}), "out/part-{:02d}.tar", max_items=3)
    ['out/part-00.tar', 'out/part-01.tar']
    """
    from feedline.io.writing.shards import ShardWriter, refuse_to_replace

    if isinstance(pipe, str | bytes | Mapping) or not isinstance(pipe, Iterable):
        raise TypeError(f"write_shards takes the items first and then the pattern, not {type(pipe).__name__} first.")
    plan = pipe._stage if isinstance(pipe, Pipe | Loader) else None
    if plan is not None and plan.length(WHOLE) == ENDLESS:
        raise ValueError("This pipe never ends, so it would fill the disk.\nLimit it with header(n).")
    writer = ShardWriter(
        as_path(pattern),
        None if max_items is None else checks.positive("max_items", max_items),
        None if max_bytes is None else checks.positive("max_bytes", max_bytes),
        schema,
    )
    if plan is not None:
        refuse_to_replace(as_path(pattern), _listed_files(plan))
    try:
        total = len(pipe)  # type: ignore[arg-type]
    except TypeError:
        total = None
    with ExitStack() as stack:
        show = stack.enter_context(progress_bar("Writing", total, in_bytes=False, show=progress))
        items = iter(pipe)
        if items is not pipe and hasattr(items, "close"):
            stack.callback(items.close)
        return writer.write(items, show)


def _listed_files(plan: Stage) -> Iterator[str]:
    for stage in walk(plan):
        if isinstance(listing := getattr(stage, "listing", None), Listing):
            yield from listing.paths
