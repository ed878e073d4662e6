import gzip
import sys
import tracemalloc
import zlib

import pytest

import feedline as fl
from feedline.io.compression import decompress
from tests.io.sample_files import COMPRESSORS, KINDS, read_until_error

LINES = [f"line {n} {n * 7919 % 1000}" for n in range(12_000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()


@pytest.fixture(params=[*COMPRESSORS, "gzip without isal"])
def compress(request, monkeypatch):
    if "isal" in request.param:
        monkeypatch.setitem(sys.modules, "isal", None)
    return COMPRESSORS[request.param.split()[0]]


def test_members_are_joined_whatever_the_file_is_called(put, compress):
    packed = compress(TEXT[:1001]) + compress(b"") + compress(TEXT[1001:]) + bytes(8)
    assert list(fl.read_lines(put("plain.txt", packed))) == LINES


def test_a_plain_file_is_read_whatever_it_is_called(put):
    assert list(fl.read_lines(put("a.txt.gz", "BZh9 is no magic\n"))) == ["BZh9 is no magic"]


@pytest.mark.parametrize("cut", [0.5, -1])
def test_a_cut_stream_gives_whole_lines_and_then_an_error(put, compress, cut):
    packed = compress(TEXT[:5000]) + compress(TEXT[5000:])
    lines, error = read_until_error(fl.read_lines(put("a", packed[: int(len(packed) * cut) if cut > 0 else cut])))
    assert len(lines) > 300
    assert lines == LINES[: len(lines)]
    assert "a is cut" in str(error)


def test_bytes_after_the_last_member_are_an_error(put, compress):
    lines, error = read_until_error(fl.read_lines(put("a", compress(b"a\n") + b"this is not compressed\n")))
    assert (lines, "damaged" in str(error)) == (["a"], True)


@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_unpacks_and_checks_the_checksum(put, kind):
    read, content, number = KINDS[kind]
    packed = gzip.compress(content(range(5), 8))
    assert list(map(number, read(put("good", packed)))) == [0, 1, 2, 3, 4]
    with pytest.raises(fl.DataError, match="bad holds damaged gzip data"):
        list(read(put("bad", packed[:-8] + bytes(4) + packed[-4:])))


@pytest.mark.parametrize("read", [fl.read_lines, fl.read_jsonl, fl.read_json, fl.read_csv, fl.read_bytes])
def test_a_record_that_unpacks_to_gigabytes_is_refused_in_little_memory(put, read):
    path = put("bomb", gzip.compress(b'a\n"'[2 * (read is not fl.read_csv) :]) + gzip.compress(b"x" * 2**20) * 4000)
    tracemalloc.start()
    try:
        with pytest.raises(fl.DataError, match="max_record_bytes=100,000"):
            list(read(path, max_record_bytes=100_000))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("flags", range(0, 32, 2))
def test_a_gzip_header_may_be_split_anywhere(flags):
    plain = gzip.compress(b"data")
    header = plain[:3] + bytes([flags]) + plain[4:10]
    header += b"\3\0x\0z" * bool(flags & 4) + b"name\0" * bool(flags & 8) + b"comment\0" * bool(flags & 16)
    header += zlib.crc32(header).to_bytes(4, "little")[: flags & 2]
    content = (header + plain[10:]) * 2
    assert gzip.decompress(content) == b"datadata"
    for cut in range(1, len(content)):
        assert b"".join(decompress(iter([content[:cut], content[cut:]]), "gzip")) == b"datadata"
