"""What operating systems leave in archives, and members that are not in order."""

import gzip
import json
import logging
from itertools import chain

import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.io.sample_files import by_rank, rest_from, tar_bytes, zip_bytes

APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X"
MEMBERS = [
    ("._d", APPLE_DOUBLE),
    ("d/._a.json", APPLE_DOUBLE),
    ("d/a.json", b"1"),
    ("d/.DS_Store", b"?"),
    ("d/Thumbs.db", b"?"),
    ("d/b._c.json", b"2"),
    ("__MACOSX/d/._e.json", APPLE_DOUBLE),
    ("d/e.json", b"3"),
    ("desktop.ini", b"?"),
]


@pytest.mark.parametrize(
    ("read", "pack"), [(fl.read_tar, tar_bytes), (fl.read_zip, zip_bytes), (fl.read_webdataset, tar_bytes)]
)
def test_every_reader_of_archives_passes_over_the_same_side_files(put, read, pack):
    pipe = read([put("a", pack(MEMBERS)), put("b", gzip.compress(pack(MEMBERS)))], interleave=2).decode()
    values = pipe.map(lambda item: item[1] if isinstance(item, tuple) else [*item.values()][-1])
    assert check_pipe(values, workers=0, lanes=3) == [1, 1, 2, 2, 3, 3]
    assert sorted(chain(*by_rank(values, 5))) == [1, 1, 2, 2, 3, 3]


def test_a_state_of_the_first_release_goes_on_with_the_side_files_that_it_counted(put, samples):
    pipe = fl.read_tar(put("a.tar", tar_bytes(MEMBERS))).map(lambda pair: pair[0].partition("a.tar/")[2])
    state = json.loads((samples / "reader-side-files-1.json").read_text())
    assert rest_from(fl.Loader(pipe), state) == [name for name, _ in MEMBERS[4:]]


@pytest.mark.parametrize("workers", [0, 1])
def test_so_does_one_of_an_indexed_archive_and_the_states_that_follow_it(put, samples, workers):
    members = fl.read_tar(put("a.tar", tar_bytes(MEMBERS)), indexed=True)
    pipe = members.shuffle().map(lambda pair: pair[0].partition("a.tar/")[2])
    sample = json.loads((samples / "indexed-side-files-1.json").read_text())
    with fl.Loader(pipe, workers) as loader:
        loader.load_state_dict(sample["state"])
        assert next(iter(loader)) == sample["rest"][0]
        assert rest_from(fl.Loader(pipe), loader.state_dict()) == sample["rest"][1:]


@pytest.mark.parametrize("names", ["0.txt 1.txt 0.cls 1.cls", "0.txt 1.cls 1.txt 0.cls"])
def test_a_sample_whose_members_stand_apart_is_reported_once(put, caplog, names):
    list(fl.read_webdataset(put("a.tar", tar_bytes((name, b"") for name in names.split()))))
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "sample 0 do not stand together" in record.message
    assert "--sort=name" in record.message


def test_whole_samples_may_share_a_key(put, caplog):
    members = [(f"{key}.{extension}", b"") for key in "010" for extension in ("txt", "cls")]
    assert (len(list(fl.read_webdataset(put("a.tar", tar_bytes(members))))), caplog.records) == (3, [])


def test_an_indexed_tar_leaves_side_files_out_too(put):
    pipe = fl.read_tar(put("a.tar", tar_bytes(MEMBERS)), indexed=True)
    assert (len(pipe), [value for _, value in pipe.decode()]) == (3, [1, 2, 3])


def test_members_that_stand_apart_are_reported_by_each_indexed_pipe_and_across_lanes(put, caplog):
    path = put("a.tar", tar_bytes((f"{n}.{kind}", bytes(4000)) for kind in ("txt", "jpg") for n in range(300)))
    fl.read_webdataset(path, indexed=True)
    for read in (lambda: fl.read_webdataset(path, indexed=True), lambda: by_rank(fl.read_webdataset(path), 4)):
        caplog.clear()
        read()
        assert "sample 0 do not stand together" in caplog.text


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_a_download_is_extracted_with_them_since_saved_positions_count_them(put, tmp_path, pack):
    paths = fl.download(f"file://{put('a', pack(MEMBERS))}", tmp_path / "out", extract=True, progress=False)
    assert len(list(paths)) == len(MEMBERS)
