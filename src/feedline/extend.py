"""What it takes to write a stage of your own. The manual's page on that lists the parts that are stable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from feedline.core.backlog import Backlog
from feedline.core.context import Context
from feedline.core.stage import Stage, Unary
from feedline.core.stream import Cursor
from feedline.pipe import Pipe
from feedline.pipe.base import stage_of

__all__ = ["Backlog", "Context", "Cursor", "Unary", "attach"]


def attach(pipe: Pipe[Any], kind: Callable[..., Stage], *args: Any, **kwargs: Any) -> Pipe[Any]:
    """A pipe that ends in `kind(source, *args, **kwargs)`, where `kind` derives from `Unary`.

    >>> class Doubled(Unary):
    ...     name = "doubled"
    ...
    ...     def open(self, ctx, mark):
    ...         stream = ctx.open(self.source, mark)
    ...         return Cursor((2 * item for item in stream.items), stream.position)
    >>> list(attach(fl.items([1, 2]), Doubled))
    [2, 4]
    """
    stage = kind(stage_of("pipe", pipe), *args, **kwargs)
    if stage.name == Stage.name:
        raise TypeError(f"{type(stage).__name__} needs a name for checkpoints.\nSet the class attribute `name`.")
    return Pipe(stage)
