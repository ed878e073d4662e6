"""A progress bar for long work on files. It shows on a terminal or in a notebook, and keeps out of log files."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    title: str, total: int | None, *, in_bytes: bool, show: bool = True
) -> Iterator[Callable[[int], None]]:
    """Give a function that takes how much is done so far."""
    if not (show and ("ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()))):
        yield lambda done: None
        return
    from rich import progress
    from rich.console import Console

    amount = progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn()
    name = progress.TextColumn("{task.description}", markup=False)
    columns = name, progress.BarColumn(), amount, progress.TimeRemainingColumn(elapsed_when_finished=True)
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)
