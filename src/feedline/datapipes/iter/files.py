"""The datapipes that list, open, check and write local files."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from fnmatch import fnmatch
from functools import partial
from typing import Any

from feedline.core import checks
from feedline.datapipes.base import IterDataPipe
from feedline.datapipes.iter.sources import IterableWrapper
from feedline.datapipes.planning import DryPlanner, Input, Nominal, Planned, Planner, datapipe
from feedline.datapipes.streams import StreamWrapper
from feedline.io.braces import expand_braces
from feedline.io.cache.atomic import atomic_write
from feedline.io.listing import as_path
from feedline.pipe import Pipe
from feedline.pipe.sources import items
from feedline.stages.maps import Map

Masks = str | Sequence[str]
Roots = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Input


def in_caller(pipe: Pipe[Any], fn: Callable[[Any], Any], title: str) -> Pipe[Any]:
    return Pipe(Map(pipe._stage, fn, title, inline=True))


def matches(path: str, masks: Masks) -> bool:
    name = os.path.basename(path)
    return not masks or any(fnmatch(name, mask) for mask in ([masks] if isinstance(masks, str) else masks))


def listing(plan: Planner, roots: Roots, list_one: Callable[[Any], list[str]]) -> Pipe[str]:
    """Roots that are known now are listed now, so that the paths are indexed and a checkpoint holds their number."""
    if isinstance(roots, IterDataPipe):
        return plan(roots).flatmap(list_one, inline=True)
    named = [as_path(root) for root in ([roots] if isinstance(roots, str | os.PathLike) else roots)]
    return items([] if isinstance(plan, DryPlanner) else [path for root in named for path in list_one(root)])


def _list_local(masks: Masks, recursive: bool, absolute: bool, root: Any) -> list[str]:
    def refuse(error: OSError) -> None:
        raise error

    root = os.path.abspath(root) if absolute else as_path(root)
    if os.path.isfile(root):
        return [root] if matches(root, masks) else []
    found = []
    for folder, below, names in os.walk(root, onerror=refuse):
        below[:] = sorted(below) if recursive else []
        found += [os.path.join(folder, name) for name in sorted(names) if matches(name, masks)]
    return found


@datapipe("list_files")
class FileLister(Nominal[str]):
    """The files in each root whose names match `masks`, sorted whatever `non_deterministic` says.

    >>> _ = open("a.txt", "w").close(), open("b.csv", "w").close()
    >>> list(FileLister(".", "*.txt"))
    ['./a.txt']
    """

    root: Roots = "."
    masks: Masks = ""
    _: KW_ONLY
    recursive: bool = False
    abspath: bool = False
    non_deterministic: bool = False
    length: int = -1

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return listing(plan, self.root, partial(_list_local, self.masks, self.recursive, self.abspath))


@datapipe("shard_expand")
class ShardExpander(Planned[str]):
    """The names that each brace pattern stands for.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper(["part-{08..10}.tar"]).shard_expand())
    ['part-08.tar', 'part-09.tar', 'part-10.tar']
    """

    source_datapipe: Input

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.source_datapipe).flatmap(expand_braces, inline=True)


def _open(mode: str, encoding: str | None, path: Any) -> tuple[Any, StreamWrapper]:
    return path, StreamWrapper(open(as_path(path), mode, encoding=encoding))


@datapipe("open_files")
class FileOpener(Nominal[tuple[str, StreamWrapper]]):
    """Each path with the file, open for reading text (`"r"`, `"t"`, `"rt"`) or bytes (`"b"`, `"rb"`).

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> _ = open("a.txt", "w").write("hello")
    >>> [(path, file.read()) for path, file in IterableWrapper(["a.txt"]).open_files("b")]
    [('a.txt', b'hello')]
    """

    datapipe: Input
    mode: str = "r"
    encoding: str | None = None
    length: int = -1

    _gives_streams = True

    def __post_init__(self) -> None:
        if isinstance(self.datapipe, list | tuple):
            self.datapipe = IterableWrapper(self.datapipe)
        super().__post_init__()

    def _plan(self, plan: Planner) -> Pipe[Any]:
        binary = "b" in checks.one_of("mode", self.mode, ("b", "t", "rb", "rt", "r"))
        if binary and self.encoding is not None:
            raise ValueError(f"mode={self.mode!r} reads bytes, and takes no encoding.\nLeave one of them out.")
        return in_caller(plan(self.datapipe), partial(_open, "rb" if binary else "r", self.encoding), "open_files")


def _checked(hashes: Mapping[Any, str], algorithm: str, rewind: bool, item: Any) -> tuple[Any, Any]:
    name, data = item
    if name not in hashes:
        raise RuntimeError(f"hash_dict has no hash for {name}.\nAdd one for each file.")
    digest, streamed = hashlib.new(algorithm), hasattr(data, "read")
    chunks: Iterator[Any] = iter(lambda: data.read(1 << 20) or None, None) if streamed else iter([data])
    for chunk in chunks:
        digest.update(chunk.encode() if isinstance(chunk, str) else chunk)
    if (found := digest.hexdigest()) != hashes[name].lower():
        raise RuntimeError(
            f"{name} has the {algorithm} hash {found}, and hash_dict expects {hashes[name]}.\nDelete it and try again."
        )
    if not streamed:
        return name, data
    if rewind:
        data.seek(0)
    return name, data if isinstance(data, StreamWrapper) else StreamWrapper(data)


@datapipe("check_hash")
class HashChecker(Planned[tuple[str, Any]]):
    """Passes on each `(name, file or data)` whose hash is `hash_dict[name]`, and raises on any other.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> hashes = {"a": "d41d8cd98f00b204e9800998ecf8427e"}
    >>> list(IterableWrapper([("a", b"")]).check_hash(hashes, "md5"))
    [('a', b'')]
    """

    source_datapipe: Input
    hash_dict: Mapping[Any, str]
    hash_type: str = "sha256"
    rewind: bool = True

    _reads_streams = True

    def _plan(self, plan: Planner) -> Pipe[Any]:
        checks.one_of("hash_type", self.hash_type, ("sha256", "md5"))
        check = partial(_checked, self.hash_dict, self.hash_type, self.rewind)
        return in_caller(plan(self.source_datapipe), check, "check_hash")


def writing_mode(mode: Any) -> Any:
    """TorchData lets "t" and "b" stand for "wt" and "wb"."""
    return f"w{mode}" if mode in ("", "t", "b") else mode


def _save(mode: str, filepath_fn: Callable[[Any], Any] | None, item: Any) -> Any:
    name, data = item
    path = name if filepath_fn is None else filepath_fn(name)
    if mode not in ("w", "wt", "wb"):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, mode) as file:
            file.write(data)
        return path
    with atomic_write(path) as binary:
        if mode == "wb":
            binary.write(data)
        else:
            text = io.TextIOWrapper(binary, "utf-8", write_through=True)
            text.write(data)
            text.detach()
    return path


@datapipe("save_to_disk")
class Saver(Planned[str]):
    """Writes each `(name, data)` to `filepath_fn(name)`, whole or not at all, and yields the path.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a", "text")]).save_to_disk(filepath_fn="out/{}.txt".format))
    ['out/a.txt']
    """

    source_datapipe: Input
    mode: str = "w"
    filepath_fn: Callable[[Any], Any] | None = None

    _gives_streams = False

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return in_caller(
            plan(self.source_datapipe), partial(_save, writing_mode(self.mode), self.filepath_fn), "save_to_disk"
        )
