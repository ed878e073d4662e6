"""The readers, from end to end over the network."""

import gzip
import io
import json
import threading
import zipfile
from itertools import islice

import pytest

import feedline as fl
from feedline.testing import check_pipe

ROWS = [{"n": n, "text": "x" * 100} for n in range(900)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def packed(kind):
    out = io.BytesIO()
    if kind == "parquet":
        import pyarrow
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), out, row_group_size=200)
    elif kind == "zip":
        with zipfile.ZipFile(out, "w") as archive:
            archive.writestr("a", jsonl(ROWS))
    else:
        out.write(gzip.compress(jsonl(ROWS)))
    return out.getvalue()


def test_a_502_a_drop_and_a_stall_change_nothing(server):
    for n, fault in enumerate([502, ("drop", 15_000), ("stall", 15_000)]):
        server.put(f"/{n}.jsonl", jsonl(ROWS[n * 300 :][:300]), fault)
    assert list(fl.read_jsonl(server.url + "/{0..2}.jsonl", storage_options={"timeout": 0.5})) == ROWS
    assert server.gets("/1.jsonl")[:2] == ["bytes=0-", "bytes=15000-"]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "zip"])
def test_each_way_of_reading_gets_its_data_and_never_skips_a_network_failure(server, kind):
    pipe = getattr(fl, f"read_{kind}")(url := server.put("/a", packed(kind)), on_error="skip")
    assert list(pipe) == ([(f"{url}/a", jsonl(ROWS))] if kind == "zip" else ROWS)
    server.faults["/a"].extend([("drop", 100), *[403] * 20])
    with pytest.raises(fl.NetworkError, match="403"):
        list(pipe)


def test_a_map_does_not_skip_a_network_failure(server, tmp_path):
    pipe = fl.items([server.url + "/missing"]).map(lambda url: list(fl.download(url, tmp_path)), on_error="skip")
    with pytest.raises(fl.NetworkError, match="404"):
        list(pipe)


def test_the_next_file_is_opened_before_it_is_needed(server):
    pipe, asked = fl.read_lines([server.put(f"/{n}", b"a\nb\n") for n in range(3)]), threading.Event()
    server.on_request = lambda request: request.path == "/2" and asked.set()
    with iter(pipe) as run:
        assert next(run) == "a"
        assert asked.wait(30)


def test_closing_a_loader_does_not_wait_for_a_stalled_server(server):
    url = server.put("/a", b"line\n" * 100_000, ("stall", 400_000))
    with fl.Loader(fl.read_lines(url, storage_options={"timeout": 1000}).batch(10_000).prefetch(100)) as loader:
        assert len(next(iter(loader))) == 10_000
        assert server.stalled.wait(30)
    assert [thread.name for thread in threading.enumerate() if thread.name.startswith("feedline")] == []


def test_a_state_holds_no_secret_and_outlives_a_signature(server, tmp_path):
    def pipe(secret):
        url = server.put("/a.jsonl", jsonl(ROWS)).replace("://", f"://ann:{secret}@")
        options = {"headers": {"X-Token": secret}}
        return fl.read_jsonl(f"{url}?X-Amz-Signature={secret}", storage_options=options, cache_dir=tmp_path)

    with fl.Loader(first := pipe("s3cret")) as loader:
        assert list(islice(loader, 500)) == ROWS[:500]
        state = json.dumps(loader.state_dict())
    assert "s3cret" not in f"{state} {first!r} {list(tmp_path.rglob('*'))}"
    with fl.Loader(pipe("renewed")) as loader:
        loader.load_state_dict(json.loads(state))
        assert list(loader) == ROWS[500:]
    assert server.gets("/a.jsonl").count("bytes=0-") == 1


@pytest.mark.parametrize("pattern", ["{0..2}.jsonl", "*.jsonl"])
def test_a_job_is_built_and_resumed_from_cache_dir_while_its_server_is_down(server, tmp_path, pattern):
    def loader():
        return fl.Loader(fl.read_jsonl(f"{server.url}/set/{pattern}", cache_dir=tmp_path))

    for n in range(3):
        server.put(f"/set/{n}.jsonl", jsonl(ROWS[n * 4 :][:4]))
    with loader() as first:
        assert list(first) == ROWS[:12]
        assert list(islice(first, 5)) == ROWS[:5]
        state = first.state_dict()
    server.__exit__()
    with loader() as second:
        second.load_state_dict(state)
        assert list(second) == ROWS[5:12]


@pytest.mark.parametrize("cached", [False, True])
def test_remote_readers_keep_every_promise(server, tmp_path, cached):
    for n in range(3):
        server.put(f"/set/{n}.jsonl", jsonl(ROWS[n * 4 :][:4]))
    options = {"cache_dir": tmp_path, "cache_bytes": 1200} if cached else {}
    assert check_pipe(fl.read_jsonl(f"{server.url}/set/*.jsonl", **options), workers=0, lanes=2, cuts=3) == ROWS[:12]


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_s3_is_read_with_no_workers_and_then_with_2(bucket, start_method):
    options, urls = bucket.options, [bucket.put(f"twice/{n}.jsonl", jsonl(ROWS[n * 3 :][:3])) for n in range(3)]
    in_caller = fl.read_jsonl("s3://data/twice/", storage_options=options).map(dict)
    on_workers = fl.items(urls).flatmap(lambda url: list(fl.read_jsonl(url, storage_options=options)))
    for workers in (0, 2):
        with fl.Loader(in_caller.concat(on_workers), workers=workers, start_method=start_method) as loader:
            assert list(loader) == ROWS[:9] * 2
