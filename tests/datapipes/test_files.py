import functools
import gzip
import hashlib
import http.server
import io
import json
import os
import tarfile
import threading
from itertools import islice

import pytest

import feedline as fl
from feedline.dataloader2 import DataLoader2, MultiProcessingReadingService
from feedline.datapipes.iter import FileLister, FileOpener, HttpReader, IterableWrapper, IterDataPipe
from feedline.datapipes.utils import StreamWrapper
from feedline.testing import check_pipe
from tests.datapipes.support import Passing, with_pid
from tests.io.remote.conftest import bucket  # noqa: F401 - a fixture

ROWS = [(n % 4, f'title {n}, "quoted" text') for n in range(200)]


def write_tar(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


@pytest.fixture
def server(tmp_path):
    """Serves a folder on loopback, and notes what was asked for."""
    (folder := tmp_path / "served").mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *status):
            server.asked.append((self.path, self.headers.get("Cookie")))

        def log_error(self, *message):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.folder, server.asked, server.url = folder, [], f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def news(url, md5, root):
    """A data set in the manner of torchtext's: download, check, extract, parse, shuffle, shard."""
    archive, extracted = os.path.join(root, "news.tar.gz"), os.path.join(root, "news", "train.csv")
    downloads = IterableWrapper([url]).on_disk_cache(lambda _: archive, hash_dict={archive: md5}, hash_type="md5")
    downloads = HttpReader(downloads).end_caching(mode="wb", same_filepath_fn=True)
    tables = downloads.on_disk_cache(filepath_fn=lambda _: extracted)
    tables = FileOpener(tables, mode="b").load_from_tar().filter(lambda member: "train.csv" in member[0])
    tables = tables.end_caching(mode="wb", same_filepath_fn=True)
    rows = FileOpener(tables, encoding="utf-8").parse_csv().map(lambda row: (int(row[0]), " ".join(row[1:])))
    return rows.shuffle().set_shuffle(False).sharding_filter()


@pytest.fixture
def served_news(server, tmp_path):
    table = "".join(f'{label},"title {n},","""quoted"" text"\n' for n, (label, _) in enumerate(ROWS))
    write_tar(archive := server.folder / "news.tar.gz", {"news/readme.txt": "", "news/train.csv": table})
    return f"{server.url}/news.tar.gz", hashlib.md5(archive.read_bytes()).hexdigest(), str(tmp_path / "cache")


def test_a_torchtext_style_data_set_downloads_once_shards_and_resumes(server, served_news):
    from feedline.dataloader2.adapter import Shuffle

    with DataLoader2(news(*served_news), Shuffle(), MultiProcessingReadingService(2)) as loader:
        items = iter(loader)
        before = list(islice(items, 70))
        state, rest = loader.state_dict(), list(items)
    assert before + rest != ROWS
    assert sorted(before + rest) == sorted(ROWS)
    assert list(DataLoader2.from_state(state)) == rest

    assert list(news(*served_news)) == ROWS
    ranks = [list(fl.Loader(news(*served_news), rank=rank, world_size=2, uneven="keep")) for rank in range(2)]
    assert ranks == [ROWS[0::2], ROWS[1::2]]
    assert server.asked == [("/news.tar.gz", None)]


def test_the_workers_of_torchs_loader_share_one_download(server, served_news):
    from torch.utils.data import DataLoader

    loader = DataLoader(news(*served_news), None, True, num_workers=2, collate_fn=tuple, multiprocessing_context="fork")
    rows = list(loader)
    assert (sorted(rows), rows != ROWS, len(server.asked)) == (sorted(ROWS), True, 1)


def test_a_download_with_another_hash_is_not_cached(served_news):
    url, _, root = served_news
    with pytest.raises(fl.FeedlineError, match="0" * 32):
        list(news(url, "0" * 32, root))
    assert not os.path.exists(os.path.join(root, "news.tar.gz"))


def test_users_datapipes_and_paragraphs_work_inside_a_cache_block(tmp_path):
    (source := tmp_path / "lines").write_text("a\nb\n")
    block = IterableWrapper([str(source)]).on_disk_cache("{}.joined".format)
    joined = Passing(block.open_files().readlines()).lines_to_paragraphs("+".join)
    cached = joined.end_caching(same_filepath_fn=True).open_files().readlines(return_path=False)
    assert list(cached) == ["a+b"]
    source.unlink()
    assert list(fl.Loader(cached)) == ["a+b"]


def test_http_takes_the_keywords_of_requests_and_can_skip(server):
    (server.folder / "a").write_text("one\ntwo")
    urls = IterableWrapper([f"{server.url}/gone", f"{server.url}/a"])
    with pytest.raises(fl.NetworkError, match="404"):
        list(urls.read_from_http())
    lines = urls.read_from_remote(skip_on_error=True, timeout=5, params={"v": 1}, cookies={"k": "v"}).readlines()
    with pytest.warns(UserWarning, match="gone is left out"):
        assert [line for _, line in lines] == [b"one", b"two"]
    assert server.asked[-1] == ("/a?v=1", "k=v")
    assert list(
        urls.header(2).filter(lambda url: url[-1] == "a").open_files_by_fsspec().readlines(return_path=False)
    ) == ["one", "two"]
    with pytest.raises(ValueError, match="cannot use proxies"):
        urls.read_from_http(proxies={"http": server.url})


@pytest.fixture
def texts(tmp_path):
    for n in range(3):
        (tmp_path / f"{n}.gz").write_bytes(gzip.compress(f"{n}a\n{n}b\n".encode()))
    return FileLister(tmp_path, "*.gz")


class Opening(IterDataPipe):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        for path in self.paths:
            yield path, open(path, "rb")  # noqa: SIM115 - the reader closes it


def test_maps_over_open_streams_work_under_workers_and_later_maps_run_there(texts):
    def unzipped(item):
        return item[0], gzip.open(item[1])

    def lines(item):
        return item[1].read().splitlines()

    ways = [
        texts.open_files("b").filter(lambda item: item[1].readable()).map(unzipped).shuffle().flatmap(lines),
        texts.open_files("b").decompress().batch(2).unbatch().readlines(return_path=False),
        texts.map(lambda path: (path, gzip.open(path))).readlines(return_path=False),  # noqa: SIM115
        Opening(texts).map(lambda item: gzip.decompress(item[1].read())).flatmap(bytes.splitlines),
    ]
    tagged = ways[1].map(with_pid).map(lambda pair: pair[0] if pair[1] != parent else b"in the caller")
    parent = os.getpid()
    with fl.Loader(ways[0].concat(tagged, *ways[2:]), workers=1) as loader:
        assert sorted(loader) == sorted([b"0a", b"0b", b"1a", b"1b", b"2a", b"2b"] * 4)


def test_lines_resume_at_every_cut_and_few_files_are_shared_by_many_lanes(texts):
    lines = texts.open_files("b").decompress().readlines(return_path=False)
    assert len(check_pipe(fl.items(lines), workers=0, lanes=2)) == 6
    assert len(list(fl.Loader(lines, lanes=6))) == 6


def test_a_resume_refuses_another_number_of_files(texts, tmp_path):
    state = json.loads(json.dumps(fl.Loader(texts).state_dict()))
    (tmp_path / "3.gz").touch()
    with pytest.raises(fl.StateError, match="length=4"):
        fl.Loader(texts).load_state_dict(state)


def test_files_are_closed_once_they_are_read(texts):
    opened = []
    list(texts.open_files("b").map(lambda item: opened.append(item[1].file_obj) or item).decompress().readlines())
    assert [file.closed for file in opened] == [True] * 3


def test_a_parent_stream_stays_open_for_its_parts():
    parent = StreamWrapper(io.BytesIO())
    part = StreamWrapper(io.BytesIO(), parent)
    parent.autoclose()
    assert not parent.file_obj.closed
    part.close()
    assert parent.file_obj.closed


def test_bytes_that_do_not_decode_name_the_file_and_line():
    with pytest.raises(fl.DataError, match=r"a\.csv is not valid utf-8 in line 2"):
        list(IterableWrapper([("a.csv", io.BytesIO(b"ok\ncaf\xe9"))]).parse_csv())


def test_a_failed_save_leaves_no_file(tmp_path):
    with pytest.raises(TypeError):
        list(IterableWrapper([(tmp_path / "a", b"bytes in text mode")]).save_to_disk())
    assert os.listdir(tmp_path) == []


def test_tfrecord_features_follow_the_spec(tmp_path):
    import torch
    from tfrecord import TFRecordWriter

    writer = TFRecordWriter(str(tmp_path / "a"))
    writer.write({"n": ([1, 2, 3, 4], "int"), "text": (b"ab", "byte")}, {"steps": ([[1.0], [2.0]], "float")})
    writer.close()

    def load(spec=None):
        (example,) = FileLister(tmp_path).open_files("b").load_from_tfrecord(spec)
        return example

    assert (load()["n"].tolist(), load()["text"], torch.cat(load()["steps"]).tolist()) == (
        [1, 2, 3, 4],
        [b"ab"],
        [1, 2],
    )
    shaped = load({"n": ((-1, 2), torch.float16), "text": ((), str)})
    assert (shaped.pop("text"), shaped["n"].dtype, shaped["n"].shape, len(shaped)) == ("ab", torch.float16, (2, 2), 1)
    with pytest.raises(RuntimeError, match=r"lacks \['label'\]"):
        load({"label": (None, None)})


def test_members_of_archives_are_decoded_on_the_workers(tmp_path):
    write_tar(tmp_path / "a.tar", {"0.txt": "zero", "0.cls": "0", "1.txt": "one", "1.cls": "1"})
    samples = FileLister(tmp_path).open_files("b").load_from_tar().webdataset().shuffle()
    with fl.Loader(samples.map(lambda sample: sample[".txt"].read()).map(with_pid), workers=1) as loader:
        assert sorted((text, pid == os.getpid()) for text, pid in loader) == [(b"one", False), (b"zero", False)]


@pytest.mark.slow
def test_the_s3_and_fsspec_datapipes_read_and_write_a_bucket(bucket, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.options["endpoint_url"])
    saved = IterableWrapper([("a.txt", "A"), ("ab.txt", "B"), ("c.csv", "C")])
    urls = list(saved.save_by_fsspec("w", "s3://data/ported/{}".format, **bucket.options))
    listed = IterableWrapper(["s3://data/ported"]).list_files_by_fsspec(**bucket.options)
    assert list(listed.open_files_by_fsspec(**bucket.options).read_from_stream()) == list(zip(urls, "ABC", strict=True))
    assert list(IterableWrapper(["s3://data/ported/a"]).list_files_by_s3()) == urls[:2]
    tables = IterableWrapper(["s3://data/ported"]).list_files_by_s3(masks="*.csv", region="us-east-1")
    assert list(tables.load_files_by_s3(request_timeout_ms=9000).read_from_stream()) == [(urls[2], b"C")]
