"""HTTP and HTTPS.

This uses the standard library in place of fsspec's HTTP file system, which hides the status, the headers and the bytes
that arrived before a failure. Retrying from the byte reached needs all three.
"""

import base64
import functools
import html
import http.client
import os
import re
import socket
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from feedline.io.remote.endpoint import CHUNK, Cancellation, Child, Endpoint, Info, Reply
from feedline.io.remote.errors import Fault
from feedline.io.remote.urls import identity, is_web, split_login, split_query

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_MAX_INDEX_BYTES = 256 << 20
_RANGE = re.compile(r"bytes[ =](?:(\d+)-\d+|\*)/(\d+|\*)")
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
        self._timeout = timeout
        self._context: ssl.SSLContext | None = options.get("ssl")
        self._headers = dict(options.get("headers") or {})
        user, _, password = map(unquote, login.partition(":"))
        if auth := options.get("auth") or (login and (user, password)):
            self._headers["Authorization"] = "Basic " + base64.b64encode(f"{auth[0]}:{auth[1]}".encode()).decode()

    def stat(self, cancellation: Cancellation) -> Info:
        # A signature covers the method, so a signed URL refuses HEAD, as do some servers.
        if identity(self._url) == self._url:
            try:
                with self._request("HEAD", {}, cancellation) as (response, url):
                    info = _describe(response)[0]._replace(is_folder=self._led_to_folder(url))
                if info.size != 0:  # Servers that make up a body on demand give 0 for the one that HEAD leaves out.
                    return info
            except Fault as fault:
                if fault.status not in (400, 403, 405, 501):
                    raise
        with self._request("GET", {"Range": "bytes=0-0"}, cancellation) as (response, url):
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
    def get(self, offset: int, cancellation: Cancellation) -> Iterator[Reply]:
        with self._request("GET", {"Range": f"bytes={offset}-"}, cancellation) as (response, _):
            info, start = _describe(response)
            if response.status == 416:
                size = offset if info.size is None else info.size
                yield Reply(Info(size), offset, iter(()))
            else:
                yield Reply(info, start, _chunks(response), start + response.length if response.length else None)

    @contextmanager
    def _request(
        self, method: str, headers: dict[str, str], cancellation: Cancellation
    ) -> Iterator[tuple[http.client.HTTPResponse, str]]:
        url = _escaped(self._url)
        for _ in range(_MAX_REDIRECTS):
            with ExitStack() as stack:
                with _as_fault():
                    # The caller's headers may hold a token, which is not for the host that a redirect names.
                    own = self._headers if _same_site(self._url, url) else {}
                    request = urllib.request.Request(url, None, {"User-Agent": "feedline", **own, **headers})
                    request.method = method
                    opener = urllib.request.OpenerDirector()
                    opener.add_handler(urllib.request.ProxyHandler())
                    opener.add_handler(urllib.request.UnknownHandler())
                    opener.add_handler(_Handler(self._context, cancellation, stack))
                    response = stack.enter_context(opener.open(request, timeout=self._timeout))
                if response.status in _REDIRECTS and (location := response.headers["Location"]):
                    with _as_fault():
                        url = urljoin(url, _escaped(location, "latin-1"))
                    if not is_web(url):
                        raise Fault("the server redirects to something other than HTTP", lasting=True)
                    continue
                if response.status not in (200, 203, 206, 416):
                    raise Fault(
                        f"the server answered {response.status} {http.client.responses.get(response.status, '')}",
                        status=response.status,
                        retry_after=response.headers["Retry-After"],
                    )
                yield response, url
                return
        raise Fault(f"the server redirected more than {_MAX_REDIRECTS} times", lasting=True)


class _Handler(urllib.request.AbstractHTTPHandler):
    """Opens connections that another thread can shut down, so that closing a file never waits for a server."""

    def __init__(self, context: ssl.SSLContext | None, cancellation: Cancellation, stack: ExitStack) -> None:
        super().__init__()
        self._context, self._cancellation, self._stack = context, cancellation, stack

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(functools.partial(self._connection, http.client.HTTPConnection), request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        context = self._context or _default_context()
        return self.do_open(functools.partial(self._connection, http.client.HTTPSConnection), request, context=context)

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def _connection(self, kind: Any, *arguments: Any, **options: Any) -> Any:
        connection = kind(*arguments, **options)

        def connect() -> None:
            del connection.connect
            connection.connect()
            twin = self._stack.enter_context(socket.socket(fileno=os.dup(connection.sock.fileno())))
            twin.settimeout(connection.timeout)  # Both share one blocking flag, which must stay as it was.
            self._stack.enter_context(self._cancellation.through(lambda: _shut_down(twin)))

        connection.connect = connect
        return connection


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@functools.cache
def _default_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _escaped(url: str, encoding: str = "utf-8") -> str:
    return quote(url.partition("#")[0], safe="%/:=&?~+!$,;'@()*[]|", encoding=encoding)


def _same_site(first: str, second: str) -> bool:
    old, new = urlsplit(first), urlsplit(second)
    return old.netloc.lower() == new.netloc.lower() and new.scheme in (old.scheme, "https")


def _describe(response: http.client.HTTPResponse) -> tuple[Info, int]:
    """Return what the headers say of the whole object, and where in it the body starts."""
    headers = response.headers
    start, total = "0", headers["Content-Length"] or ""
    if response.status in (206, 416):
        found = _RANGE.match(headers["Content-Range"] or "")
        if found is None and response.status == 206:
            raise Fault("the server sent part of the object without saying which part", lasting=True)
        start, total = (found[1] or "0", found[2]) if found else ("0", "")
    tag = (headers["ETag"] or "").removeprefix("W/") or None
    return Info(int(total) if total.isdecimal() else None, tag, headers["Last-Modified"]), int(start)


def _chunks(response: http.client.HTTPResponse) -> Iterator[bytes]:
    with _as_fault():
        while chunk := response.read1(CHUNK):
            yield chunk


@contextmanager
def _as_fault() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, TimeoutError):
            raise Fault("the server timed out") from None
        lasting = isinstance(cause, str | ValueError | http.client.InvalidURL)  # A bad certificate is a ValueError.
        raise Fault(f"{type(cause).__name__}: {cause}", lasting=lasting) from None
