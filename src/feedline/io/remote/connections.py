"""One HTTP request on a kept connection, through urllib3 and the environment's proxies.

Redirects and retries are left to the callers. This module adds what urllib3 lacks: another thread can break a request
off, the URL is sent exactly as it was signed, and it is not logged.
"""

import functools
import http.client
import logging
import os
import socket
import ssl
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import urllib3
from urllib3 import exceptions
from urllib3.connection import HTTPConnection, HTTPSConnection

from feedline.io.remote.endpoint import Cancellation
from feedline.io.remote.errors import Fault
from feedline.io.remote.urls import split_login

_KEPT_PER_HOST = 64
_HOSTS = 16
# Gateways forget an idle connection without telling either end, and a request on it would wait for the whole timeout.
_IDLE_SECONDS = 20.0
_WORTH_DRAINING = 1 << 16


class _Request:
    """What a request and the connection that urllib3 picks for it have to know of each other."""

    def __init__(self, target: str, cancellation: Cancellation, stack: ExitStack) -> None:
        self.target, self.cancellation, self.stack = target, cancellation, stack
        self.on_kept_connection = False


class _Sending(threading.local):
    request: _Request | None = None


_sending = _Sending()


class _Connection(HTTPConnection):
    _user: _Request | None = None
    _last_used = 0.0

    @property
    def is_connected(self) -> bool:
        return time.monotonic() - self._last_used < _IDLE_SECONDS and super().is_connected

    def connect(self) -> None:
        self._user = None
        super().connect()

    def request(self, method: str, url: str, *arguments: Any, **options: Any) -> None:
        request = _sending.request
        assert request is not None
        request.on_kept_connection = self._user is not None and not self.is_closed
        if self.is_closed:
            self.connect()
        self._user = request
        # A second descriptor stays valid when the reading thread closes the first, and bypasses TLS.
        twin = request.stack.enter_context(socket.socket(fileno=os.dup(self.sock.fileno())))
        twin.settimeout(self.sock.gettimeout())  # Both share one blocking flag, which must stay as it was.

        def shut_down() -> None:
            if self._user is request:  # After the body's last byte, the connection may serve another request.
                with suppress(OSError):
                    twin.shutdown(socket.SHUT_RDWR)

        request.stack.enter_context(request.cancellation.through(shut_down))
        request.stack.callback(self._note_use)
        self._note_use()
        super().request(method, request.target, *arguments, **options)

    def _note_use(self) -> None:
        self._last_used = time.monotonic()


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


@functools.lru_cache(maxsize=8)
def _manager(proxy: str | None, context: ssl.SSLContext | None, check_hostname: bool) -> urllib3.PoolManager:
    options: dict[str, Any] = {"num_pools": _HOSTS, "maxsize": _KEPT_PER_HOST, "ssl_context": context}
    if not check_hostname:
        options["assert_hostname"] = False
    if proxy is None:
        manager = urllib3.PoolManager(**options)
    else:
        proxy, login = split_login(proxy)
        # urllib3 encodes the login as Latin-1, which gives back the very bytes that the URL had.
        headers = urllib3.make_headers(proxy_basic_auth=unquote_to_bytes(login).decode("latin-1") or None)
        manager = urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
    return manager


def close_idle() -> None:
    """Close the kept connections. Those in use close when their requests end."""
    _manager.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=close_idle)  # Two processes on one connection would get each other's replies.

for _name in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(lambda record: _sending.request is None)  # They quote URLs with signatures.


@functools.cache
def _default_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class Session:
    """The settings for a series of requests. Connections are shared by the whole process. It is safe for threads."""

    def __init__(self, context: ssl.SSLContext | None, timeout: float) -> None:
        self._context, self._timeout = context, timeout
        self._proxy_for = functools.cache(_proxy_for)  # Reading the environment costs as much as a small request.

    @contextmanager
    def request(
        self, method: str, url: str, headers: Mapping[str, str], cancellation: Cancellation
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """Give the response with its body unread. The connection is kept if the body has been read to its end."""
        while True:
            with ExitStack() as stack:
                with as_fault():
                    response = self._send(method, url, headers, cancellation, stack)
                if response is not None:
                    stack.callback(response.release_conn)
                    stack.callback(response.close)
                    yield response
                    return

    def _send(
        self, method: str, url: str, headers: Mapping[str, str], cancellation: Cancellation, stack: ExitStack
    ) -> urllib3.BaseHTTPResponse | None:
        """`None` means that the server had closed a kept connection, which is no failure."""
        cancellation.check()
        scheme, host, *_ = urlsplit(url)
        proxy = self._proxy_for(scheme, host)
        path = url[len(scheme) + len("://") + len(host) :]
        target = url if proxy and scheme == "http" else path if path.startswith("/") else f"/{path}"
        context = self._context or (_default_context() if scheme == "https" else None)
        manager = _manager(proxy, context, context is None or context.check_hostname)
        _sending.request = request = _Request(target, cancellation, stack)
        try:
            return manager.urlopen(
                method,
                url,
                headers=dict(headers),
                timeout=self._timeout,
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
        except (exceptions.ProtocolError, exceptions.SSLError, exceptions.ProxyError):
            if request.on_kept_connection:
                return None
            raise
        finally:
            _sending.request = None


def _proxy_for(scheme: str, host: str) -> str | None:
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return None
    # As in the standard library, a tunnel is asked for in plain HTTP, whatever scheme the proxy is written with.
    return f"http://{proxy.rpartition('://')[2]}" if scheme == "https" or "://" not in proxy else proxy


def drain(response: urllib3.BaseHTTPResponse) -> None:
    """Read a short body that nobody needs, so that its connection can be kept."""
    if response.length_remaining is not None and response.length_remaining <= _WORTH_DRAINING:
        response.drain_conn()


@contextmanager
def as_fault() -> Iterator[None]:
    try:
        yield
    except (exceptions.HTTPError, OSError, ValueError, http.client.HTTPException) as error:
        cause = _first_cause(error)
        if isinstance(cause, TimeoutError):
            raise Fault("the server timed out") from None
        if isinstance(cause, http.client.IncompleteRead):
            raise Fault("the connection closed early") from None
        lasting = isinstance(cause, ValueError | http.client.InvalidURL)  # A bad certificate is a ValueError.
        raise Fault(f"{type(cause).__name__}: {cause}", lasting=lasting) from None


def _first_cause(error: BaseException) -> BaseException:
    """The system's error inside urllib3's."""
    while isinstance(error, exceptions.HTTPError) and not isinstance(error, http.client.IncompleteRead):
        inner = next((each for each in (*error.args, error.__cause__) if isinstance(each, BaseException)), None)
        if inner is None:
            break
        error = inner
    return error
