"""The hidden files that writers leave beside their shards: how far a job has come, and which rank uses a pattern."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.core.errors import FeedlineError, StateError
from feedline.io.remote import redact
from feedline.io.writing.destination import Destination

VERSION = 1


class Progress(NamedTuple):
    """One lane's job after a whole shard."""

    settings: dict[str, Any]
    """The arguments that decide where shards end."""
    shards: int
    items: int
    learned: str | None
    """See `Encoder.learned`."""
    state: dict[str, Any] | None
    """The loader's state at or before the end of that shard. Any other iterable is read again from its start."""
    behind: int
    """The items between `state` and the end of the shard."""
    finished: bool

    def save(self, destination: Destination, path: str) -> None:
        with destination.create(path) as file:
            file.write(json.dumps({"feedline shards": VERSION, **self._asdict()}).encode())

    @classmethod
    def load(cls, destination: Destination, path: str, settings: dict[str, Any]) -> Progress | None:
        if (data := destination.read(path)) is None:
            return None
        try:
            saved = json.loads(data)
            if (version := saved.pop("feedline shards")) != VERSION:
                raise ValueError(f"it has version {version!r}, and this feedline reads version {VERSION}")
            progress = cls(**saved)
            if any(type(count) is not int or count < 0 for count in (progress.shards, progress.items, progress.behind)):
                raise ValueError("a count is damaged")
            changes = {name: progress.settings[name] for name in settings if progress.settings[name] != settings[name]}
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise cannot_resume(path, f"it cannot be read ({error!s:.100})") from None
        if changes:
            was, now = (", ".join(f"{name}={each[name]!r}" for name in changes) for each in (changes, settings))
            raise cannot_resume(path, f"the job was started with {was}, and now has {now}")
        return progress


def cannot_resume(path: str, why: str) -> StateError:
    return StateError(
        f"write_shards cannot resume from {redact(path)}: {why}.\n"
        "Run the job as it was, or delete that file and the shards to start again."
    )


def claim_pattern(destination: Destination, rank: int, checksums: Sequence[int] = ()) -> None:
    """Refuse to write if another rank writes other items to the same names, now or earlier.

    Each rank leaves a note and then looks for the others', so of two that start together at least one sees the other.
    Ranks that were not given different lanes may have the same items, which is harmless. They pass a checksum of their
    first item before they write, and at the end that and a checksum of all.
    """
    own = destination.note_path(f"rank-{rank}")
    content = ("".join(f"{each};" for each in checksums) or f"rank {rank};").encode()
    with destination.create(own) as file:
        file.write(content)
    for other in destination.matching(destination.note_path("rank-\0").split("\0")):
        theirs = None if other == own else destination.read(other)
        if theirs is not None and not theirs.startswith(content) and not content.startswith(theirs):
            destination.delete(own)
            verb = "has overwritten" if len(checksums) > 1 else "would overwrite"
            raise FeedlineError(
                f"Rank {rank} {verb} the shards that another rank writes to {destination}.\n"
                'Put the lane into the pattern, such as "part-{lane:03d}-{:05d}.tar". '
                f"If those shards are left from an earlier job, delete {redact(other)}."
            )
