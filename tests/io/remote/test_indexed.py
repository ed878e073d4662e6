"""Indexed readers and `write_shards` on URLs."""

import os
import random
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.io.tables.test_arrow import arrow_bytes
from tests.io.tokens.references import write_mds
from tests.resuming import cut, rest

ROWS = [{"n": n} for n in range(20)]


def serve(server, folder):
    for path in folder.iterdir():
        server.put(f"/data/{path.name}", path.read_bytes())
    return f"{server.url}/data/"


def plain(record):
    return record.tolist() if isinstance(record, np.ndarray) else record


def documents(folder):
    fl.write_shards([[n] * (n % 3) + [99] for n in range(20)], folder / "{}.bin", max_items=8)


KINDS = {
    "documents": (documents, fl.read_tokens),
    "windows": (documents, lambda paths, **options: fl.read_tokens(paths, length=2, **options)),
    "end token": (documents, lambda paths, **options: fl.read_tokens(paths, end_token=99, **options)),
    "jsonl": (
        lambda folder: fl.write_shards(ROWS, folder / "{}.jsonl", max_items=8),
        lambda paths, **options: fl.read_jsonl(paths, indexed=True, **options),
    ),
    "parquet": (
        lambda folder: pq.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet", row_group_size=3),
        lambda paths, **options: fl.read_parquet(paths, indexed=True, **options),
    ),
    "arrow": (
        lambda folder: [
            (folder / k).write_bytes(arrow_bytes(pa.Table.from_pylist(ROWS), k)) for k in ("file", "stream")
        ],
        lambda paths, **options: fl.read_arrow(paths, indexed=True, **options),
    ),
    "mds": (
        lambda folder: write_mds(folder, {"n": "int"}, ROWS, size_limit=300),
        lambda paths, **options: fl.read_mds(paths, indexed=True, **options),
    ),
    "packed mds": (
        lambda folder: write_mds(folder, {"n": "int"}, ROWS, size_limit=300, compression="zstd"),
        lambda paths, **options: fl.read_mds(paths, indexed=True, **options),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_on_local_files_goes_on_from_their_urls_and_then_from_the_cache(server, tmp_path, kind):
    write, read = KINDS[kind]
    (folder := tmp_path / "data").mkdir()
    write(folder)
    url, options = serve(server, folder), {"cache_dir": tmp_path / "cache", "storage_options": {"retries": 0}}

    def pipe(paths, **options):
        return read(paths, **options).shuffle(blocks=2).map(plain)

    whole, (seen, state) = list(pipe(folder)), cut(pipe(folder), 7)
    assert seen + rest(pipe(url), state) == whole == list(pipe(url, **options))
    server.__exit__()
    assert list(pipe(url, **options)) == whole


def test_a_pair_that_is_named_by_one_file_is_read_from_the_cache_while_its_server_is_down(server, tmp_path):
    (folder := tmp_path / "data").mkdir()
    documents(folder)
    urls, options = serve(server, folder) + "{0..2}.bin", {"cache_dir": tmp_path, "storage_options": {"retries": 0}}
    expected = list(fl.read_tokens(folder).map(plain))
    assert list(fl.read_tokens(urls, **options).map(plain)) == expected
    server.__exit__()
    assert list(fl.read_tokens(urls, **options).map(plain)) == expected


def test_reading_ahead_changes_no_position(server):
    url = server.put("/a", bytes(range(30)))
    pipe = fl.read_tokens(url, dtype="uint8", length=1, concurrency=4).shuffle().map(int_of)
    assert check_pipe(pipe, workers=0, lanes=2, cuts=3) == list(fl.items(range(30)).shuffle())
    loader = fl.Loader(pipe)
    found = list(islice(run := iter(loader), 3))
    for passed_over in 1, 12:
        loader.advance(passed_over)
        found += islice(run := iter(loader), 2)
    run.close()
    assert found == [list(fl.items(range(30)).shuffle())[at] for at in (0, 1, 2, 4, 5, 18, 19)]


def int_of(tokens):
    return int(tokens[0])


def test_as_many_requests_as_concurrency_allows_are_under_way(server):
    pipe = fl.read_tokens(server.put("/a", bytes(range(9))), dtype="uint8", length=1, concurrency=4)
    together = threading.Barrier(4, timeout=30)
    server.on_request = lambda request: request.headers["Range"] == "bytes=0-0" or together.wait()
    assert list(pipe.map(int_of)) == list(range(9))


def test_read_bytes_fetches_several_urls_at_once(server):
    pipe = fl.read_bytes([server.put(f"/{n}", bytes([n])) for n in range(12)], concurrency=12)
    together = threading.Barrier(12, timeout=30)
    server.on_request = lambda request: together.wait()
    assert [data[0] for _, data in pipe] == list(range(12))


def test_closing_breaks_off_a_request_that_hangs(server):
    pipe = fl.read_tokens(server.put("/a", bytes(9)), dtype="uint8", length=1)
    server.faults["/a"].extend([None, "mute"])
    with fl.Loader(pipe, prefetch=2) as loader:
        run = iter(loader)
        assert int_of(next(run)) == 0
        assert server.stalled.wait(30)
    for thread in threading.enumerate():
        if thread.name.startswith("feedline"):
            thread.join(20)
            assert not thread.is_alive()


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_shuffle_by_blocks_fetches_each_row_group_about_once(server, tmp_path, lanes):
    rng = random.Random(0)
    table = pa.table({"n": range(800), "wanted": [rng.randbytes(200) for _ in range(800)], "other": [b"x" * 999] * 800})
    pq.write_table(table, tmp_path / "a", row_group_size=20, use_dictionary=False, compression=None)
    pipe = fl.read_parquet(server.put("/a", (tmp_path / "a").read_bytes()), columns=["n", "wanted"], indexed=True)
    server.requests.clear()
    assert sorted(row["n"] for row in fl.Loader(pipe.shuffle(blocks=4), lanes=lanes)) == list(range(800))
    ranges = [asked.removeprefix("bytes=").split("-") for asked in server.gets("/a")]
    groups = [size for start, end in ranges if 4000 < (size := int(end) + 1 - int(start)) < 6000]
    assert len(groups) == 40


def test_shards_are_written_to_s3_resumed_and_read_in_place(bucket, tmp_path):
    def write(pattern, dies_at=None, **options):
        pipe = fl.items(range(10)).map(lambda n: [n, 1 // (n != dies_at)])
        return fl.write_shards(fl.Loader(pipe, lanes=2), pattern, max_items=2, resume=True, **options)

    pattern, options = "s3://data/written/{lane}-{}.bin", {"storage_options": bucket.options}
    with pytest.raises(ZeroDivisionError):
        write(pattern, 7, **options)
    urls, paths = write(pattern, 0, **options), write(tmp_path / "{lane}-{}.bin")
    assert list(map(os.path.basename, urls)) == list(map(os.path.basename, paths))
    found = [data for _, data in fl.read_bytes("s3://data/written/", **options)]
    assert found == [data for _, data in fl.read_bytes(tmp_path)]
    stored = fl.read_tokens("s3://data/written/*.bin", **options)
    assert sorted(stored.map(int_of)) == list(range(10))
    with pytest.raises(ValueError, match="is an input"):
        fl.write_shards(stored, pattern, **options)


def test_ranks_that_share_a_pattern_on_s3_are_refused_and_errors_keep_secrets(bucket):
    def write(rank, url):
        return fl.write_shards(
            fl.Loader(fl.items(range(4)), rank=rank, world_size=2), url, storage_options=bucket.options
        )

    write(0, "s3://data/shared/a.jsonl")
    with pytest.raises(fl.FeedlineError, match="Rank 1 would overwrite"):
        write(1, "s3://data/shared/a.jsonl")
    with pytest.raises(fl.NetworkError, match="Could not write s3://absent/") as caught:
        write(0, "s3://absent/a.jsonl")
    assert "dummy-secret" not in str(caught.value)
