"""Kept connections, proxies and redirects."""

import os
import selectors
import socket
import ssl

import pytest
import trustme

from feedline.core import events
from feedline.io.remote import NetworkError, RemoteObject, connections, list_remote, open_remote
from feedline.io.remote.endpoint import Cancellation
from tests.io.remote.conftest import Handler, Server


def read(url, options=None):
    with open_remote(url, options) as file:
        return file.read()


def serve_tls(server, name="127.0.0.1"):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(server.tls)
    authority.configure_trust(trusting)
    return trusting


@pytest.mark.parametrize("secure", [False, True])
def test_listings_errors_redirects_and_reads_share_one_connection(server, data, secure):
    server.keeps_connections = True
    options = {"ssl": serve_tls(server)} if secure else {}
    server.put("/b", data, (503, {}, b"busy"))
    url = server.put("/a", data, (302, {"Location": "/b"}, b"moved")).replace("http", "https" if secure else "http")
    assert list_remote(url, options) == [(url, len(data))]
    assert [read(url, options) for _ in range(3)] == [data] * 3
    assert len(server.connections) == 1


def test_a_kept_connection_that_the_server_closes_costs_no_retry(server, data):
    server.keeps_connections = True
    assert read(server.put("/a", data)) == data
    before = events.counted("retries")
    assert read(server.put("/a", data, "hang up"), {"retries": 0}) == data
    assert events.counted("retries") == before
    with pytest.raises(NetworkError, match="0 retries did not help"):
        read(server.put("/a", data, "hang up", "hang up"), {"retries": 0})


def test_a_connection_that_has_been_idle_for_long_is_not_used(server, monkeypatch):
    server.keeps_connections = True
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 0)
    assert [read(server.put("/a", b"abc")) for _ in range(2)] == [b"abc"] * 2
    assert len(server.connections) == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_makes_its_own_connection(server):
    server.keeps_connections = True
    remote = RemoteObject(server.put("/a", b"abcdef"))
    assert remote.read(0, 2) == b"ab"
    if (child := os.fork()) == 0:
        try:
            os._exit(remote.read(2, 2) != b"cd")
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert remote.read(4, 2) == b"ef"
    assert len(server.connections) == 2


def test_a_url_is_sent_as_it_was_signed():
    class Echo(Handler):
        def do_GET(self):
            self.reply(200, body=self.path.encode())

    with Server(Echo) as server:
        target = "/a/../b%2fc[1]|?sig=x%2b%zz~"
        assert read(server.url + target) == target.encode()


def test_a_context_that_does_not_check_names_is_obeyed(server):
    context = serve_tls(server, "another.test")
    url = server.put("/a", b"abc").replace("http", "https")
    with pytest.raises(NetworkError, match="mismatch"):
        read(url, {"ssl": context})
    context.check_hostname = False
    assert read(url, {"ssl": context}) == b"abc"


class Proxy(Handler):
    def do_CONNECT(self):
        self.server.requests.append(dict(self.headers))
        self.close_connection = True
        port = int(self.path.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as far, selectors.DefaultSelector() as selector:
            self.reply(200, {"Content-Length": None})
            selector.register(far, selectors.EVENT_READ, self.connection)
            selector.register(self.connection, selectors.EVENT_READ, far)
            while chunk := (ready := selector.select()[0][0]).fileobj.recv(1 << 16):
                ready.data.sendall(chunk)


def test_proxies_come_from_the_environment(server, data, monkeypatch):
    with Server(Proxy) as proxy:
        proxy.put("/a", b"through the proxy")
        url = server.put("/a", data)
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"ann:p%40ss@127.0.0.1:{proxy.server_port}")
        assert read(url) == data
        monkeypatch.setenv("no_proxy", "")
        assert read(url) == b"through the proxy"
        assert proxy.requests[0].headers["Host"] == f"127.0.0.1:{server.server_port}"
        assert read(url.replace("http", "https"), {"ssl": serve_tls(server)}) == data
    sent = [{name.lower(): value for name, value in each.items()} for each in (proxy.requests[0][2], proxy.requests[1])]
    assert [each["proxy-authorization"] for each in sent] == ["Basic YW5uOnBAc3M="] * 2
    assert "proxy-authorization" not in str(server.requests).lower()


def test_a_redirect_is_followed_once_and_again_when_its_target_expires(server, other_server, data):
    redirect = (302, {"Location": other_server.put("/signed", data)})
    remote = RemoteObject(server.put("/a", b"", redirect, redirect), {"retries": 0, "headers": {"X-Token": "t0ken"}})
    assert [remote.read(n, 5) for n in range(3)] == [data[n : n + 5] for n in range(3)]
    assert len(server.requests) == 1
    other_server.faults["/signed"].append(403)
    assert remote.read(9, 5) == data[9:14]
    assert len(server.requests) == 2
    assert "t0ken" not in str(other_server.requests)


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"RateLimit": '"resolvers";r=0;t=45'}),
        (429, {"RateLimit": '"day";r=7;t=80000, "resolvers";r=0;t=45'}),
        (429, {"RateLimit": "limit=9, remaining=0, reset=45"}),
        (429, {"RateLimit-Reset": "45"}),
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "2000000045"}),
        (503, {"x-ms-retry-after-ms": "45000"}),
    ],
)
def test_a_pause_is_kept_however_it_is_announced(server, monkeypatch, status, headers):
    waits = []
    monkeypatch.setattr(Cancellation, "sleep", lambda self, seconds: waits.append(seconds))
    monkeypatch.setattr("time.time", lambda: 2e9)
    assert read(server.put("/a", b"abc", (status, headers))) == b"abc"
    assert waits == [45]


def test_a_quota_with_room_left_explains_no_refusal(server):
    with pytest.raises(NetworkError, match="403"):
        read(server.put("/a", b"abc", (403, {"RateLimit": '"resolvers";r=12;t=45'})))
