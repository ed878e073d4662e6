"""`profile`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from feedline.core import checks
from feedline.core.stage import Stage, rewrite, walk
from feedline.loader import Loader
from feedline.pipe.base import pipe_of, stage_of
from feedline.stages.sources import Streamed, has_state

if TYPE_CHECKING:
    from feedline.insight.reporting.report import Report
    from feedline.pipe import Pipe

DEFAULT_SECONDS = 10.0


@runtime_checkable
class HasLoader(Protocol):
    """A loader of another kind, such as `feedline.torch.DataLoader`."""

    def __feedline_loader__(self) -> Loader[Any]: ...


def profile(
    pipeline: Pipe[Any] | Loader[Any] | HasLoader, *, items: int | None = None, seconds: float | None = None
) -> Report:
    """Read from a pipe or loader as fast as it goes, print what each stage cost, and name the bottleneck.

    It stops after `items`, after `seconds`, or at the end of the epoch; with neither limit, after 10 seconds. A loader
    is run from the start of its current epoch on workers of its own, so its position and statistics stay as they are.
    A rank reads its own lanes and never waits for the others, so one rank can be profiled alone.

    >>> import time
    >>> def fetch(n):
    ...     time.sleep(0.02)
    >>> report = fl.profile(fl.items(range(100)).map(fetch).batch(2), items=3)  # doctest: +ELLIPSIS
    3 items in ...
    Bottleneck: ...
    >>> report.save_html("profile.html")
    """
    report = measure(pipeline, items, seconds)
    print(report)
    return report


def measure(pipeline: object, items: int | None, seconds: float | None) -> Report:
    from feedline.insight.measuring.recording import Recording
    from feedline.insight.plan.facts import keeping_all
    from feedline.insight.reporting.summary import summarise

    items = None if items is None else checks.positive("items", items)
    seconds = None if seconds is None else checks.seconds("seconds", seconds)
    if isinstance(pipeline, HasLoader):
        loader = pipeline.__feedline_loader__()
    elif isinstance(pipeline, Loader):
        loader = pipeline
        _refuse_one_shot_sources(loader._stage)
    else:
        loader = Loader(pipe_of(stage_of("The first argument of profile", pipeline)), rank=0, world_size=1)
    state = loader.state_dict()
    compiled = replace(loader._compiled, root=rewrite(loader._compiled.root, keeping_all))
    recording = Recording(compiled, state["seed"], state["epoch"], loader._timeout)
    recording.take(items, DEFAULT_SECONDS if items is None and seconds is None else seconds)
    return summarise(recording)


def _refuse_one_shot_sources(plan: Stage) -> None:
    for stage in walk(plan):
        if isinstance(stage, Streamed) and isinstance(stage.data, Iterator) and not has_state(stage.data):
            raise ValueError(
                f"{stage.label} at {stage.made_at} is a one-shot iterator, so a profile would use up the loader's "
                "items.\nPass a function that makes it (items(generate), not items(generate()))."
            )
