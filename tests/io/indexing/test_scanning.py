import gzip
import re

import pytest

import feedline as fl
from feedline.extend import Format, ScannedIndex, read_files


class WordIndex(ScannedIndex):
    def scan(self, stream):
        for word in re.finditer(rb"\S+", stream.read()):
            if word[0] == b"stop":
                raise fl.DataError("The rest is lost.")
            yield fl.DataError("A bad word.") if word[0] == b"bad" else [word.span()]

    def record(self, file, number):
        start, end = self.span(number)
        return file.read(start, end - start)


class Words(Format):
    def index(self, file):
        return WordIndex()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def read_words(path, **options):
    return read_files("read_words", path, Words(), **options)


def test_each_new_pipe_raises_or_skips_the_errors_of_a_scan(put):
    path = put("a.words", b"one bad two stop three")
    for _ in range(2):
        with pytest.raises(fl.DataError, match=r"A bad word.\nIn scanning .*a\.words"):
            read_words(path)
        loader = fl.Loader(read_words(path, on_error="skip"))
        assert (list(loader), loader.stats()["skips"]) == ([b"one", b"two"], 2)


def test_a_compressed_file_a_long_record_and_a_format_with_no_index_are_refused(put):
    with pytest.raises(ValueError, match="is compressed"):
        read_words(put("a.gz", gzip.compress(b"one")))
    with pytest.raises(fl.DataError, match="byte 2: the record has 4 bytes, more than max_record_bytes=3"):
        list(read_words(put("b", b"a long"), max_record_bytes=3))
    with pytest.raises(ValueError, match="Format has no index"):
        read_files("read_nothing", put("c", b"a"), Format(), indexed=True)


def test_a_new_version_scans_again(put, monkeypatch):
    assert list(read_words(path := put("a", b"one two"))) == [b"one", b"two"]
    monkeypatch.setattr(WordIndex, "scan", lambda self, stream: [[(0, 1)]])
    assert list(read_words(path)) == [b"one", b"two"]
    monkeypatch.setattr(WordIndex, "version", 2)
    assert list(read_words(path)) == [b"o"]


def test_a_scan_that_yields_single_spans_is_told_so(put, monkeypatch):
    monkeypatch.setattr(WordIndex, "scan", lambda self, stream: [(0, 1)])
    with pytest.raises(TypeError, match=r"must yield lists of \(start, end\)"):
        read_words(put("a", b"one"))
