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

from feedline.io.braces import expand_braces
from feedline.io.fingerprints import contents_digest
from feedline.io.local import locate, working_directory
from feedline.io.remote import identity, is_url, list_remote_many, redact

Path: TypeAlias = str | os.PathLike[str]
Patterns: TypeAlias = Path | Iterable[Path]
File: TypeAlias = tuple[str, int | None]

_WILDCARD = re.compile(r"[*?[]")
_SEPARATOR = re.compile(f"[/{re.escape(os.sep)}]")
_SEEN_BY_WORKERS = re.compile(r"(https?|s3a?|gs|gcs|hf)://")
# What Spark, Hadoop and file managers leave beside the data. `_temporary` holds attempts that were not committed.
_NOT_DATA_FOLDERS = ("__MACOSX", "_temporary", "_spark_metadata")
_NOT_DATA = re.compile(
    r"_SUCCESS|_metadata|_common_metadata|_(started|committed)_\d+|.*_\$folder\$|Thumbs\.db|desktop\.ini|"
    + "|".join(_NOT_DATA_FOLDERS)
)


@dataclass(frozen=True, eq=False)
class Listing:
    """Files in their order. A size is None where a server does not tell it."""

    paths: tuple[str, ...]
    sizes: tuple[int | None, ...]
    folder: str | None = field(default_factory=working_directory)
    """Where its relative paths start from."""
    root: str | None = None
    """The deepest folder that all its patterns name in full, spelled out."""

    def __str__(self) -> str:
        first = os.path.basename(redact(self.paths[0]))
        return first if len(self.paths) == 1 else f"{first} and {len(self.paths) - 1:,} more"

    def between(self, start: int, stop: int) -> "Listing":
        return replace(self, paths=self.paths[start:stop], sizes=self.sizes[start:stop])

    def shape(self) -> dict[str, Any]:
        """What a checkpoint holds of the listing. Each call looks at the files anew."""
        contents = contents_digest(self.paths, self.folder, self.sizes)
        return {
            "files": len(self.paths),
            "names and sizes": self.digest,
            **({"contents": contents} if contents else {}),
        }

    @cached_property
    def digest(self) -> str:
        """Stands for the names below the common folder and the sizes, so it stays the same when the folder moves."""
        names = [identity(path) if is_url(path) else self._absolute(path).replace(os.sep, "/") for path in self.paths]
        first, last = (pick(name.partition("?")[0] for name in names) for pick in (min, max))
        folder = max(at + 1 for at, letter in enumerate(first) if letter == "/" and last.startswith(first[: at + 1]))
        described = json.dumps([[name[folder:] for name in names], self.sizes])
        return hashlib.blake2b(described.encode(), digest_size=8).hexdigest()

    @cached_property
    def seen_by_workers(self) -> bool:
        """Whether another process finds the same data under these names, unlike under /dev/stdin or memory://."""
        return all(
            _SEEN_BY_WORKERS.match(path)
            if is_url(path)
            else not path.startswith(("/dev/std", "/dev/fd/", "/proc/"))
            and (size or os.path.isfile(locate(path, self.folder)))
            for path, size in zip(self.paths, self.sizes, strict=True)
        )

    def folders_below_root(self, folder: str) -> list[str]:
        """The names of the folders that lead from `root` to one that holds listed files."""
        if self.root is None:
            return []
        spelled_out = folder if is_url(folder) else self._absolute(folder)
        return _names_in(spelled_out)[len(_names_in(self.root)) :]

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
    roots: set[str] = set()
    for name in names:
        found = remote[name] if name in remote else _list_local(name)
        if len(found) == 1 and found[0][0] == name:
            roots.add(os.path.dirname(redact(name)))
        else:
            root = _fixed_folder(name)
            roots.add(root)
            if not (found := [file for file in found if _is_data(file[0], root)]):
                raise FileNotFoundError(_nothing_at(name))
            # Patterns that overlap do not repeat a file. Naming it twice does.
            found = [file for file in found if not seen or _spelled_out(file[0]) not in seen]
        if len(names) > 1:
            seen.update(_spelled_out(path) for path, _ in found)
        files += found
    paths, sizes = zip(*files, strict=True)
    shared = os.path.commonprefix([_names_in(_spelled_out(root)) for root in roots])  # noqa: RUF071
    return Listing(paths, sizes, root="/".join(shared))


def _names_in(path: str) -> list[str]:
    return [name for name in _SEPARATOR.split(path) if name]


def _is_data(path: str, root: str) -> bool:
    *folders, name = _SEPARATOR.split(path.removeprefix(root)) if "_" in path else [os.path.basename(path)]
    return not _NOT_DATA.fullmatch(name) and not any(folder in _NOT_DATA_FOLDERS for folder in folders)


def _fixed_folder(pattern: str) -> str:
    """The leading folders of a pattern that stand for themselves."""
    start = 0 if is_url(pattern) else len(_existing_folder(pattern))
    wildcard = _WILDCARD.search(pattern, start)
    return redact(os.path.dirname(pattern[: wildcard.start()]) if wildcard else pattern)


def _existing_folder(pattern: str) -> str:
    """The longest start of a pattern that is the name of a folder, whatever brackets or braces that has."""
    while pattern and not os.path.isdir(pattern):
        if (parent := os.path.dirname(pattern)) == pattern:
            return ""
        pattern = parent
    return pattern


def _spelled_out(path: str) -> str:
    return path if is_url(path) else os.path.abspath(path)


def sizes_of(
    paths: Sequence[str], storage_options: Mapping[str, Any] | None, cache_dir: str | None = None
) -> list[int | None]:
    """Look up the sizes of files that no listing knows."""
    urls = [path for path in paths if is_url(path)]
    found = dict(zip(urls, list_remote_many(urls, storage_options, cache_dir), strict=True)) if urls else {}
    return [(found[path] or [("", None)])[0][1] if path in found else os.path.getsize(path) for path in paths]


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
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    folder = _existing_folder(pattern)
    return [folder + rest for rest in expand_braces(pattern[len(folder) :])]


def _list_local(pattern: str) -> list[File]:
    """A name that exists is taken as it stands, even if it looks like a pattern. A glob matches files only."""
    if os.path.isdir(pattern):
        return sorted(_walk(pattern, frozenset()))
    if os.path.exists(pattern):
        return [(pattern, os.path.getsize(pattern))]
    folder = _existing_folder(pattern)
    escaped = glob.escape(folder) + pattern[len(folder) :]
    # A link that leads nowhere makes `stat` raise, where leaving it out would lose a shard in silence.
    matches = ((path, os.stat(path)) for path in sorted(set(glob.iglob(escaped, recursive=True))))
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
    rest = name if is_url(name) else name[len(_existing_folder(name)) :]
    brackets = " Brackets stand for one of the characters in them: write [[] for a bracket itself." * ("[" in rest)
    if is_url(name):
        return f"No file matches {redact(name)}.\nCheck the URL and the pattern.{brackets}"
    if os.path.isdir(name):
        return f"The folder {name} holds no file.\nCheck the path."
    where = "" if os.path.isabs(name) else f" in {os.getcwd()}"
    if not _WILDCARD.search(rest):
        return f"There is no file or folder {name}{where}.\nCheck the path."
    advice = f"Check the pattern: case counts, and only ** looks into subfolders.{brackets}"
    return f"No file matches {name}{where}.\n{advice}"
