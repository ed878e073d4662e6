"""`Loader(progress=True)`."""

from contextlib import ExitStack

from feedline.core.progress import progress_bar
from feedline.core.stage import ENDLESS, WHOLE
from feedline.run.driver import Driver


def show_progress(driver: Driver) -> None:
    """Show a bar until the pass ends. It reads the driver's count, which starts at the resumed position."""
    length = driver.compiled.root.length(WHOLE)
    total = None if length is None or length == ENDLESS else int(length)
    bar = ExitStack()
    bar.enter_context(progress_bar(f"Epoch {driver.run.epoch}", total, poll=lambda: driver.count))
    driver.on_end.append(lambda ended: bar.close())
