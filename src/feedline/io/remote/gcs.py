"""Google Cloud Storage through gcsfs, with two kinds of request that its file interface does not offer."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from feedline.io.remote.endpoint import Cancellation, Info, Response
from feedline.io.remote.errors import Fault
from feedline.io.remote.filesystems import FileSystem
from feedline.io.remote.web import Web


class GCS(FileSystem):
    _version: tuple[str, Info] | None = None
    """The object's generation when it was last looked at, and what was said of it."""

    def _details(self, cancellation: Cancellation) -> tuple[dict[str, Any], Info]:
        details, info = super()._details(cancellation)
        # Zonal buckets are read by another protocol, which only gcsfs' own `cat_file` speaks.
        by_http = details.get("generation") and details.get("storageClass") != "RAPID"
        self._version = (str(details["generation"]), info) if by_http else None
        return details, info

    @contextmanager
    def get(self, offset: int, stop: int | None, cancellation: Cancellation) -> Iterator[Response]:
        """A reply names the object's generation, so a range costs one request and needs no look before and after."""
        if stop is not None and (version := self._version) is not None:
            generation, info = version
            if not info.decoded and offset < (stop := min(stop, info.size or 0)):
                headers, data = self._range(offset, stop, cancellation)
                span = re.match(r"bytes (\d+)-", headers.get("Content-Range", ""))
                if headers.get("X-Goog-Generation") == generation:
                    yield Response(info, int(span[1]) if span else 0, iter([data]), stop)
                    return
        with super().get(offset, stop, cancellation) as reply:
            yield reply

    def _range(self, start: int, stop: int, cancellation: Cancellation) -> tuple[Any, bytes]:
        headers = {"Range": f"bytes={start}-{stop - 1}"}

        def request(system: Any, path: str) -> tuple[Any, bytes]:
            replied, data = system.call("GET", system.url(path), headers=headers)
            return replied, data

        try:
            return self._call(request, cancellation)
        except Fault as fault:
            if fault.status != 416:  # The object has shrunk, which a new look at it will show.
                raise
        return {}, b""

    def _decoded_chunks(self, cancellation: Cancellation) -> Iterator[bytes]:
        """Stream the object, which gcsfs could only fetch into memory whole."""
        yield from self._call(self._download_link, cancellation).decoded_chunks(cancellation)

    def _download_link(self, system: Any, path: str) -> Web:
        url, headers = system.url(path), dict[str, str]()
        system.credentials.apply(headers)
        if payer := system.requester_pays:
            url += f"&userProject={quote(payer if isinstance(payer, str) else system.project)}"
        return Web(url, {"headers": headers}, self._timeout)
