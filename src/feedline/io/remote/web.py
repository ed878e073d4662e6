"""HTTP and HTTPS.

fsspec's HTTP file system is not used, since it hides the status, the headers and the bytes that arrived before a
failure. Retrying from the byte reached needs all three.
"""

import base64
import html
import http.client
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from urllib3 import BaseHTTPResponse

from feedline.io.remote.connections import Session, as_fault, drain
from feedline.io.remote.endpoint import CHUNK, Cancellation, Child, Endpoint, Info, Response, range_header
from feedline.io.remote.errors import Fault
from feedline.io.remote.pauses import asked_pause
from feedline.io.remote.urls import identity, is_web, split_login, split_query

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_MAX_INDEX_BYTES = 256 << 20
_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)")
_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*(["'])(.*?)\1""", re.IGNORECASE | re.DOTALL)


class Web(Endpoint):
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        options = {**options.get("client_kwargs", {}), **options}
        if unknown := sorted(set(options) - {"headers", "auth", "ssl", "client_kwargs", "trust_env"}):
            raise ValueError(
                f"storage_options has {', '.join(unknown)}, which an HTTP URL cannot use.\n"
                "The options for HTTP are headers, auth, ssl, timeout and retries."
            )
        if not isinstance(options.get("ssl"), ssl.SSLContext | None):
            raise TypeError("storage_options['ssl'] must be an ssl.SSLContext.")
        self._given = url
        self._url, login = split_login(url)
        self._session = Session(options.get("ssl"), timeout)
        self._headers = {name.title(): value for name, value in dict(options.get("headers") or {}).items()}
        self._shortcut: str | None = None
        """Where a redirect last led a request for bytes. Later ones go straight there, while that works."""
        user, _, password = map(unquote, login.partition(":"))
        if auth := options.get("auth") or (login and (user, password)):
            self._headers["Authorization"] = "Basic " + base64.b64encode(f"{auth[0]}:{auth[1]}".encode()).decode()

    def stat(self, cancellation: Cancellation) -> Info:
        # A signature covers the method, so a signed URL refuses HEAD, as do some servers.
        if identity(self._url) == self._url:
            try:
                with self._request("HEAD", {}, cancellation) as (response, url):
                    info = _describe(response)[0]._replace(is_folder=self._led_to_folder(url))
                    if _unpacked_on_the_way(response):
                        info = info._replace(size=None)
                    drain(response)
                if info.size != 0:  # Servers that make up a body on demand give 0 for the one that HEAD leaves out.
                    return info
            except Fault as fault:
                if fault.status not in (400, 403, 405, 501):
                    raise
        with self._request("GET", {"Range": "bytes=0-0"}, cancellation) as (response, url):
            drain(response)
            return _describe(response)[0]._replace(is_folder=self._led_to_folder(url))

    def _led_to_folder(self, url: str) -> bool:
        return urlsplit(url).path == urlsplit(_escaped(self._url)).path + "/"

    def children(self, cancellation: Cancellation) -> list[Child]:
        page = bytearray()
        with self._request("GET", {}, cancellation) as (response, folder):
            size = _describe(response)[0].size
            for chunk in _chunks(response):
                page += chunk
                if len(page) > _MAX_INDEX_BYTES:
                    raise Fault("it is too large to be a folder's index page", lasting=True)
        if size is not None and len(page) < size:
            raise Fault("the connection closed early")
        bare, login = split_login(self._given)
        base, query = split_query(bare)
        base = base.replace("://", f"://{login}@", 1) if login else base
        folder = split_query(folder)[0]
        found = {}
        for _, link in _LINK.findall(page.decode(errors="replace")):
            target = split_query(urljoin(folder, html.unescape(link)))[0]
            name = target.removeprefix(folder).removesuffix("/")
            if target.startswith(folder) and name and "/" not in name:
                url = f"{base.rstrip('/')}/{target.removeprefix(folder)}{'?' if query else ''}{query}"
                found[name] = Child(unquote(name), url, Info(is_folder=target.endswith("/")))
        return list(found.values())

    @contextmanager
    def get(self, offset: int, stop: int | None, cancellation: Cancellation) -> Iterator[Response]:
        with self._request_bytes({"Range": range_header(offset, stop)}, cancellation) as response:
            info, start, end = _describe(response)
            if response.status == 416:
                drain(response)
                yield Response(Info(info.size), offset if info.size is None else info.size, iter(()))
            else:
                yield Response(info, start, _chunks(response), end)

    def decoded_chunks(self, cancellation: Cancellation) -> Iterator[bytes]:
        """The whole body, sent compressed if the server likes, and unpacked here."""
        with self._request("GET", {"Accept-Encoding": "gzip"}, cancellation) as (response, _):
            yield from _chunks(response, decode=True)

    @contextmanager
    def _request_bytes(self, headers: dict[str, str], cancellation: Cancellation) -> Iterator[BaseHTTPResponse]:
        """Follow the redirects only once for an object: the Hugging Face Hub rations them, and a seek needs a GET."""
        with ExitStack() as stack:
            response = None
            if (shortcut := self._shortcut) is not None:
                with suppress(Fault):  # It may have expired, or its host may be down while the first has another.
                    response, url = stack.enter_context(self._request("GET", headers, cancellation, shortcut))
            if response is None:
                self._shortcut = None
                response, url = stack.enter_context(self._request("GET", headers, cancellation))
            self._shortcut = None if url == _escaped(self._url) else url
            try:
                yield response
            except Fault:
                self._shortcut = None
                raise

    @contextmanager
    def _request(
        self, method: str, headers: dict[str, str], cancellation: Cancellation, url: str | None = None
    ) -> Iterator[tuple[BaseHTTPResponse, str]]:
        """Give a good response, and the URL that the redirects led to."""
        url = url or _escaped(self._url)
        for _ in range(_MAX_REDIRECTS):
            with as_fault():
                # The caller's headers may hold a token, which is not for the host that a redirect names.
                own = self._headers if _same_site(self._url, url) else {}
            with self._session.request(
                method, url, {"User-Agent": "feedline", **own, **headers}, cancellation
            ) as reply:
                if (status := reply.status) in (200, 203, 206, 416):
                    yield reply, url
                    return
                drain(reply)
            if status not in _REDIRECTS or not (location := reply.headers.get("Location")):
                reason = f"the server answered {status} {http.client.responses.get(status, '')}"
                raise Fault(reason, status=status, pause=asked_pause(status, reply.headers))
            with as_fault():
                url = urljoin(url, _escaped(location, "latin-1"))
            if not is_web(url):
                raise Fault("the server redirects to something other than HTTP", lasting=True)
        raise Fault(f"the server redirected more than {_MAX_REDIRECTS} times", lasting=True)


def _escaped(url: str, encoding: str = "utf-8") -> str:
    return quote(url.partition("#")[0], safe="%/:=&?~+!$,;'@()*[]|", encoding=encoding)


def _same_site(first: str, second: str) -> bool:
    old, new = urlsplit(first), urlsplit(second)
    return old.netloc.lower() == new.netloc.lower() and new.scheme in (old.scheme, "https")


def _describe(response: BaseHTTPResponse) -> tuple[Info, int, int | None]:
    """Return what the headers say of the whole object, and where in it the body starts and ends."""
    headers = response.headers
    start, end, total = 0, None, headers.get("Content-Length", "")
    if response.status in (206, 416):
        found = _RANGE.match(headers.get("Content-Range", ""))
        if found is None and response.status == 206:
            raise Fault("the server sent part of the object without saying which part", lasting=True)
        total = found[3] if found else ""
        if found and found[1]:
            start, end = int(found[1]), int(found[2]) + 1
    tag = headers.get("ETag", "").removeprefix("W/") or None
    return Info(int(total) if total.isdecimal() else None, tag, headers.get("Last-Modified")), start, end


def _unpacked_on_the_way(response: BaseHTTPResponse) -> bool:
    """Whether Google's storage serves a compressed object unpacked, so that no length in a HEAD can be trusted."""
    return (
        response.headers.get("X-Goog-Stored-Content-Encoding") == "gzip" and "Content-Encoding" not in response.headers
    )


def _chunks(response: BaseHTTPResponse, decode: bool = False) -> Iterator[bytes]:
    with as_fault():
        while chunk := response.read1(CHUNK, decode_content=decode):
            yield chunk
