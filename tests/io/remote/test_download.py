import bz2
import gzip
import hashlib
import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import feedline as fl
from feedline.io.cache.downloads import Downloader
from feedline.testing import check_pipe


def sha(content):
    return hashlib.sha256(content).hexdigest()


def tar(*members):
    """Each member is a name and bytes, or a name, a type and a link's target."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, *rest in members:
            info = tarfile.TarInfo(name)
            if len(rest) == 1:
                info.size = len(rest[0])
                archive.addfile(info, io.BytesIO(rest[0]))
            else:
                info.type, info.linkname = rest
                archive.addfile(info)
    return out.getvalue()


def zipped(*members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return out.getvalue()


def contents(paths, folder):
    return [(os.path.relpath(path, folder), Path(path).read_bytes()) for path in paths]


def test_many_ranks_fetch_once_and_verify_once(server, data, tmp_path, monkeypatch):
    server.put("/part-0", data, ("drop", 1000))
    server.put("/part-1", b"")
    pipe = fl.download(server.url + "/part-{0..1}", tmp_path, sha256=[sha(data), sha(b"").upper()])
    assert (len(pipe), server.requests) == (2, [])
    with ThreadPoolExecutor(4) as pool:
        for paths in pool.map(list, [pipe] * 4):
            assert contents(paths, tmp_path) == [("part-0", data), ("part-1", b"")]
    monkeypatch.delattr(Downloader, "_adopt")
    assert len(list(pipe)) == 2
    assert len(server.requests) == 3


def test_a_wrong_hash_names_both_and_keeps_nothing(server, tmp_path):
    url = server.put("/a", b"abc")
    with pytest.raises(fl.DataError, match=f"{url} is {sha(b'abc')}, but {sha(b'x')} was expected"):
        list(fl.download(f"{url}?token=secret", tmp_path, sha256={"a": sha(b"x")}))
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("known", [sha(b"abc"), None])
def test_a_sound_file_is_kept_and_a_damaged_one_fetched_again(server, tmp_path, known):
    pipe = fl.download(server.put("/a", b"abc"), tmp_path, sha256=known)
    for stamp, (content, requests) in enumerate([(b"abc", 0), (b"abc", 0), (b"abd", 1)]):
        (tmp_path / "a").write_bytes(content)
        os.utime(tmp_path / "a", (stamp, stamp))
        assert (contents(pipe, tmp_path), len(server.requests)) == ([("a", b"abc")], requests)


def test_urls_with_the_same_name_never_share_a_file(server, tmp_path):
    urls = [server.put(f"/v1/{split}/a b", split.encode()) for split in ("train", "test")]
    assert contents(fl.download(urls, tmp_path), tmp_path) == [("train/a b", b"train"), ("test/a b", b"test")]
    assert len(set(fl.download([f"{urls[0]}?id=1", f"{urls[0]}?id=2"], tmp_path))) == 2
    list(fl.download(urls[0], tmp_path))
    list(fl.download(f"{urls[0]}?Expires=1&Signature=secret", tmp_path))
    with pytest.raises(fl.FeedlineError, match="was downloaded from another URL"):
        list(fl.download(urls[1], tmp_path))
    assert len(server.requests) == 5


def test_a_run_that_was_killed_in_mid_download_holds_nothing_up(server, data, tmp_path):
    url = server.put("/a", data, ("stall", 100_000))
    program = "import sys, feedline; list(feedline.download(*sys.argv[1:]))"
    with subprocess.Popen([sys.executable, "-c", program, url, tmp_path]) as process:
        try:
            assert server.stalled.wait(60)
        finally:
            process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "a").exists()
    assert contents(fl.download(url, tmp_path), tmp_path) == [("a", data)]
    assert sorted(os.listdir(tmp_path)) == [".a.download", "a"]


MEMBERS = [("z.txt", b"last"), ("./sub/a.txt", b"first"), ("/root.txt", b"")]
UNPACKED = [("set/root.txt", b""), ("set/sub/a.txt", b"first"), ("set/z.txt", b"last")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("set.tar.gz", gzip.compress(tar(*MEMBERS)), UNPACKED),
        ("set.TAR", tar(*MEMBERS[:1]) + tar(*MEMBERS[1:]), UNPACKED),
        ("set.zip", zipped(*MEMBERS, ("sub/", b"")), UNPACKED),
        ("rows.csv.bz2", bz2.compress(b"a,b"), [("rows.csv", b"a,b")]),
        ("get", gzip.compress(b"a,b"), [("get.extracted", b"a,b")]),
        ("rows.csv", b"a,b", [("rows.csv", b"a,b")]),
    ],
    ids=range(6),
)
def test_archives_are_extracted_by_their_content(server, tmp_path, name, content, expected):
    pipe = fl.download(server.put(f"/{name}", content), tmp_path, extract=True)
    assert contents(pipe, tmp_path) == expected
    written = [os.stat(path).st_ino for path in pipe]
    assert [os.stat(path).st_ino for path in pipe] == written
    os.unlink(tmp_path / expected[0][0])
    assert contents(pipe, tmp_path) == expected


def test_a_new_version_of_an_archive_is_extracted_anew(server, tmp_path):
    for content in (b"old", b"new"):
        archive = tar(("a", content))
        pipe = fl.download(server.put("/set.tar", archive), tmp_path, sha256=sha(archive), extract=True)
        assert contents(pipe, tmp_path) == [("set/a", content)]


SOUND = tar(("a", b"1"), ("b", bytes(2000)))


@pytest.mark.parametrize(
    "content",
    [
        tar(("a", b"1"), ("x/../../../evil", b"")),
        zipped(("a", b"1"), ("..\\..\\evil", b"")),
        SOUND[:1024],
        SOUND[:1100],
        SOUND[:2000],
        SOUND[:1030] + b"?" + SOUND[1031:],
        gzip.compress(SOUND)[:-10],
        gzip.compress(b"text")[:-5],
        zipped(("a", b"1"))[:-5],
    ],
    ids=range(9),
)
def test_a_cut_or_escaping_archive_is_an_error_and_gives_no_file(server, tmp_path, content):
    with pytest.raises(fl.DataError, match=r"set\.bin cannot be extracted"):
        list(fl.download(server.put("/set.bin", content), tmp_path / "data", extract=True))
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == [".set.bin.download", "set.bin"]


def test_links_become_copies_and_nothing_is_written_through_one(server, tmp_path, caplog):
    links = [
        ("out", tarfile.SYMTYPE, str(tmp_path)),
        ("sub/soft", tarfile.SYMTYPE, "../a"),
        ("hard", tarfile.LNKTYPE, "a"),
    ]
    url = server.put("/set.tar", tar(*links, ("a", b"1"), ("out/evil", b"2")))
    paths = fl.download(url, tmp_path / "data", extract=True)
    assert contents(paths, tmp_path / "data/set") == [
        ("a", b"1"),
        ("hard", b"1"),
        ("out/evil", b"2"),
        ("sub/soft", b"1"),
    ]
    assert os.listdir(tmp_path) == ["data"]
    assert "left out out" in caplog.text


@pytest.mark.parametrize(
    ("urls", "options", "message"),
    [
        ("data/a.tar", {}, "takes URLs"),
        ([], {}, "no URL"),
        ("memory://a/*.tar", {}, "no globs"),
        ("memory://a/{1,2}", {"sha256": "0" * 64}, "1 hashes for 2 URLs"),
        ("memory://a/{1,2}", {"sha256": {"1": "0" * 64}}, "sha256 of 2 must be 64 hex digits"),
        ("memory://a/b.{zip,tar}", {"extract": True}, "would both go to b"),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, urls, options, message):
    with pytest.raises(ValueError, match=message):
        fl.download(urls, tmp_path, **options)


@pytest.mark.parametrize("extract", [False, True])
def test_download_keeps_every_promise(server, tmp_path, extract):
    urls = [server.put(f"/{n}.tar", tar(("a", b"1"), ("b", b"2"))) for n in range(3)]
    assert len(check_pipe(fl.download(urls, tmp_path, extract=extract), workers=0, lanes=2)) == 3 + 3 * extract


def test_a_record_of_the_first_format_is_still_read(samples, tmp_path):
    shutil.copytree(samples / "download-1", tmp_path / "data")
    assert contents(fl.download("memory://gone/a.txt", tmp_path / "data"), tmp_path) == [("data/a.txt", b"kept\n")]
    with pytest.raises(fl.FeedlineError, match="another URL"):
        list(fl.download("memory://other/a.txt", tmp_path / "data"))


def test_closing_a_loader_breaks_off_a_download_and_keeps_no_part_of_it(server, tmp_path):
    url = server.put("/big", bytes(1000), ("stall", 10))
    with fl.Loader(fl.items([0]).concat(fl.download(url, tmp_path)), prefetch=2) as loader:
        run = iter(loader)
        assert next(run) == 0
        assert server.stalled.wait(30)
    assert os.listdir(tmp_path) == []
