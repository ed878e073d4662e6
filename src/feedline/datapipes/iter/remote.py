"""The datapipes that reach files through HTTP, fsspec and S3."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import urlencode, urlsplit

from feedline.core import checks
from feedline.core.terminal import printable
from feedline.datapipes.iter.absent import GOOGLE_DRIVE
from feedline.datapipes.iter.files import Masks, Roots, in_caller, listing, matches
from feedline.datapipes.planning import Input, Nominal, Planned, Planner, datapipe
from feedline.datapipes.streams import StreamWrapper
from feedline.io.listing import as_path
from feedline.io.remote import NetworkError, is_url, list_remote, open_remote, redact
from feedline.pipe import Pipe

Opened = tuple[str, StreamWrapper]

_REQUEST_OPTIONS = ("headers", "auth", "params", "cookies", "verify", "cert", "retries", "stream", "allow_redirects")


def _connect(url: str, options: Mapping[str, Any]) -> Any:
    """Open a URL and wait for its first bytes, so that a refusal is an error of this item."""
    file: Any = open_remote(url, options)
    try:
        file.peek(1)
    except BaseException:
        file.close()
        raise
    return file


def _storage_options(timeout: float | None, request: Mapping[str, Any]) -> dict[str, Any]:
    """What the keywords of `requests.get` are called in feedline."""
    options = {name: request[name] for name in ("headers", "auth", "retries") if request.get(name) is not None}
    if timeout is not None:
        options["timeout"] = max(timeout) if isinstance(timeout, tuple) else timeout
    if cookies := request.get("cookies"):
        cookie = "; ".join(f"{name}={value}" for name, value in cookies.items())
        options["headers"] = {**options.get("headers", {}), "Cookie": cookie}
    verify, cert = request.get("verify", True), request.get("cert")
    if verify is not True or cert:
        import ssl

        options["ssl"] = context = ssl.create_default_context(cafile=None if isinstance(verify, bool) else verify)
        if verify is False:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if cert:
            context.load_cert_chain(*(cert if isinstance(cert, tuple) else [cert]))
    return options


def _get(timeout: float | None, request: Mapping[str, Any], skips: bool, url: str) -> Opened | None:
    if urlsplit(url).hostname == "drive.google.com":
        raise NotImplementedError(f"{redact(url)} is tied to {GOOGLE_DRIVE}")
    query = urlencode(request.get("params") or {}, doseq=True)
    try:
        file = _connect(
            f"{url}{'&' if '?' in url else '?'}{query}" if query else url, _storage_options(timeout, request)
        )
    except NetworkError as error:
        if not skips:
            raise
        warnings.warn(printable(f"{redact(url)} is left out: {error}"), stacklevel=1)
        return None
    return url, StreamWrapper(file)


@datapipe("read_from_http")
class HttpReader(Planned[Opened]):
    """Each URL with its body as a binary file, which retries from the byte that it has reached.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> len(HttpReader(IterableWrapper(["https://example.com/train.csv"]), timeout=10))
    1

    Args:
        skip_on_error: Leave out, with a warning, a URL that cannot be opened.
        kwargs: `headers`, `auth`, `params`, `cookies`, `verify` and `cert` as `requests` takes them, and `retries`.
    """

    _gives_streams = True

    def __init__(
        self, source_datapipe: Input, timeout: float | None = None, skip_on_error: bool = False, **kwargs: Any
    ) -> None:
        unknown = [name for name, value in kwargs.items() if name not in _REQUEST_OPTIONS and value is not None]
        if unknown or kwargs.get("allow_redirects") is False:
            raise ValueError(
                f"{self!r} cannot use {', '.join(unknown) or 'allow_redirects=False'}.\n"
                "It takes headers, auth, params, cookies, verify, cert and retries. Set a proxy through http_proxy."
            )
        self.source_datapipe, self.timeout, self.skip_on_error = source_datapipe, timeout, skip_on_error
        self.kwargs = kwargs
        self.__post_init__()

    def _plan(self, plan: Planner) -> Pipe[Any]:
        get = partial(_get, self.timeout, self.kwargs, self.skip_on_error)
        opened = in_caller(plan(self.source_datapipe), get, "read_from_http")
        return opened.filter(bool, inline=True) if self.skip_on_error else opened


@datapipe("read_from_remote")
class OnlineReader(HttpReader):
    """`HttpReader`. Google Drive links are refused.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> len(IterableWrapper(["https://example.com/train.csv"]).read_from_remote())
    1
    """

    def __init__(
        self, source_datapipe: Input, *, timeout: float | None = None, skip_on_error: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(source_datapipe, timeout, skip_on_error, **kwargs)


def _list_folder(masks: Masks, options: Mapping[str, Any], root: Any) -> list[str]:
    from fsspec.core import url_to_fs

    system, path = url_to_fs(root := as_path(root), **options)
    if system.isfile(path):
        return [root] if matches(root, masks) else []
    scheme = root[: root.find("://") + 3] if "://" in root else ""
    names = sorted(name for name in system.ls(path, detail=False) if matches(name, masks))
    return [name if "://" in name else scheme + name for name in names]


@datapipe("list_files_by_fsspec")
class FSSpecFileLister(Nominal[str]):
    """The entries of each root whose names match `masks`, sorted. `kwargs` go to the file system.

    >>> from feedline.datapipes.iter import FileLister, IterableWrapper
    >>> _ = list(IterableWrapper([("memory://listed/a.txt", "")]).save_by_fsspec())
    >>> list(FSSpecFileLister("memory://listed"))
    ['memory:///listed/a.txt']
    """

    def __init__(self, root: Roots, masks: Masks = "", **kwargs: Any) -> None:
        self.root, self.masks, self.kwargs = root, masks, kwargs
        self.__post_init__()

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return listing(plan, self.root, partial(_list_folder, self.masks, self.kwargs))


def _open_with_fsspec(mode: str, for_open: Mapping[str, Any], options: Mapping[str, Any], path: Any) -> Any:
    from fsspec.core import url_to_fs

    system, inner = url_to_fs(as_path(path), **options)
    return system.open(inner, mode, **for_open)


def _open(mode: str, for_open: Mapping[str, Any], options: Mapping[str, Any], path: Any) -> Opened:
    if for_open or mode not in ("r", "rt", "rb") or not is_url(as_path(path)):
        return path, StreamWrapper(_open_with_fsspec(mode, for_open, options, path))
    file = _connect(path, options)
    return path, StreamWrapper(file if mode == "rb" else io.TextIOWrapper(file, "utf-8"))


@datapipe("open_files_by_fsspec")
class FSSpecFileOpener(Planned[Opened]):
    """Each path or URL with the open file. `kwargs` go to the file system, and `kwargs_for_open` to its `open`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> paths = IterableWrapper([("memory://opened/a.txt", "hello")]).save_by_fsspec()
    >>> [file.read() for _, file in paths.open_files_by_fsspec()]
    ['hello']
    """

    _gives_streams = True

    def __init__(
        self, source_datapipe: Input, mode: str = "r", *, kwargs_for_open: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self.source_datapipe, self.mode = source_datapipe, mode
        self.kwargs_for_open, self.kwargs = kwargs_for_open or {}, kwargs
        self.__post_init__()

    def _plan(self, plan: Planner) -> Pipe[Any]:
        opener = partial(_open, self.mode, self.kwargs_for_open, self.kwargs)
        return in_caller(plan(self.source_datapipe), opener, "open_files_by_fsspec")


def _save(opener: Callable[[Any], Any], filepath_fn: Callable[[Any], Any] | None, item: Any) -> Any:
    name, data = item
    path = name if filepath_fn is None else filepath_fn(name)
    with opener(path) as file:
        file.write(data)
    return path


@datapipe("save_by_fsspec")
class FSSpecSaver(Planned[str]):
    """Writes each `(name, data)` to the path or URL `filepath_fn(name)`, and yields that.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a", b"")]).save_by_fsspec("wb", "memory://saved/{}".format))
    ['memory://saved/a']
    """

    _gives_streams = False

    def __init__(
        self,
        source_datapipe: Input,
        mode: str = "w",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.source_datapipe, self.mode, self.filepath_fn = source_datapipe, mode, filepath_fn
        self.kwargs_for_open, self.kwargs = kwargs_for_open or {}, kwargs
        self.__post_init__()

    def _plan(self, plan: Planner) -> Pipe[Any]:
        opener = partial(_open_with_fsspec, self.mode, self.kwargs_for_open, self.kwargs)
        return in_caller(plan(self.source_datapipe), partial(_save, opener, self.filepath_fn), "save_by_fsspec")


def _s3_options(request_timeout_ms: int, region: str) -> dict[str, Any]:
    options: dict[str, Any] = {"client_kwargs": {"region_name": region}} if region else {}
    if request_timeout_ms != -1:
        options["timeout"] = checks.positive("request_timeout_ms", request_timeout_ms) / 1000
    return options


def _list_prefix(masks: Masks, options: Mapping[str, Any], prefix: str) -> list[str]:
    try:
        found = list_remote(prefix, options)
    except NetworkError as error:
        if error.status != 404 or not (found := list_remote(f"{prefix}*", options)):
            raise
    return [url for url, _ in found if matches(url, masks)]


@datapipe("list_files_by_s3")
class S3FileLister(Nominal[str]):
    """The URLs of the objects under each `s3://` prefix.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> len(IterableWrapper(["s3://bucket/train"]).list_files_by_s3(length=8))
    8
    """

    source_datapipe: Input
    length: int = -1
    request_timeout_ms: int = -1
    region: str = ""
    masks: Masks = ""

    def _plan(self, plan: Planner) -> Pipe[Any]:
        options = _s3_options(self.request_timeout_ms, self.region)
        return listing(plan, self.source_datapipe, partial(_list_prefix, self.masks, options))


@datapipe("load_files_by_s3")
class S3FileLoader(Planned[Opened]):
    """Each `s3://` URL with the object as a binary file. `buffer_size` and `multi_part_download` have no effect.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> len(IterableWrapper(["s3://bucket/train.csv"]).load_files_by_s3())
    1
    """

    source_datapipe: Input
    request_timeout_ms: int = -1
    region: str = ""
    buffer_size: int | None = None
    multi_part_download: bool | None = None

    _gives_streams = True

    def _plan(self, plan: Planner) -> Pipe[Any]:
        opener = partial(_open, "rb", {}, _s3_options(self.request_timeout_ms, self.region))
        return in_caller(plan(self.source_datapipe), opener, "load_files_by_s3")
