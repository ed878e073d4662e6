from concurrent.futures import ThreadPoolExecutor

import pytest

from feedline.io.remote import NetworkError, list_remote_many, open_remote


def read(url, folder, limit=None, options=None):
    with open_remote(url, options, folder, limit) as file:
        return file.read()


def stored(folder):
    return sorted(path.stat().st_size for path in folder.glob("*/*"))


def test_readers_share_one_download(server, data, tmp_path):
    url = server.put("/a", data, ("drop", 1000))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, [url] * 8, [tmp_path] * 8)) == [data] * 8
    assert server.gets("/a") == ["bytes=0-", "bytes=1000-"]


def test_a_new_signature_finds_the_copy_and_another_query_does_not(server, data, tmp_path):
    url = server.put("/a", data)
    for query in ("id=1&X-Amz-Signature=first", "id=1&X-Amz-Signature=second", "id=2&X-Amz-Signature=second"):
        assert read(f"{url}?{query}", tmp_path) == data
    assert server.gets("/a").count("bytes=0-") == 2
    assert not [path for path in tmp_path.rglob("*") if "first" in path.name or "second" in path.name]


def test_a_replaced_object_or_a_cut_copy_is_fetched_again(server, data, tmp_path):
    assert read(server.put("/a", data), tmp_path) == data
    next(tmp_path.glob("*/*")).write_bytes(data[:10])
    assert read(server.url + "/a", tmp_path) == data
    assert read(server.put("/a", data[::-1]), tmp_path) == data[::-1]


def test_eviction_never_breaks_a_reader(server, data, tmp_path):
    with open_remote(server.put("/a", data * 5), None, tmp_path, 2_000_000) as first:
        assert first.seek(-3, 2) == 1_499_997
        assert first.read() == data[-3:]
        assert read(server.put("/b", data * 4), tmp_path, 2_000_000) == data * 4
        assert stored(tmp_path) == [1_200_000]
        first.seek(0)
        assert first.read() == data * 5
    assert len(server.gets("/a")) == 1


@pytest.mark.parametrize("lengths", [True, False])
def test_an_object_over_the_limit_is_streamed(server, data, tmp_path, lengths):
    server.lengths = server.ranges = lengths
    assert read(server.put("/a", data), tmp_path, 1000) == data
    assert stored(tmp_path) == []


def test_a_failed_or_abandoned_download_leaves_nothing(server, data, tmp_path):
    with pytest.raises(NetworkError):
        read(server.put("/a", data, ("drop", 1000), 404), tmp_path)
    with open_remote(server.put("/a", data, ("stall", 1000)), None, tmp_path):
        assert server.stalled.wait(30)
    assert stored(tmp_path) == []


def test_s3_objects_are_kept_too(bucket, data, tmp_path):
    url = bucket.put("kept", data)
    assert [read(url, tmp_path, options=bucket.options) for _ in range(2)] == [data, data]
    assert stored(tmp_path) == [len(data)]


@pytest.mark.parametrize("outage", ["refused", 503])
def test_a_copy_is_used_while_its_server_is_down(server, data, tmp_path, caplog, outage):
    url, other = server.put("/a", data), server.put("/b", b"abc")
    assert read(url, tmp_path) == data
    assert read(server.put("/a", data[::-1]), tmp_path) == data[::-1]
    if outage == "refused":
        server.__exit__()
    server.head_status = outage
    assert [read(url, tmp_path) for _ in range(2)] == [data[::-1]] * 2
    assert caplog.text.count("is down") == 1
    with pytest.raises(NetworkError, match="retries did not help"):
        read(other, tmp_path)


def test_a_copy_is_not_used_against_the_servers_word(server, data, tmp_path):
    url = server.put("/a", data)
    assert read(url, tmp_path) == data
    server.head_status = 503
    assert read(url, tmp_path) == data
    server.head_status = None
    assert read(server.put("/a", b"new"), tmp_path) == b"new"
    del server.files["/a"]
    with pytest.raises(NetworkError, match="404"):
        read(url, tmp_path)


def test_a_listing_is_kept_without_its_credentials_and_stands_in(server, tmp_path):
    def signed(path, secret):
        return f"{server.url}{path}?X-Amz-Signature={secret}".replace("://", f"://ann:{secret}@")

    for name in "ab":
        server.put(f"/set/{name}", name.encode() * 3)
    assert len(list_remote_many([signed("/set/*", "s3cret")], None, tmp_path)[0]) == 2
    assert read(signed("/set/b", "s3cret"), tmp_path) == b"bbb"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    server.__exit__()
    a, b = signed("/set/a", "renewed"), signed("/set/b", "renewed")
    assert list_remote_many([signed("/set/*", "renewed")], None, tmp_path) == [[(a, 3), (b, 3)]]
    assert list_remote_many([b], None, tmp_path) == [[(b, 3)]]
    with pytest.raises(NetworkError):
        list_remote_many([a], None, tmp_path)


def test_notes_go_with_their_copies(server, tmp_path):
    for n in range(10):
        read(server.put(f"/{n}", bytes(100)), tmp_path, 250)
    assert len(list(tmp_path.glob(".*.note"))) == len(stored(tmp_path)) == 2
