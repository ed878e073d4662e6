import gzip
import json
import os
import shutil
import zlib

import pytest

import feedline as fl
from feedline.io.indexing.index import Index
from feedline.io.indexing.scanning import ParsedIndex
from feedline.testing import check_pipe
from tests.io.sample_files import KINDS, tar_bytes
from tests.resuming import cut, rest


@pytest.fixture
def indexes(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home := tmp_path_factory.mktemp("cache")))
    return lambda: [path for path in home.rglob("*") if path.is_file() and not path.suffix]


@pytest.mark.parametrize("kind", ["jsonl", "tar", "webdataset"])
def test_an_indexed_reader_has_the_same_records_a_length_and_a_whole_shuffle(put, kind):
    read, content, number = KINDS[kind]
    paths = [put("a", content(range(5), 8)), put("b", content([], 8)), put("c", content(range(5, 9), 30_000))]
    pipe = read(paths, indexed=True)
    assert (len(pipe), list(pipe)) == (9, list(read(paths)))
    shuffled = check_pipe(pipe.shuffle().map(number), workers=2 * (kind == "webdataset"), lanes=2, cuts=3)
    assert shuffled == list(fl.items(range(9)).shuffle())


def test_json_lines_as_people_save_them_can_be_indexed(put):
    path = put("a", '\ufeff{"a": 1}\r\n\r\n[Infinity]\r\n \r\n"é"')
    assert list(fl.read_jsonl(path, indexed=True)) == [{"a": 1}, [float("inf")], "é"]


def test_the_index_is_built_once_and_renewed_when_a_file_changes(put, indexes):
    paths = [put("a", "1\n2\n"), put("b", "3\n4\n")]
    old = fl.read_jsonl(paths, indexed=True)
    (index,) = indexes()
    built = index.stat().st_ino
    assert len(fl.read_jsonl(paths, indexed=True)) == 4
    assert index.stat().st_ino == built

    put("b", "345\n")
    os.utime(paths[1], (1, 1))
    assert list(fl.read_jsonl(paths, indexed=True)) == [1, 2, 345]
    assert indexes() == [index]
    with pytest.raises(fl.DataError, match="b has changed since it was indexed"):
        list(old)


@pytest.mark.parametrize("keep", [0, 20, -1])
def test_a_cut_index_is_built_again(put, indexes, keep):
    path = put("a", "1\n2\n")
    fl.read_jsonl(path, indexed=True)
    (index,) = indexes()
    content = index.read_bytes()
    index.unlink()
    index.write_bytes(content[:keep])
    assert list(fl.read_jsonl(path, indexed=True)) == [1, 2]


def test_an_index_of_the_first_release_opens(samples, tmp_path):
    index = Index(shutil.copy(samples / "index-1.bin", tmp_path))
    assert (index.firsts, [index.span(record) for record in range(3)]) == ([0, 2, 3], [(0, 2), (2, 5), (0, 4)])


def test_bad_records_are_an_error_or_are_logged_and_left_out(put, caplog):
    path = put("a", "1\n?\n2\n")
    with pytest.raises(fl.DataError, match="line 2"):
        fl.read_jsonl(path, indexed=True)
    pipe = fl.read_jsonl(path, indexed=True, on_error="skip")
    assert (len(pipe), list(pipe), "line 2" in caplog.text) == (2, [1, 2], True)
    short = put("b", tar_bytes([("a.x", b"1"), ("b.x", bytes(999))])[:1800])
    assert [sample["x"] for sample in fl.read_webdataset(short, indexed=True, on_error="skip")] == [b"1"]


def test_what_cannot_be_indexed_says_why(put):
    with pytest.raises(ValueError, match="is compressed"):
        fl.read_jsonl(put("a", gzip.compress(b"1\n")), indexed=True)
    with pytest.raises(ValueError, match="shuffle"):
        fl.read_jsonl(fl.files(put("b", "1\n")).shuffle(), indexed=True)


def test_errors_left_out_of_the_index_count_once_in_the_stats(put):
    pipe = fl.read_jsonl(put("a", "1\n?\n2\n?\n"), indexed=True, on_error="skip").shuffle()
    loader, resumed = fl.Loader(pipe), fl.Loader(pipe)
    assert (sorted(loader), loader.stats()["skips"]) == ([1, 2], 2)
    resumed.load_state_dict(loader.state_dict())
    assert (sorted(resumed), resumed.stats()["skips"]) == ([1, 2], 2)
    ranks = [fl.Loader(pipe, rank=rank, world_size=2) for rank in range(2)]
    assert fl.merge_states([rank.state_dict() for rank in ranks])["skips"] == 2


def test_a_byte_order_mark_overrules_the_encoding_as_it_does_in_a_stream(put):
    paths = [put("a", '"é"\n"è"\n'.encode("utf-8-sig")), put("b", '"ê"\n'.encode("cp1252"))]
    assert list(fl.read_jsonl(paths, encoding="cp1252", indexed=True)) == ["é", "è", "ê"]


def test_an_index_of_the_second_version_opens(samples, tmp_path):
    index = Index(shutil.copy(samples / "index-2.bin", tmp_path))
    assert [(entry.records, entry.checksum) for entry in index.entries] == [(2, zlib.crc32(b"1\n22\n"))]
    assert [index.span(record) for record in range(2)] == [(0, 2), (2, 5)]


def test_an_index_without_checksums_gets_them_and_is_not_scanned_again(put, indexes, monkeypatch):
    path = put("a", "1\n22\n")
    state = fl.Loader(fl.read_jsonl(path, indexed=True)).state_dict()
    (index,) = indexes()
    table = json.dumps([entry[:3] for entry in Index(str(index)).entries]).encode()
    spans = index.read_bytes()[16:48]
    index.unlink()
    index.write_bytes(b"feedline index 1" + spans + table + len(table).to_bytes(8, "little"))
    monkeypatch.delattr(ParsedIndex, "scan")
    loader = fl.Loader(fl.read_jsonl(path, indexed=True))
    assert (loader.state_dict(), list(loader)) == (state, [1, 22])


def test_a_state_notices_two_records_swapped_anywhere_and_a_released_one_still_loads(put):
    lines = [f"{n}\n" for n in range(10_000, 20_000)]

    def pipe(name):
        return fl.read_jsonl(put(name, "".join(lines)), indexed=True).shuffle().header(9)

    seen, state = cut(pipe("old/a"), 4)
    assert seen + rest(pipe("moved/a"), state) == list(pipe("old/a"))
    lines[2000], lines[2001] = lines[2001], lines[2000]
    with pytest.raises(fl.StateError):
        rest(pipe("moved/a"), state)


def test_a_state_of_the_first_release_loads(put, samples):
    saved = json.loads((samples / "indexed-state-1.json").read_text())
    pipe = fl.read_jsonl([put("a.jsonl", "0\n1\n2\n"), put("b.jsonl", "3\n4\n5\n")], indexed=True).shuffle()
    assert rest(pipe, saved["state"]) == saved["rest"]


def test_tfrecords_can_be_indexed(put):
    read, content, number = KINDS["tfrecord"]
    pipe = read([put("a", content(range(5), 8)), put("b", content(range(5, 9), 30_000))], indexed=True)
    assert list(pipe.shuffle().map(number)) == list(fl.items(range(9)).shuffle())
