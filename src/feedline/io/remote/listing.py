"""Turning URLs, folders and globs into files.

The walk is ours because fsspec's `glob` and `find` leave out, in silence, a folder whose listing fails.
"""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from feedline.io.cache.store import Store
from feedline.io.remote import offline
from feedline.io.remote.client import Client
from feedline.io.remote.endpoint import Cancellation, File
from feedline.io.remote.errors import NetworkError
from feedline.io.remote.urls import is_web, redact, split_login, split_query

_AT_ONCE = 16
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_DEEPEST = 64
# The right to read does not bring the right to list, and not every store can list as it is asked to.
_CANNOT_LIST = (400, 401, 403, 404, 405, 501)


class _Step(NamedTuple):
    """One request: list the folder `url` for what matches `parts`, or with no `parts`, see what `url` is."""

    pattern: int
    url: str
    parts: tuple[str, ...] = ()
    depth: int = 0


def list_with_cache(patterns: Sequence[str], options: Mapping[str, Any] | None, store: Store) -> list[list[File]]:
    """List the patterns and keep the result, or use the one that was kept if a server is down."""
    cached = offline.cached_listing(store, patterns, options)
    if cached is not None:
        one_per_server = {tuple(redact(url).split("/")[:3]): url for files in cached for url, _ in files[:1]}
        if any(_is_down(Client(url, options)) for url in one_per_server.values()):
            return cached
    listed = list_patterns(patterns, options)
    offline.note_listing(store, patterns, options, listed)
    return listed


def _is_down(client: Client) -> bool:
    cancellation = Cancellation()
    try:
        return offline.unless_down(client, partial(client.endpoint.stat, cancellation), cancellation) is None
    except NetworkError:  # A refusal is an answer. The file may simply be gone.
        return False


def list_patterns(patterns: Sequence[str], storage_options: Mapping[str, Any] | None) -> list[list[File]]:
    found: list[dict[str, int | None]] = [{} for _ in patterns]
    steps = [_Step(number, *_split(pattern)) for number, pattern in enumerate(patterns)]
    cancellation = Cancellation()
    with ThreadPoolExecutor(_AT_ONCE, "feedline-listing") as pool:
        try:
            sizes = _sizes_in_bulk([step.url for step in steps if not step.parts], storage_options, cancellation)
            for step in steps:
                if step.url in sizes:
                    found[step.pattern][step.url] = sizes[step.url]
            steps = [step for step in steps if step.url not in sizes]
            while steps:
                outcomes = pool.map(lambda step: _take(step, Client(step.url, storage_options), cancellation), steps)
                following: list[_Step] = []
                for step, (files, more) in zip(steps, outcomes, strict=True):
                    found[step.pattern].update(files)
                    following += more
                steps = list(dict.fromkeys(following))
        finally:
            cancellation.cancel()
            pool.shutdown(cancel_futures=True)
    return [sorted(files.items()) for files in found]


def _sizes_in_bulk(
    urls: Sequence[str], storage_options: Mapping[str, Any] | None, cancellation: Cancellation
) -> dict[str, int]:
    """Ask each folder that holds many of the URLs for their sizes. Any that it leaves out are asked for singly."""
    folders: dict[str, set[str]] = {}
    for url in urls:
        folder, _, name = url.rpartition("/")
        if name and "?" not in url:
            folders.setdefault(f"{folder}/", set()).add(name)
    sizes: dict[str, int] = {}
    for folder, names in folders.items():
        if len(names) > _AT_ONCE:
            client = Client(folder, storage_options)
            try:
                told = client.call("list", partial(client.endpoint.sizes, names), cancellation)
            except NetworkError as error:
                if error.status not in _CANNOT_LIST:
                    raise
            else:
                sizes |= {folder + name: size for name, size in told.items() if name in names}
    return sizes


def _split(pattern: str) -> tuple[str, tuple[str, ...]]:
    """Part a pattern into the URL before its first wildcard, and the names from there on."""
    first, link, rest = pattern.partition("::") if _is_chain(pattern) else (pattern, "", "")
    bare, login = split_login(first)
    base, query = split_query(bare)
    scheme, _, path = base.partition("://")
    names = path.split("/")
    web = is_web(pattern)
    fixed = next((n for n, name in enumerate(names) if (n or not web) and _WILDCARD.search(name)), None)
    if fixed is None:
        return pattern, (("**",) if web and base.endswith("/") and not query else ())
    root = "".join(f"{name}/" for name in names[:fixed])
    url = f"{scheme}://{login}{'@' if login else ''}{root}{'?' if query else ''}{query}{link}{rest}"
    return url, tuple(unquote(name) if web else name for name in names[fixed:] if name)


def _is_chain(url: str) -> bool:
    return not is_web(url) and url.count("://") > 1


def _take(step: _Step, client: Client, cancellation: Cancellation) -> tuple[list[File], list[_Step]]:
    if not step.parts:
        info = client.call("find", client.endpoint.stat, cancellation)
        return ([], [step._replace(parts=("**",))]) if info.is_folder else ([(step.url, info.size)], [])
    if step.depth > _DEEPEST:
        raise NetworkError(f"{redact(step.url)} is {_DEEPEST} folders deep.\nLook for a link that forms a loop.")
    try:
        children = client.call("list", client.endpoint.children, cancellation)
    except NetworkError as error:
        if error.status == 404 and step.depth == 0:
            return [], []
        raise
    files: list[File] = []
    steps = []
    for name, url, info in children:
        for rest in _remainders(name, step.parts, info.is_folder):
            if info.is_folder:
                steps.append(_Step(step.pattern, url, rest, step.depth + 1))
            elif info.size is None:
                steps.append(_Step(step.pattern, url, (), step.depth + 1))
            else:
                files.append((url, info.size))
    return files, steps


def _remainders(name: str, parts: tuple[str, ...], is_folder: bool) -> list[tuple[str, ...]]:
    """Return each way in which `name` matches the start of `parts`, as what is then left to match."""
    part, rest = parts[0], parts[1:]
    hidden = name.startswith(".") and not part.startswith(".")
    if part == "**":
        ways = _remainders(name, rest, is_folder) if rest else []
        return [*ways, parts] if not hidden and (is_folder or not rest) else ways
    matches = not hidden and (name == part or fnmatchcase(name, part))
    return [rest] if matches and is_folder == bool(rest) else []
