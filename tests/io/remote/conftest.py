"""Servers on loopback: one for HTTP that injects faults, and moto's S3."""

import hashlib
import http.server
import logging
import os
import random
import re
import socket
import threading
from collections import defaultdict, deque
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

import pytest

from feedline.io.remote import client, offline

# The Hub's library reads this once, when it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Server(http.server.ThreadingHTTPServer):
    """Serves `files`. Each GET of a path first uses up one of its `faults`:

    a status, `(status, headers)`, `("drop", n)` or `("stall", n)` after n bytes, "mute", "hang up", or a function.
    """

    request_queue_size = 128

    def __init__(self, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.faults = defaultdict(deque)
        self.requests = []
        self.ranges = self.etags = self.lengths = True
        self.longest_range = self.tls = self.head_status = None
        self.keeps_connections = False
        self.connections = []
        self.on_request = lambda request: None
        self.stalled = threading.Event()
        self.closing = threading.Event()

    def get_request(self):
        connection, address = super().get_request()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connections.append(self.tls.wrap_socket(connection, server_side=True) if self.tls else connection)
        return self.connections[-1], address

    def put(self, path, data, *faults):
        self.files[path] = data
        self.faults[path].extend(faults)
        return self.url + quote(path)

    def gets(self, path):
        return [r.headers.get("Range") for r in self.requests if r.method == "GET" and r.path == path]

    def __enter__(self):
        self.thread = threading.Thread(target=self.serve_forever, args=(0.005,))
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        for connection in self.connections:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.server_close()
        self.thread.join()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def stall(self):
        self.server.stalled.set()
        self.server.closing.wait()

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.close_connection = not server.keeps_connections
        server.requests.append(request := Request(self.command, path, dict(self.headers)))
        server.on_request(request)
        if self.command == "HEAD" and server.head_status:
            return self.reply(server.head_status)
        fault = server.faults[path].popleft() if self.command == "GET" and server.faults[path] else None
        match fault:
            case int():
                return self.reply(fault)
            case (int(), *_):
                return self.reply(*fault)
            case "hang up":
                self.close_connection = True
                return None
            case "mute":
                return self.stall()
            case _ if callable(fault):
                fault = fault()
        if path in server.files:
            return self.send_file(server.files[path], fault)
        folder = path.rstrip("/") + "/"
        names = {re.match("[^/]*/?", name[len(folder) :])[0] for name in server.files if name.startswith(folder)}
        if not names:
            return self.reply(404)
        if path != folder:
            return self.reply(301, {"Location": quote(folder)})
        links = "".join(f'<a href="{link}">x</a>' for link in ["../", "?C=N", *map(quote, names)])
        return self.reply(200, body=links.encode())

    do_HEAD = do_POST = do_GET

    def send_file(self, data, fault):
        server = self.server
        status, body = 200, data
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"' if server.etags else None}
        if fault or not server.keeps_connections:
            headers["Connection"] = "close"
        if server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start = int(asked[1])
            if start >= len(data):
                return self.reply(416, {"Content-Range": f"bytes */{len(data)}"})
            status, body = 206, data[start : int(asked[2] or len(data)) + 1][: server.longest_range]
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(data)}"
        headers["Content-Length"] = len(body)
        if not server.lengths:
            headers |= {"Content-Length": None, "Transfer-Encoding": "chunked"}
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        self.reply(status, headers, body if fault is None else body[: fault[1]])
        if fault and fault[0] == "stall":
            self.stall()


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def other_server():
    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def data():
    return random.Random(0).randbytes(300_000)


@pytest.fixture(autouse=True)
def quick_and_local(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(offline, "_down", {})


class Bucket(NamedTuple):
    options: dict
    put: object


@pytest.fixture(scope="session")
def bucket():
    """The bucket `data`. Objects go straight into the server's store, which is much quicker than uploading them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        moto.start()
        backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        backend.create_bucket("data", "us-east-1")

        def put(key, content):
            backend.put_object("data", key, content)
            return f"s3://data/{key}"

        endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
        yield Bucket({"endpoint_url": endpoint, "key": "dummy-key", "secret": "dummy-secret"}, put)
        moto.stop()
        backend.reset()
