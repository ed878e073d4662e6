"""S3, the Hub, and any other file system."""

import io
import json
import random
import threading
import traceback
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import feedline as fl
from feedline.io.remote import NetworkError, list_remote, list_remote_many, open_remote
from feedline.io.remote.s3 import S3
from tests.io.remote.conftest import Handler, Server


def read(url, options=None, **more):
    with open_remote(url, options, **more) as file:
        return file.read()


def test_s3_serves_ranges_and_empty_objects(bucket, data):
    url = bucket.put("ranges/a", data)
    assert read(url, bucket.options) == data
    assert read(url, bucket.options, offset=299_990) == data[-10:]
    assert read(url, bucket.options, offset=300_000) == b""
    assert read(bucket.put("ranges/empty", b""), bucket.options) == b""


def test_s3_lists_past_a_thousand_keys_and_sees_new_ones(bucket, monkeypatch):
    urls = [bucket.put(f"paged/{n:04}", b"") for n in range(1003)]
    assert list_remote("s3://data/paged/*", bucket.options) == [(url, 0) for url in urls]
    with monkeypatch.context() as patch:
        patch.setattr(S3, "stat", None)  # Many URLs in one folder cost pages, and not a request each.
        assert list_remote_many(urls[1:], bucket.options) == [[(url, 0)] for url in urls[1:]]
    with pytest.raises(NetworkError, match="Could not find s3://data/paged/1003"):
        list_remote_many([*urls[-20:], "s3://data/paged/1003"], bucket.options)
    for name in "ab":
        url = bucket.put(f"fresh/{name}", b"1")
        assert list_remote("s3://data/fresh", bucket.options)[-1] == (url, 1)


def test_s3_objects_are_found_without_the_right_to_list(server):
    urls = [server.put(f"/data/{n}", b"abc").replace(f"{server.url}/", "s3://") for n in range(17)]
    server.faults["/data"].append(403)
    assert list_remote_many(urls, {"endpoint_url": server.url, "anon": True}) == [[(url, 3)] for url in urls]
    assert not server.faults["/data"]


def test_an_s3_object_that_was_replaced_is_an_error(bucket, data):
    with open_remote(bucket.put("replaced", data), bucket.options, offset=200_000) as file:
        assert file.read(5) == data[200_000:200_005]
        bucket.put("replaced", data[::-1])
        file.seek(0)
        with pytest.raises(NetworkError, match="s3://data/replaced changed while it was being read: its ETag"):
            file.read()


def test_s3_goes_on_from_the_byte_reached_and_hides_its_secret(server, data):
    url, options = "s3://dummy-key:dummy/secret@data/a", {"endpoint_url": server.url, "timeout": 1}
    server.put("/data/a", data, 503, ("stall", 1000), ("drop", 100_000))
    assert read(url, options) == data
    offsets = [int(header[6:-1]) for header in server.gets("/data/a")]
    assert offsets[:2] == [0, 0] and 0 < offsets[-1] <= 101_000

    refusal = b"<Error><Code>AccessDenied</Code><Message>Not for dummy-key</Message></Error>"
    server.put("/data/a", data, (403, {}, refusal))
    with pytest.raises(NetworkError, match="s3://data/a at byte 0: the server answered 403") as caught:
        read(url, options)
    assert "dummy" not in "".join(traceback.format_exception(caught.value))


def test_the_hub_is_listed_through_its_api_and_read_over_http(server, data):
    entry = {"type": "file", "path": "a.bin", "size": len(data), "oid": "0" * 40}
    server.put("/api/datasets/org/set", b'{"id": "org/set"}')
    for call in ("tree", "paths-info"):
        server.put(f"/api/datasets/org/set/{call}/main", json.dumps([entry]).encode())
    server.put("/datasets/org/set/resolve/main/a.bin", data, ("drop", 1000))
    options = {"endpoint": server.url, "token": "hf_dummy", "retries": 1}
    url = "hf://datasets/org/set/a.bin"
    assert list_remote("hf://datasets/org/set/*.bin", options) == list_remote(url, options) == [(url, len(data))]
    assert read(url, options) == data
    assert server.requests[-1].headers["Range"] == "bytes=1000-"
    assert server.requests[-1].headers["Authorization"] == "Bearer hf_dummy"


@pytest.fixture
def flaky(data):
    """A file system whose reads first call the next of the functions in this list."""
    faults = []

    class Flaky(MemoryFileSystem):
        protocol = "flaky"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("flaky://"))

        def cat_file(self, *arguments, **options):
            if faults:
                faults.pop(0)()
            return super().cat_file(*arguments, **options)

    fsspec.register_implementation("flaky", Flaky, clobber=True)
    Flaky().pipe("/box/a", data)
    yield faults
    Flaky().rm("/box/a")


def throw(error):
    raise error


def test_any_file_system_is_retried_and_timed_out(flaky, data):
    release = threading.Event()
    flaky += [int, lambda: throw(ConnectionResetError()), release.wait]
    try:
        assert list_remote("flaky://box/*") == [("flaky://box/a", len(data))]
        assert read("flaky://box/a", {"timeout": 0.3}) == data
        assert not flaky
    finally:
        release.set()


def test_any_file_system_reports_a_refusal_and_a_change(flaky, data):
    flaky += [lambda: throw(PermissionError("no entry for t0ken"))]
    with pytest.raises(NetworkError, match=r"no entry for \*\*\*"):
        read("flaky://box/a", {"token": "t0ken"})
    flaky += [int, lambda: MemoryFileSystem().pipe("/box/a", data[::-1])]
    with pytest.raises(NetworkError, match="changed while it was being read"):
        read("flaky://box/a")


def test_a_file_system_that_ignores_a_range_is_an_error(flaky, monkeypatch, data):
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *_, **__: data)
    with pytest.raises(NetworkError, match="gave 300,000 bytes for a range of 262,144"):
        read("flaky://box/a")


@pytest.mark.parametrize("lists", [True, False])
def test_s3_shards_are_found_where_the_store_refuses_to_list_from_a_key(lists):
    names = [f"set/train-{n:02}.tar" for n in range(17)]

    class DirectoryBucket(Handler):
        def do_GET(self):
            query = parse_qs(urlsplit(self.path).query)
            if not lists or "start-after" in query or not query["prefix"][0].endswith("/"):
                return self.reply(400, body=b"<Error><Code>InvalidRequest</Code></Error>")
            keys = "".join(f"<Contents><Key>{name}</Key><Size>3</Size></Contents>" for name in names[::-1])
            return self.reply(200, body=f"<ListBucketResult>{keys}</ListBucketResult>".encode())

    with Server(DirectoryBucket) as server:
        urls = [server.put(f"/data/{name}", b"abc").replace(f"{server.url}/", "s3://") for name in names]
        assert list_remote_many(urls, {"endpoint_url": server.url, "anon": True}) == [[(url, 3)] for url in urls]
        assert len(server.requests) == (0 if lists else 17)


def test_parquet_on_the_hub_is_resolved_once_and_read_on_kept_connections(server, other_server):
    import pyarrow
    import pyarrow.parquet

    rng, out = random.Random(0), io.BytesIO()
    rows = [{name: rng.randbytes(10_000) for name in "abc"} for _ in range(900)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=150, use_dictionary=False)
    entry = {"type": "file", "path": "a.parquet", "size": out.tell(), "oid": "0" * 40}
    server.put("/api/datasets/org/set", b'{"id": "org/set"}')
    server.put("/api/datasets/org/set/tree/main", json.dumps([entry]).encode())
    other_server.keeps_connections, other_server.etags = True, False
    redirect = (302, {"Location": other_server.put("/blob", out.getvalue())})
    server.put(resolve := "/datasets/org/set/resolve/main/a.parquet", b"", *[redirect] * 99)
    options = {"endpoint": server.url, "token": "hf_dummy"}
    pipe = fl.read_parquet("hf://datasets/org/set/*.parquet", columns=["a", "c"], storage_options=options)
    assert list(pipe) == [{"a": row["a"], "c": row["c"]} for row in rows]
    assert len(server.gets(resolve)) <= 2
    assert len(other_server.connections) <= 4 < len(other_server.requests)
