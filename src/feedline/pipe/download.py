"""`download`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from feedline.io.braces import expand_braces
from feedline.io.cache.downloads import Download, Downloader, file_names, unpacked_name
from feedline.io.cache.store import local_folder
from feedline.io.remote import is_url, redact
from feedline.pipe.base import pipe_of
from feedline.stages.flatten import Flatten
from feedline.stages.sources import Indexed

if TYPE_CHECKING:
    from feedline.pipe import Pipe

Hashes = str | Sequence[str] | Mapping[str, str]


def download(
    urls: str | Iterable[str],
    directory: str | os.PathLike[str],
    *,
    sha256: Hashes | None = None,
    extract: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Pipe[str]:
    """A pipe of local paths. Each URL is fetched and verified once, by one of the processes that share `directory`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     (source := pathlib.Path(folder, "words.txt")).write_text("one\\ntwo")
    ...     list(fl.read_lines(fl.download(source.as_uri(), f"{folder}/data")))
    7
    ['one', 'two']

    Args:
        urls: One URL or a list, with braces but no globs.
        sha256: One hash, a list with one for each URL, or a dict by URL or file name.
        extract: Yield the files inside tar and zip archives, sorted, and unpack compressed files.
        progress: Show a bar, if there is a terminal or a notebook.
    """
    expanded = _expanded(urls)
    names = file_names(expanded)
    if extract:
        _refuse_clashes(names)
    hashes = {} if sha256 is None else _by_name(sha256, expanded, names)
    by_name = dict(zip(names, expanded, strict=True))
    downloader = Downloader(local_folder("directory", directory), by_name, hashes, storage_options, progress)
    fn = downloader.extract if extract else downloader.fetch
    paths = Download(Indexed(tuple(names)), fn, "download", inline=True)
    return pipe_of(Flatten(paths, title="download") if extract else paths)


def _expanded(urls: str | Iterable[str]) -> list[str]:
    given: list[Any] = list(urls) if isinstance(urls, Iterable) and not isinstance(urls, str | bytes) else [urls]
    if not given:
        raise ValueError("download was given no URL.\nCheck the code that made the list.")
    for url in given:
        if not isinstance(url, str) or not is_url(url):
            shown = (
                repr(url.partition("?")[0].rpartition("@")[2]) if isinstance(url, str) else f"a {type(url).__name__}"
            )
            raise ValueError(f"download takes URLs such as https://host/name, not {shown}.\nFor paths, use files.")
        if "*" in redact(url):
            raise ValueError(f"download takes no globs, such as {redact(url)}.\nPass list(fl.files(pattern)).")
    # A set has another order in another process, and ranks have to agree.
    ordered = sorted(given) if isinstance(urls, set | frozenset) else given
    return [each for url in ordered for each in expand_braces(url)]


def _by_name(sha256: Hashes, urls: list[str], names: list[str]) -> dict[str, str]:
    if isinstance(sha256, Mapping):
        hashes = [
            sha256.get(url) or sha256.get(redact(url)) or sha256.get(name)
            for url, name in zip(urls, names, strict=True)
        ]
    else:
        hashes = [sha256] if isinstance(sha256, str) else list(sha256)
    if len(hashes) != len(urls):
        raise ValueError(
            f"sha256 has {len(hashes)} hashes for {len(urls)} URLs.\nGive one for each, as a list or a dict."
        )
    by_name = {}
    for name, each in zip(names, hashes, strict=True):
        if not isinstance(each, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", each):
            raise ValueError(f"The sha256 of {name} must be 64 hex digits, not {each!r}.")
        by_name[name] = each.lower()
    return by_name


def _refuse_clashes(names: list[str]) -> None:
    owners = {name: name for name in names}
    for name in names:
        if (other := owners.setdefault(unpacked_name(name), name)) != name:
            raise ValueError(
                f"{name} and {other} would both go to {unpacked_name(name)}.\nDownload them to different directories."
            )
