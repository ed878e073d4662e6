"""S3 through s3fs, with one streamed request for a whole object in place of one for each block."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from os.path import commonprefix
from typing import Any
from urllib.parse import unquote

from feedline.io.remote.endpoint import CHUNK, Cancellation, Info, Response, range_header
from feedline.io.remote.errors import Fault
from feedline.io.remote.filesystems import FileSystem, as_fault
from feedline.io.remote.urls import split_login

_NAMES_WORTH_A_PAGE = 100


class S3(FileSystem):
    may_decode = False

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        self._bare, login = split_login(url)
        # Retries are ours, so that they are counted and bounded in one place.
        config = {"connect_timeout": timeout, "read_timeout": timeout, "retries": {"total_max_attempts": 1}}
        config = {"max_pool_connections": 256, **config, **options.get("config_kwargs", {})}
        options = {"use_listings_cache": False, **options, "config_kwargs": config}
        if login:
            options["key"], _, options["secret"] = map(unquote, login.partition(":"))
        super().__init__(url, options, timeout)

    def _resolve(self) -> tuple[Any, str]:
        if self._resolved is None:
            from fsspec.core import url_to_fs

            self._resolved = url_to_fs(self._bare, **self._options)
            self._resolved[0].retries = 1
        return self._resolved

    def sizes(self, names: Collection[str], cancellation: Cancellation) -> dict[str, int]:
        try:
            return self._sizes(names, cancellation, in_order=True)
        except Fault as fault:
            if fault.status not in (400, 501):
                raise
        # Directory buckets list in no order, and so take neither a key to start after nor a part of a name.
        return self._sizes(names, cancellation, in_order=False)

    def _sizes(self, names: Collection[str], cancellation: Cancellation, *, in_order: bool) -> dict[str, int]:
        first, last = min(names), max(names)
        prefix = commonprefix([first, last]) if in_order else ""  # noqa: RUF071 - S3's prefixes are not folders

        def page(system: Any, path: str) -> tuple[dict[str, int], str | None]:
            bucket, key, _ = system.split_path(path)
            folder = f"{key}/" if key else ""
            arguments = {"Bucket": bucket, "Prefix": folder + prefix, **system.req_kw}
            if token is not None:
                arguments["ContinuationToken"] = token
            elif in_order:
                arguments["StartAfter"] = folder + first[:-1]
            reply = system.call_s3("list_objects_v2", Delimiter="/", **arguments)
            listed = {each["Key"].removeprefix(folder): each["Size"] for each in reply.get("Contents", ())}
            return listed, reply.get("NextContinuationToken")

        # Keys come 1,000 to a page. The names may be a few among millions, so the pages are counted.
        found: dict[str, int] = {}
        token = None
        for _ in range(len(names) // _NAMES_WORTH_A_PAGE + 1):
            listed, token = self._call(page, cancellation)
            found |= {name: size for name, size in listed.items() if name in names}
            if token is None or len(found) == len(names) or (in_order and max(listed, default="") >= last):
                break
        return found

    @contextmanager
    def get(self, offset: int, stop: int | None, cancellation: Cancellation) -> Iterator[Response]:
        def request(system: Any, path: str) -> Any:
            bucket, key, version = system.split_path(path)
            arguments = {"Bucket": bucket, "Key": key, "Range": range_header(offset, stop), **system.req_kw}
            if version:
                arguments["VersionId"] = version
            return system.call_s3("get_object", system.s3_additional_kwargs, **arguments)

        try:
            response = self._call(request, cancellation)
        except Fault as fault:
            if fault.status != 416:
                raise
            response = None
        if response is None:  # The offset is at or past the end.
            yield Response(self.stat(cancellation), offset, iter(()))
            return
        body, loop = response["Body"], self._resolve()[0].loop
        span = response.get("ContentRange")
        size = int(span.rpartition("/")[2]) if span else response["ContentLength"]
        start = offset if span else 0
        end = start + response["ContentLength"] if "ContentLength" in response else None
        try:
            with cancellation.through(lambda: loop.call_soon_threadsafe(body.close)):
                yield Response(Info(size, response.get("ETag")), start, self._chunks(loop, body), end)
        finally:
            loop.call_soon_threadsafe(body.close)

    def _chunks(self, loop: Any, body: Any) -> Iterator[bytes]:
        from fsspec.asyn import sync

        while True:
            try:
                chunk = sync(loop, body.read, CHUNK, timeout=self._timeout)
            except Exception as error:
                raise as_fault(error) from None
            if not chunk:
                return
            yield chunk
