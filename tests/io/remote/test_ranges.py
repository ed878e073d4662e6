import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from feedline.core.errors import FeedlineError
from feedline.io.remote import NetworkError, RemoteObject

SPANS = [(0, 1), (70_000, 100_000), (299_990, 50), (300_000, 5), (400_000, 5), (17, 0)]


@pytest.mark.parametrize("kind", ["plain", "no ranges", "no lengths", "neither", "capped", "copy", "cached ranges"])
def test_ranges_are_exact_whatever_the_server_offers(server, data, tmp_path, kind):
    server.ranges, server.lengths = kind not in ("no ranges", "neither"), kind not in ("no lengths", "neither")
    server.longest_range = 30_000 if kind == "capped" else None
    cache = {"copy": {"cache_dir": tmp_path}, "cached ranges": {"cache_dir": tmp_path, "cache_ranges": True}}
    url = server.put("/a", data, 503, ("drop", 1))
    for start, length in SPANS:
        assert RemoteObject(url, **cache.get(kind, {})).read(start, length) == data[start : start + length]
    assert RemoteObject(url, **cache.get(kind, {})).size() == len(data)


def test_s3_and_other_file_systems_serve_ranges(bucket, data, tmp_path):
    (tmp_path / "a").write_bytes(data)
    for remote in (RemoteObject(bucket.put("spans", data), bucket.options), RemoteObject((tmp_path / "a").as_uri())):
        assert [remote.read(*span) for span in SPANS] == [data[start:][:length] for start, length in SPANS]
        assert remote.size() == len(data)


def test_threads_read_with_one_request_for_each_range(server, data):
    server.keeps_connections = True
    remote = RemoteObject(server.put("/a", data), size=len(data))
    starts = random.Random(0).sample(range(290_000), 100)
    assert remote.size() == len(data)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(remote.read, starts, [99] * 100)) == [data[start:][:99] for start in starts]
    assert sorted(server.gets("/a")) == sorted(f"bytes={start}-{start + 98}" for start in starts)
    assert len(server.connections) <= 4


def test_another_version_is_an_error_in_a_pickled_copy_too(server, data):
    remote = RemoteObject(server.put("/a", data))
    assert remote.read(5, 5) == data[5:10]
    server.put("/a", data[::-1])
    for each in (remote, pickle.loads(pickle.dumps(remote))):
        with pytest.raises(NetworkError, match="changed while it was being read"):
            each.read(5, 5)
    server.put("/a", b"abc")
    with pytest.raises(NetworkError, match="size was 300000 and is now 3"):
        remote.read(5, 5)


def test_closing_breaks_off_a_read(server, data):
    remote = RemoteObject(server.put("/a", data, ("stall", 10)), {"timeout": 1000})
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(remote.read, 0, 100)
        assert server.stalled.wait(30)
        remote.close()
        with pytest.raises(FeedlineError, match="was closed"):
            read.result(30)


def test_cached_ranges_are_fetched_once_and_serve_while_the_server_is_down(server, data, tmp_path):
    def read(start):
        return RemoteObject(url, {"retries": 1}, None, tmp_path, 250, cache_ranges=True).read(start, 100)

    url = server.put("/a", data)
    assert [read(start) for start in (0, 500, 0, 500)] == [data[:100], data[500:600]] * 2
    assert server.gets("/a") == ["bytes=0-99", "bytes=500-599"]
    server.put("/a", changed := data[::-1])
    assert read(0) == changed[:100]
    server.__exit__()
    assert read(0) == changed[:100]
    with pytest.raises(NetworkError, match="retries did not help"):
        read(500)
