import email.utils
import io
import logging
import pickle
import random
import socket
import ssl
import threading
import time
import traceback

import pytest
import trustme

from feedline.core import events
from feedline.core.errors import DataError
from feedline.io.remote import NetworkError, list_remote, open_remote, reader
from feedline.io.remote.endpoint import Cancellation


def read(url, options=None, **more):
    with open_remote(url, options, **more) as file:
        return file.read()


@pytest.mark.parametrize("size", [0, 1, 300_000])
def test_a_whole_file_takes_one_request(server, data, size):
    assert read(server.put("/a b.bin", data[:size])) == data[:size]
    assert server.gets("/a b.bin") == ["bytes=0-"]


@pytest.mark.parametrize(
    ("fault", "second"),
    [(502, 0), (429, 0), ("mute", 0), (("drop", 150_000), 150_000), (("stall", 1234), 1234)],
)
def test_a_read_goes_on_from_the_byte_reached(server, data, fault, second):
    before = events.counted("retries")
    assert read(server.put("/a", data, fault), {"timeout": 0.3, "retries": 20}) == data
    assert server.gets("/a")[:2] == ["bytes=0-", f"bytes={second}-"]
    assert events.counted("retries") - before >= 1


def test_progress_renews_the_retries(server, data):
    assert read(server.put("/a", data, *[("drop", 20_000)] * 12), {"retries": 1}) == data


@pytest.mark.parametrize("etags", [True, False])
@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_that_ignores_ranges_gives_each_byte_once(server, data, etags, lengths):
    server.ranges, server.etags, server.lengths = False, etags, lengths
    url = server.put("/a", data, ("drop", 100_000), ("drop", 50), ("drop", 200_000))
    assert read(url) == data
    assert read(url, offset=123_456) == data[123_456:]


def test_a_server_that_caps_ranges_needs_no_retries(server, data):
    server.longest_range = 70_000
    assert read(server.put("/a", data), {"retries": 0}) == data


@pytest.mark.parametrize(
    ("etags", "extra", "word"), [(True, b"", "ETag"), (False, b"x", "size"), (False, b"", "bytes")]
)
def test_an_object_that_changed_is_an_error(server, data, etags, extra, word):
    server.etags = etags
    url = server.put("/a", data, ("drop", 100_000), lambda: server.files.update({"/a": data[::-1] + extra}))
    with open_remote(url) as file:
        assert file.read(60_000) == data[:60_000]
        with pytest.raises(NetworkError, match=f"/a changed while it was being read: its {word}"):
            file.read()


def test_an_object_that_changed_since_it_was_listed_is_an_error(server):
    with pytest.raises(NetworkError, match="size was 4 and is now 3"):
        read(server.put("/a", b"abc"), size=4)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_not_retried(server, status):
    with pytest.raises(NetworkError, match=f"answered {status}") as caught:
        read(server.put("/a", b"abc", status))
    assert len(server.requests) == 1
    assert pickle.loads(pickle.dumps(caught.value)).status == status
    assert not isinstance(caught.value, DataError | OSError)


def test_retries_come_to_an_end_and_the_failure_stays(server, data):
    with open_remote(server.put("/a", data, ("drop", 10), *[503] * 9), {"retries": 3}) as file:
        for _ in range(2):
            with pytest.raises(NetworkError, match=r"at byte 10: the server answered 503 .* 3 retries did not help"):
                file.read()
    assert len(server.requests) == 4


@pytest.mark.parametrize("form", [str, lambda s: email.utils.formatdate(time.time() + s, usegmt=True)])
def test_retry_after_sets_the_wait(server, monkeypatch, form):
    waits = []
    monkeypatch.setattr(Cancellation, "sleep", lambda self, seconds: waits.append(seconds))
    assert read(server.put("/a", b"abc", (429, {"Retry-After": form(120)}), 500, 500)) == b"abc"
    assert 100 < waits[0] <= 120
    assert waits[1] <= 0.002 <= waits[2] <= 0.004
    with pytest.raises(NetworkError, match="asks for a pause"):
        read(server.put("/a", b"abc", (503, {"Retry-After": form(86_400)})))


@pytest.mark.parametrize("kind", ["ranges", "no ranges", "no lengths"])
def test_seeks_agree_with_a_file_in_memory(server, kind):
    server.ranges, server.lengths = kind == "ranges", kind != "no lengths"
    server.etags = False
    rng = random.Random(1)
    content = rng.randbytes(3_000_000)
    model = io.BytesIO(content)
    with open_remote(server.put("/a", content)) as file:
        for whence in [2, 0, 0, 1, 0, 2, 1, 0, 0, 1, 0, 0]:
            offset = [rng.randrange(3_300_000), rng.randrange(100_000), -rng.randrange(100_000)][whence]
            assert file.seek(offset, whence) == model.seek(offset, whence)
            count = rng.choice([1, 100, 200_000])
            assert file.read(count) == model.read(count)


def test_reading_ahead_starts_at_once_and_is_bounded(server, monkeypatch):
    monkeypatch.setattr(reader, "READ_AHEAD", 1 << 20)
    with open_remote(server.put("/a", bytes(8 << 20))) as file:
        fetcher = file.raw._fetcher
        with fetcher._changed:
            assert fetcher._changed.wait_for(lambda: fetcher.fetched >= 1 << 20, 30)
            assert not fetcher._changed.wait_for(lambda: fetcher.fetched > 2 << 20, 0.1)


@pytest.mark.parametrize("fault", ["mute", ("stall", 10)])
def test_closing_does_not_wait_for_a_stalled_server(server, data, fault):
    file = open_remote(server.put("/a", data, fault), {"timeout": 1000})
    assert server.stalled.wait(30)
    file.close()
    assert "feedline-read-ahead" not in [thread.name for thread in threading.enumerate()]


def test_credentials_reach_their_server_and_no_other(server, other_server):
    target = other_server.put("/b", b"abc")
    url = server.put("/a", b"", (302, {"Location": "/c"})).replace("://", "://ann:p%40ss@")
    server.put("/c", b"", (307, {"Location": target}))
    assert read(url, {"headers": {"X-Token": "t0ken"}}) == b"abc"
    sent = [(r.headers.get("Authorization"), r.headers.get("X-Token")) for r in server.requests + other_server.requests]
    assert sent == [("Basic YW5uOnBAc3M=", "t0ken")] * 2 + [(None, None)]


def test_https_checks_the_certificate_and_retries_like_http(server, data):
    authority, serving, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)
    server.tls = serving
    url = server.put("/a", data, ("drop", 100_000), ("stall", 100_000)).replace("http", "https")
    with pytest.raises(NetworkError, match=r"CERTIFICATE_VERIFY_FAILED.*\nCheck the URL"):
        read(url)
    assert read(url, {"ssl": trusting, "timeout": 0.5}) == data
    assert server.gets("/a")[:2] == ["bytes=0-", "bytes=100000-"]


def test_a_redirect_loop_is_an_error(server):
    with pytest.raises(NetworkError, match="redirected more than 10 times"):
        read(server.put("/a", b"", *[(302, {"Location": "/a"})] * 20))


@pytest.mark.parametrize("trouble", ["403", "500", "refused", "bad header"])
def test_no_secret_shows_in_an_error_its_causes_or_the_log(server, caplog, trouble):
    caplog.set_level(logging.DEBUG)
    secret = "s3" + "cr3t"
    server.on_request = lambda request: server.faults["/a"].append(int(trouble))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1] if trouble == "refused" else server.server_port
        url = f"http://ann:{secret}1@127.0.0.1:{port}/a?X-Amz-Signature={secret}2"
        options = {"retries": 1, "headers": {"X-Token": f"Bearer {secret}3" + "\nx" * (trouble == "bad header")}}
        for attempt in (read, list_remote):
            with pytest.raises(NetworkError, match=f"http://127.0.0.1:{port}/a") as caught:
                attempt(url, options)
            assert caught.value.__cause__ is caught.value.__context__ is None
            assert secret not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_options_that_mean_nothing_are_refused(server):
    with pytest.raises(ValueError, match="anon, which an HTTP URL cannot use"):
        open_remote(server.url, {"anon": True})
    with pytest.raises(ValueError, match=r"storage_options\['retries'\] must be 0 or more"):
        open_remote(server.url, {"retries": -1})
