"""Any file system that fsspec knows."""

import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from feedline.core.extras import require
from feedline.io.remote.endpoint import Cancellation, Cancelled, Child, Endpoint, Info, Response
from feedline.io.remote.errors import Fault
from feedline.io.remote.pauses import asked_pause
from feedline.io.remote.urls import split_query

T = TypeVar("T")

_EXTRAS = {
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
    "hf": ("huggingface_hub", "hf"),
}
_TAGS = ("ETag", "etag", "generation", "blob_id", "xet_hash")
_TIMES = ("LastModified", "last_modified", "mtime", "updated", "created")
_SETUP_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 18, 1 << 23
# The timeouts allowed for a call that hides many pages of a listing, or a whole object.
_LONG_CALL = 20


class FileSystem(Endpoint):
    """Reads in growing blocks, and looks at the object after each, as fsspec has no conditional read."""

    may_decode = True

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        scheme = url.partition("://")[0]
        if scheme in _EXTRAS:
            require(*_EXTRAS[scheme], f"Reading {scheme}:// URLs")
        self._url = url
        self._options = options
        self._timeout = timeout
        self._resolved: tuple[Any, str] | None = None

    def _resolve(self) -> tuple[Any, str]:
        """Return the file system and the path in it. This may connect, so it counts as a request."""
        if self._resolved is None:
            from fsspec.core import url_to_fs

            self._resolved = url_to_fs(self._url, **self._options)
        return self._resolved

    def stat(self, cancellation: Cancellation) -> Info:
        return self._details(cancellation)[1]

    def _details(self, cancellation: Cancellation) -> tuple[dict[str, Any], Info]:
        def look(system: Any, path: str) -> tuple[dict[str, Any], Info]:
            system.invalidate_cache(path)
            details = system.info(path)
            return details, _describe(details)

        return self._call(look, cancellation)

    def children(self, cancellation: Cancellation) -> list[Child]:
        def look(system: Any, path: str) -> list[Child]:
            system.invalidate_cache(path)
            first, link, rest = self._url.partition("::") if self._url.count("://") > 1 else (self._url, "", "")
            base, query = split_query(first)
            base = base if base.endswith("/") else base + "/"
            found = []
            for details in system.ls(path, detail=True):
                # Object stores list a folder's own placeholder, and a file lists itself.
                if details["name"].strip("/") != path.strip("/"):
                    name = details["name"].rstrip("/").rpartition("/")[2]
                    url = f"{base}{name}{'?' if query else ''}{query}{link}{rest}"
                    found.append(Child(name, url, _describe(details)))
            return found

        return self._call(look, cancellation, _LONG_CALL)

    @contextmanager
    def get(self, offset: int, stop: int | None, cancellation: Cancellation) -> Iterator[Response]:
        info = self.stat(cancellation)
        if info.is_folder:
            raise Fault("it is a folder", lasting=True)
        if info.decoded:
            with closing(self._decoded(info, cancellation)) as chunks:
                yield Response(info, 0, chunks)
        else:
            yield Response(info, offset, self._blocks(info, offset, stop, cancellation), stop)

    def _blocks(self, info: Info, start: int, stop: int | None, cancellation: Cancellation) -> Iterator[bytes]:
        length = _FIRST_BLOCK if stop is None else _LARGEST_BLOCK
        end = min(sys.maxsize if each is None else each for each in (stop, info.size))
        while start < end:
            asked = min(length, end - start)
            block = self._block(start, start + asked, cancellation)
            self._check_unchanged(info, cancellation)
            if len(block) > asked:
                raise Fault(f"the file system gave {len(block):,} bytes for a range of {asked:,}", lasting=True)
            if not block:
                return
            yield block
            start += len(block)
            length = min(length * 4, _LARGEST_BLOCK)

    def _decoded(self, info: Info, cancellation: Cancellation) -> Generator[bytes, None, None]:
        chunks = self._decoded_chunks(cancellation)
        first = next(chunks, b"")
        self._check_unchanged(info, cancellation)
        yield first
        yield from chunks

    def _decoded_chunks(self, cancellation: Cancellation) -> Iterator[bytes]:
        """The whole object, since a range of it would count stored bytes."""
        yield self._call(lambda system, path: bytes(system.cat_file(path)), cancellation, _LONG_CALL)

    def _check_unchanged(self, info: Info, cancellation: Cancellation) -> None:
        if self.stat(cancellation) != info:
            raise Fault("the object changed")  # The next attempt finds out how.

    def _block(self, start: int, end: int, cancellation: Cancellation) -> bytes:
        return self._call(lambda system, path: bytes(system.cat_file(path, start=start, end=end)), cancellation)

    def _call(self, request: Callable[[Any, str], T], cancellation: Cancellation, timeouts: int = 1) -> T:
        """Make a request on a thread that can be left behind, since not every file system has a timeout."""
        outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

        def run() -> None:
            try:
                outcomes.put((request(*self._resolve()), None))
            except BaseException as error:
                outcomes.put((None, error))

        thread = threading.Thread(target=run, name="feedline-request", daemon=True)
        with cancellation.through(lambda: outcomes.put((None, Cancelled()))):
            thread.start()
            try:
                result, error = outcomes.get(timeout=self._timeout * timeouts)
            except queue.Empty:
                raise Fault("the server timed out") from None
        thread.join(0.5)
        if error is None:
            return result  # type: ignore[no-any-return]
        raise error if isinstance(error, Cancelled | ImportError | Fault) else as_fault(error)


def _describe(details: Mapping[str, Any]) -> Info:
    tag, modified = (next((str(details[key]) for key in keys if details.get(key)), None) for keys in (_TAGS, _TIMES))
    size = None if details.get("size") is None else int(details["size"])
    azure_settings = details.get("content_settings") or {}
    decoded = (details.get("contentEncoding") or azure_settings.get("content_encoding")) == "gzip"
    return Info(size, tag, None if tag else modified, details["type"] == "directory", decoded)


def as_fault(error: BaseException) -> Fault:
    """Tell from another library's exception whether trying again can help."""
    reason = f"{type(error).__name__}: {error}"
    for cause in filter(None, (error, error.__cause__)):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            metadata = response.get("ResponseMetadata", {})
            status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
            if response.get("Error", {}).get("Code") == "RequestTimeout":  # S3 sends this as a 400.
                status = 408
        else:
            status = getattr(response, "status_code", None) or getattr(cause, "status", getattr(cause, "code", None))
            if status == 400 and type(cause).__module__.startswith("aiohttp"):  # Its name for a reply that was cut.
                status = None
            headers = getattr(response, "headers", None) or getattr(cause, "headers", None) or {}
        if isinstance(status, int) and 400 <= status < 600:
            return Fault(f"the server answered {status} ({reason})", status=status, pause=asked_pause(status, headers))
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Fault("there is no such object", status=404)
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return Fault(reason, status=403)
    mistaken = isinstance(error, ValueError | TypeError | LookupError | NotImplementedError | IsADirectoryError)
    return Fault(reason, lasting=mistaken or type(error).__name__ in _SETUP_ERRORS)
