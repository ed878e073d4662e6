"""From paths, folders, patterns and URLs to a list of files with their sizes."""

import glob
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from feedline.io.fingerprints import contents_digest
from feedline.io.local import working_directory
from feedline.io.remote import identity, is_url, list_remote_many, redact

Path: TypeAlias = str | os.PathLike[str]
Patterns: TypeAlias = Path | Iterable[Path]
File: TypeAlias = tuple[str, int | None]

MAX_EXPANSION = 10_000_000
_RANGE = re.compile(r"(\d+)\.\.(\d+)(?:\.\.([1-9]\d*))?")
# What Spark, Hadoop and file managers leave beside the data.
_NOT_DATA = re.compile(r"_SUCCESS|_metadata|_common_metadata|_(started|committed)_\d+|Thumbs\.db|desktop\.ini|__MACOSX")


@dataclass(frozen=True, eq=False)
class Listing:
    """Files in their order. A size is None where a server does not tell it."""

    paths: tuple[str, ...]
    sizes: tuple[int | None, ...]
    folder: str | None = field(default_factory=working_directory)
    """Where its relative paths start from."""

    def __str__(self) -> str:
        first = os.path.basename(redact(self.paths[0]))
        return first if len(self.paths) == 1 else f"{first} and {len(self.paths) - 1:,} more"

    def between(self, start: int, stop: int) -> "Listing":
        return replace(self, paths=self.paths[start:stop], sizes=self.sizes[start:stop])

    def shape(self) -> dict[str, Any]:
        """What a checkpoint holds of the listing. Each call looks at the files anew."""
        contents = contents_digest(self.paths, self.folder, self.sizes)
        return {"files": len(self.paths), "names and sizes": self.digest, "contents": contents}

    @cached_property
    def digest(self) -> str:
        """Stands for the names below the common folder and the sizes, so it stays the same when the folder moves."""
        names = [identity(path) if is_url(path) else self._absolute(path).replace(os.sep, "/") for path in self.paths]
        first, last = (pick(name.partition("?")[0] for name in names) for pick in (min, max))
        folder = max(at + 1 for at, letter in enumerate(first) if letter == "/" and last.startswith(first[: at + 1]))
        described = json.dumps([[name[folder:] for name in names], self.sizes])
        return hashlib.blake2b(described.encode(), digest_size=8).hexdigest()

    def _absolute(self, path: str) -> str:
        return os.path.normpath(path if os.path.isabs(path) else os.path.join(self.folder or "", path))


def list_files(
    patterns: Patterns, storage_options: Mapping[str, Any] | None = None, cache_dir: str | None = None
) -> Listing:
    """List what each pattern matches, sorted. Lists and braces keep the order in which they are written."""
    names = [name for pattern in _texts(patterns) for name in _alternatives(pattern)]
    urls = [name for name in names if is_url(name)]
    remote = dict(zip(urls, list_remote_many(urls, storage_options, cache_dir), strict=True)) if urls else {}
    files: list[File] = []
    seen: set[str] = set()
    for name in names:
        found = remote[name] if name in remote else _list_local(name)
        if [path for path, _ in found] != [name]:
            found = [file for file in found if not _NOT_DATA.fullmatch(os.path.basename(file[0]))]
            if not found:
                raise FileNotFoundError(_nothing_at(name))
            # Patterns that overlap do not repeat a file. Naming it twice does.
            found = [file for file in found if not seen or _spelled_out(file[0]) not in seen]
        if len(names) > 1:
            seen.update(_spelled_out(path) for path, _ in found)
        files += found
    paths, sizes = zip(*files, strict=True)
    return Listing(paths, sizes)


def _spelled_out(path: str) -> str:
    return path if is_url(path) else os.path.abspath(path)


def sizes_of(
    paths: Sequence[str], storage_options: Mapping[str, Any] | None, cache_dir: str | None = None
) -> list[int | None]:
    """Look up the sizes of files that no listing knows."""
    urls = [path for path in paths if is_url(path)]
    found = dict(zip(urls, list_remote_many(urls, storage_options, cache_dir), strict=True)) if urls else {}
    return [(found[path] or [("", None)])[0][1] if path in found else os.path.getsize(path) for path in paths]


def expand_braces(pattern: str) -> list[str]:
    """Expand lists and ranges in braces as a shell does. Other braces stay as they are.

    >>> expand_braces("{train,test}-{08..10}.tar")
    ['train-08.tar', 'train-09.tar', 'train-10.tar', 'test-08.tar', 'test-09.tar', 'test-10.tar']
    """
    for start, end, choices in _groups(pattern):
        tails = expand_braces(pattern[end:])
        if len(choices) * len(tails) > MAX_EXPANSION:
            raise ValueError(f"{redact(pattern)} stands for more than {MAX_EXPANSION:,} names. Check its ranges.")
        middles = (middle for choice in choices for middle in expand_braces(choice))
        return [pattern[:start] + middle + tail for middle in middles for tail in tails]
    return [pattern]


def _groups(pattern: str) -> Iterator[tuple[int, int, Sequence[str]]]:
    for opening in re.finditer(r"\{", pattern):
        depth, cuts = 0, [opening.start()]
        for mark in re.compile("[{},]").finditer(pattern, opening.start()):
            depth += {"{": 1, "}": -1, ",": 0}[mark[0]]
            if depth == 0 or (depth == 1 and mark[0] == ","):
                cuts.append(mark.start())
            if depth == 0:
                choices = [pattern[left + 1 : right] for left, right in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
                if len(choices) > 1:
                    yield cuts[0], cuts[-1] + 1, choices
                elif bounds := _RANGE.fullmatch(choices[0]):
                    yield cuts[0], cuts[-1] + 1, _numbers(*bounds.groups("1"))
                break


def _numbers(first: str, last: str, step: str) -> list[str]:
    padded = any(len(bound) > 1 and bound.startswith("0") for bound in (first, last))
    width = max(len(first), len(last)) if padded else 0
    direction = 1 if int(first) <= int(last) else -1
    numbers = range(int(first), int(last) + direction, int(step) * direction)
    if numbers[MAX_EXPANSION:]:
        raise ValueError(f"{{{first}..{last}}} stands for more than {MAX_EXPANSION:,} names. Check the range.")
    return [str(number).zfill(width) for number in numbers]


def _texts(patterns: Patterns) -> list[str]:
    if (
        isinstance(patterns, str | bytes | os.PathLike)
        or not isinstance(patterns, Iterable)
        or hasattr(patterns, "read")
    ):
        return [as_path(patterns)]
    texts = [as_path(pattern) for pattern in patterns]
    if not texts:
        raise FileNotFoundError("The list of files is empty.\nCheck the code that made it.")
    # A set, or a generator such as Path.glob, has another order on another machine, and ranks have to agree.
    return texts if isinstance(patterns, Sequence) else sorted(texts)


def as_path(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"A file must be named by a str or a Path, not by {type(value).__name__}.")
    return os.fsdecode(value)


def _alternatives(pattern: str) -> list[str]:
    if is_url(pattern):
        return expand_braces(pattern)
    pattern = os.path.expanduser(pattern)
    return [pattern] if "{" not in pattern or os.path.exists(pattern) else expand_braces(pattern)


def _list_local(pattern: str) -> list[File]:
    """A name that exists is taken as it stands, even if it looks like a pattern. A glob matches files only."""
    if os.path.isdir(pattern):
        return sorted(_walk(pattern, frozenset()))
    if os.path.exists(pattern):
        return [(pattern, os.path.getsize(pattern))]
    # A link that leads nowhere makes `stat` raise, where leaving it out would lose a shard in silence.
    matches = ((path, os.stat(path)) for path in sorted(set(glob.iglob(pattern, recursive=True))))
    return [(path, status.st_size) for path, status in matches if not stat.S_ISDIR(status.st_mode)]


def _walk(folder: str, above: frozenset[str]) -> Iterator[File]:
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as found:
        entries = [entry for entry in found if not entry.name.startswith(".") and not _NOT_DATA.fullmatch(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, above | {real})
        else:
            yield entry.path, entry.stat().st_size


def _nothing_at(name: str) -> str:
    if is_url(name):
        return f"No file matches {redact(name)}.\nCheck the URL and the pattern."
    if os.path.isdir(name):
        return f"The folder {name} holds no file.\nCheck the path."
    where = "" if os.path.isabs(name) else f" in {os.getcwd()}"
    if glob.escape(name) == name:
        return f"There is no file or folder {name}{where}.\nCheck the path."
    return f"No file matches {name}{where}.\nCheck the pattern: case counts, and only ** looks into subfolders."
