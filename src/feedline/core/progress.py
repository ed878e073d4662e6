"""Progress bars. They show on a terminal or in a notebook, and keep out of log files."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from feedline.core.terminal import printable

_lock = threading.RLock()
_display: Any = None
"""All open bars share one display, since two would draw over each other."""


def _is_terminal(file: Any) -> bool:
    try:
        return bool(file.isatty())
    except (AttributeError, ValueError):
        return False


@contextmanager
def progress_bar(
    title: str, total: int | None, *, in_bytes: bool = False, show: bool = True, poll: Callable[[], int] | None = None
) -> Iterator[Callable[[int], None]]:
    """Give a function that takes how much is done so far. With `poll`, the bar asks for itself when it is drawn."""
    global _display
    # An open display has replaced stderr, and before rich 15 the replacement denies being a terminal.
    if not (show and (_display is not None or "ipykernel" in sys.modules or _is_terminal(sys.stderr))):
        yield lambda done: None
        return
    done = 0

    def update(now: int) -> None:
        nonlocal done
        done = now

    with _lock:
        display = _display = _display or _new_display()
        task = display.add_task(
            printable(title),
            total=total,
            completed=poll() if poll else 0,
            in_bytes=in_bytes,
            poll=poll or (lambda: done),
        )
        display.start()
    try:
        yield update
    finally:
        with _lock:
            if len(display.tasks) > 1:
                display.remove_task(task)
            else:
                _display = None
                display.stop()


def _new_display() -> Any:
    from rich import filesize, progress
    from rich.console import Console
    from rich.text import Text

    class Amount(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            show: Callable[[Any], str] = filesize.decimal if task.fields["in_bytes"] else "{:,}".format
            amount = "/".join(show(int(n)) for n in (task.completed, task.total) if n is not None)
            speed = task.finished_speed or task.speed
            return Text(f"{amount}  {show(round(speed) if speed >= 10 else round(speed, 2))}/s" if speed else amount)

    class Polling(progress.Progress):
        def get_renderables(self) -> Any:
            for task in self.tasks:
                self.update(task.id, completed=task.fields["poll"]())
            return super().get_renderables()

    return Polling(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        Amount(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=4,
        # Redirected lines are printed above the bars, but on stderr, which is wrong if stdout goes to a file.
        redirect_stdout=_is_terminal(sys.stdout),
    )
