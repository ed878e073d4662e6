"""Checking that a host on another machine finds the trainer's files under their names, and not an older copy."""

from __future__ import annotations

from feedline.core.stage import Stage, walk
from feedline.io.fingerprints import contents_digest
from feedline.io.local import FileChanged
from feedline.io.reading.stage import Read

Samples = tuple[str | None, ...]
"""A digest of some of the files of each listing or list. It is `None` for URLs, and where a file cannot be read."""


def sample_files(plan: Stage) -> Samples:
    """Indexed files are left out, since their readers check them."""
    samples: list[str | None] = []
    for stage in walk(plan):
        if isinstance(stage, Read):
            samples += [contents_digest(each.paths, each.folder, each.sizes) for each in stage.known.listings]
            samples += [contents_digest(paths, stage.storage.folder) for paths in stage.known.lists]
    return tuple(samples)


def check_files(plan: Stage, trainers: Samples) -> None:
    if any(theirs not in (None, own) for theirs, own in zip(trainers, sample_files(plan), strict=True)):
        raise FileChanged("A worker's machine lacks some of the files, or has other data under their names.")
