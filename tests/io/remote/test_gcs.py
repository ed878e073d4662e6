"""gcsfs itself, against a local server that speaks the part of Google Cloud Storage's JSON API that reading needs."""

import gzip
import json
import random
import re
import zlib
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import feedline as fl
from feedline.io.remote import NetworkError, RemoteObject, open_remote
from tests.io.remote.conftest import Handler, Request, Server


class Storage(Handler):
    """Serves the bucket `data`. An object whose name is in `server.encoded` is stored with `Content-Encoding: gzip`."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        media, _, name = unquote(url.path).partition("/storage/v1/b/data/o")
        name = name.removeprefix("/")
        server.requests.append(Request("GET", name if media else "metadata", dict(self.headers)))
        if not name:
            return self.reply(200, body=json.dumps(self.page(parse_qs(url.query))).encode())
        if name not in server.files:
            return self.reply(404)
        if not media:
            return self.reply(200, body=json.dumps(self.describe(name)).encode())
        fault = server.faults[name].pop() if server.faults[name] else None
        return self.reply(fault) if isinstance(fault, int) else self.download(name, fault)

    def describe(self, name):
        stored = self.server.files[name]
        generation = str(zlib.crc32(stored))
        details = {"name": name, "bucket": "data", "size": str(len(stored)), "generation": generation}
        return details | {"etag": generation} | ({"contentEncoding": "gzip"} if name in self.server.encoded else {})

    def page(self, query):
        prefix, first = query.get("prefix", [""])[0], int(query.get("pageToken", [0])[0])
        below = (name[len(prefix) :] for name in self.server.files if name.startswith(prefix))
        names = sorted({prefix + re.match("[^/]*/?", rest)[0] for rest in below})
        shown = names[first : first + 2]
        return {
            "kind": "storage#objects",
            "items": [self.describe(name) for name in shown if not name.endswith("/")],
            "prefixes": [name for name in shown if name.endswith("/")],
        } | ({"nextPageToken": str(first + 2)} if names[first + 2 :] else {})

    def download(self, name, cut):
        status, body = 200, self.server.files[name]
        headers = {"X-Goog-Generation": self.describe(name)["generation"]}
        if name in self.server.encoded:  # Such an object comes whole, whatever range was asked for.
            if "gzip" in self.headers.get("Accept-Encoding", ""):
                headers["Content-Encoding"] = "gzip"
            else:
                body = gzip.decompress(body)
        elif asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, size = int(asked[1]), len(body)
            if start >= size:
                return self.reply(416)
            status, body = 206, body[start : int(asked[2]) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        self.close_connection = cut is not None
        return self.reply(status, headers | {"Content-Length": len(body)}, body[: cut and cut[1]])


@pytest.fixture
def gcs(monkeypatch):
    # Left to itself, gcsfs asks Google's metadata address where it runs, and looks for credentials.
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    with Server(Storage) as server:
        server.encoded = set()
        server.options = {"endpoint_url": server.url, "token": "anon", "project": "test", "retries": 2}
        yield server


def test_folders_and_globs_are_listed_across_pages_and_read(gcs):
    names = [*(f"set/{n}.txt" for n in range(4)), "set/deep/4.txt"]
    for n, name in enumerate(names):
        gcs.put(name, f"{n}a\n{n}b\n".encode())
    assert list(fl.files("gs://data/set", storage_options=gcs.options)) == [f"gs://data/{name}" for name in names]
    lines = fl.read_lines("gs://data/set/*.txt", storage_options=gcs.options)
    assert list(lines) == ["0a", "0b", "1a", "1b", "2a", "2b", "3a", "3b"]
    with pytest.raises(NetworkError, match="no such object"):
        fl.files("gs://data/set/9.txt", storage_options=gcs.options)
    gcs.faults["set/0.txt"].append(403)
    with pytest.raises(NetworkError, match="Check the credentials"):
        list(lines)


def test_a_range_costs_one_request_and_a_new_generation_is_an_error(gcs, data):
    gcs.put("a", data)
    remote = RemoteObject("gs://data/a", gcs.options)
    assert remote.read(5, 10) == data[5:15]
    assert [remote.read(start, 10) for start in (77, 299_995)] == [data[77:87], data[-5:]]
    assert [request.path for request in gcs.requests[-2:]] == ["a", "a"]
    for changed in (data[::-1], b"short"):
        gcs.put("a", data)
        assert remote.read(100, 10) == data[100:110]
        gcs.put("a", changed)
        with pytest.raises(NetworkError, match="gs://data/a changed while it was being read"):
            remote.read(100, 10)


@pytest.fixture
def lines(gcs):
    """The lines of gs://data/z.txt, which is stored compressed and is larger than the first block that is asked for."""
    rng = random.Random(0)
    lines = [f"{n} {rng.randbytes(30).hex()}" for n in range(9_999)]
    gcs.put("z.txt", gzip.compress("\n".join(lines).encode(), 1))
    gcs.encoded.add("z.txt")
    assert len(gcs.files["z.txt"]) > 300_000
    return lines


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("lanes", [1, 3])
def test_an_object_that_is_stored_compressed_is_read_whole_and_resumed(gcs, lines, tmp_path, cached, lanes):
    gcs.faults["z.txt"].append(("drop", 200_000))
    pipe = fl.read_lines("gs://data/z.txt", storage_options=gcs.options, cache_dir=tmp_path if cached else None)
    with fl.Loader(pipe, lanes=lanes) as loader, fl.Loader(pipe, lanes=lanes) as resumed:
        run = iter(loader)
        first = [next(run) for _ in range(9000)]
        resumed.load_state_dict(loader.state_dict())
        assert sorted([*first, *resumed]) == sorted(lines)


def test_offsets_in_such_an_object_count_unpacked_bytes(gcs, lines):
    content = "\n".join(lines).encode()
    with open_remote("gs://data/z.txt", gcs.options, size=len(gcs.files["z.txt"])) as file:
        assert file.seek(-9, 2) == len(content) - 9
        assert file.read() == content[-9:]
    remote = RemoteObject("gs://data/z.txt", gcs.options)
    assert (remote.read(600_000, 9), remote.size()) == (content[600_000:600_009], len(content))


@pytest.mark.parametrize("cached", [False, True])
def test_such_an_object_is_not_indexed_by_its_stored_size(gcs, lines, tmp_path, cached):
    gcs.put("z.bin", gcs.files["z.txt"])
    gcs.encoded.add("z.bin")
    options = {"storage_options": gcs.options, "cache_dir": tmp_path if cached else None}
    with pytest.raises(ValueError, match="Content-Encoding: gzip"):
        fl.read_jsonl("gs://data/z.txt", indexed=True, on_error="skip", **options)
    with pytest.raises(ValueError, match="Content-Encoding: gzip"):
        fl.read_tokens("gs://data/z.bin", dtype="uint8", length=8, **options)
