"""What it takes to write a stage or a file format of your own. The manual lists the parts that are stable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from feedline.core.backlog import Backlog
from feedline.core.context import Context
from feedline.core.stage import Stage, Unary
from feedline.core.stream import Cursor
from feedline.io.formats.file_index import FileIndex, RandomFile, RecordBlock, ScannedIndex
from feedline.io.formats.file_list import FileList
from feedline.io.formats.format import Block, Format
from feedline.io.source import Source
from feedline.pipe import Pipe, reading
from feedline.pipe.base import stage_of

__all__ = [
    "Backlog",
    "Block",
    "Context",
    "Cursor",
    "FileIndex",
    "FileList",
    "Format",
    "RandomFile",
    "RecordBlock",
    "ScannedIndex",
    "Source",
    "Unary",
    "attach",
    "read_files",
]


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


def read_files(
    name: str, paths: reading.Paths, format: Format, *, indexed: bool = False, **options: Unpack[reading.ReadOptions]
) -> Pipe[Any]:
    """The records of files in a format of your own. Messages and checkpoints call the reader `name`.

    >>> class Pairs(Format):
    ...     def parse(self, source, offset):
    ...         source.move_to(offset)
    ...         while source.peek(1):
    ...             yield source.stream.tell(), source.read_exactly(2)
    >>> from pathlib import Path
    >>> _ = Path("a.pairs").write_bytes(b"abcd")
    >>> list(read_files("read_pairs", "a.pairs", Pairs()))
    [b'ab', b'cd']
    """
    if not isinstance(format, Format):
        raise TypeError(f"format must be an instance of a subclass of Format, not {format!r}.")
    return reading.read_files(name, paths, format, options, indexed)
