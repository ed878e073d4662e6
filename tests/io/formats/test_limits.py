"""Small files that would take far more memory or time than their size suggests."""

import gzip
import json
import struct
import tarfile
import tracemalloc
import zipfile

import pytest

import feedline as fl
from feedline.io.formats import example, json_values, table, tar
from tests.io.sample_files import read_until_error, rest_from, state_after, tar_bytes, tfrecord_bytes, zip_bytes


def read_within(pipe, most_bytes):
    tracemalloc.start()
    try:
        items, error = read_until_error(pipe)
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()
    return items, str(error)


def test_a_sample_is_limited_as_a_whole(put):
    members = [
        ("0.a", b"1"),
        *((f"1.{n}", bytes(2**20)) for n in range(24)),
        ("2.a", bytes(2**21)),
        ("2.b", bytes(2**21)),
    ]
    path = put("a.tar", tar_bytes(members))
    items, error = read_within(fl.read_webdataset(path, max_record_bytes=2**22), 2**23)
    assert len(items) == 1
    assert "sample 1 at byte 1,024: the record is larger than max_record_bytes=4,194,304" in error
    assert [s["__key__"] for s in fl.read_webdataset(path, max_record_bytes=2**22, on_error="skip")] == ["0", "2"]


def test_a_sample_has_a_limit_on_its_members(put, monkeypatch):
    monkeypatch.setattr(tar, "MAX_SAMPLE_MEMBERS", 5)
    path = put("a.tar", tar_bytes((f"{count}.{n}", b"") for count in (5, 6) for n in range(count)))
    items, error = read_until_error(fl.read_webdataset(path))
    assert (len(items), "more than 5 members" in str(error)) == (1, True)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_that_holds_more_than_it_states_is_not_unpacked(put, method):
    assert [data for _, data in fl.read_zip(put("b.zip", zip_bytes([("a", b"ab" * 99)], method)))] == [b"ab" * 99]
    size = 2**24 if method == zipfile.ZIP_BZIP2 else 2**22
    content = zip_bytes([("a", bytes(size))], method).replace(struct.pack("<I", size), struct.pack("<I", 10))
    _, error = read_within(fl.read_zip(put("a.zip", content)), 2**25 if method == zipfile.ZIP_LZMA else 2**21)
    assert "member a at byte 0: it cannot be unpacked" in error


@pytest.mark.parametrize("read", [fl.read_jsonl, fl.read_json])
@pytest.mark.parametrize("value", ["{}", "[]"])
def test_json_with_too_many_values_is_refused(put, read, value):
    path = put("a", f'{{"a":[{f"{value}," * 2_900_000}0]}}\n')
    with pytest.raises(fl.DataError, match="line 1: the JSON holds so many values"):
        list(read(path, max_record_bytes=2**24))


@pytest.mark.parametrize("read", [fl.read_jsonl, fl.read_json])
def test_brackets_in_strings_do_not_count_as_values(put, read):
    value = {"a": '{"\\[,' * 1_500_000}
    assert list(read(put("a", json.dumps(value)), max_record_bytes=2**24)) == [value]


@pytest.mark.parametrize("piece", [1, 2, 3, 5])
def test_strings_are_told_from_structure_wherever_a_piece_ends(monkeypatch, piece):
    monkeypatch.setattr(json_values, "_PIECE", piece)
    monkeypatch.setattr(json_values, "_LEAST_BUDGET", 96 + 2 * 24)
    text = json.dumps(['\\"[[', "\\", '[\\\\"['])
    assert json_values.measure(f"{text},,", 0, 1)
    assert not json_values.measure(text[:-1], 0, 1)
    with pytest.raises(json_values.TooManyValues):
        json_values.measure(f"{text[:-1]},", 0, 1)


def test_short_elements_after_a_long_one_come_in_small_blocks_and_resume(put):
    values = ["é" * 1_100_000, *range(150_000)]
    pipe = fl.read_json(put("a", json.dumps(values, ensure_ascii=False)))
    taken, state = state_after(fl.Loader(pipe), 70_000)
    assert taken + rest_from(fl.Loader(pipe), state) == values


@pytest.fixture
def small_csv_limits(monkeypatch):
    """2,048 lines and 16,384 delimiters in a row."""
    monkeypatch.setattr(table, "MAX_TEXT_BYTES", 2**20)
    return {"max_record_bytes": 2**20, "delimiter": ",", "header": False}


def test_a_quote_that_does_not_close_holds_a_limited_number_of_lines(put, small_csv_limits):
    path = put("a.csv", gzip.compress(b"0\n" * 20_000 + b'"1\n' + b"2\n" * 10**6))
    items, error = read_within(fl.read_csv(path, **small_csv_limits), 2**23)
    assert len(items) == 20_000
    assert "line 20,001: a quote opens here and does not close within 2,048 lines" in error


@pytest.mark.parametrize(
    "row", ["," * 20_000, '"",' * 20_000, ("," * 100 + '"\n"') * 200], ids=["bare", "quoted", "lines"]
)
def test_a_row_has_a_limited_number_of_cells(put, small_csv_limits, row):
    items, error = read_until_error(fl.read_csv(put("a.csv", f"a\n{row}\nb\n"), **small_csv_limits))
    assert (items, "line 2: the row has more than 16,384 delimiters" in str(error)) == ([["a"]], True)


def test_quotes_that_open_again_on_every_line_end_the_file_and_take_no_square_time(put, small_csv_limits):
    errors = []
    assert list(fl.read_csv(put("a.csv", "a\n" + 'x","\n' * 10**5), on_error=errors.append, **small_csv_limits)) == [
        ["a"]
    ]
    assert len(errors) < 10
    assert "quotes that do not close in row after row" in str(errors[-1])


def test_the_layout_is_not_sought_in_millions_of_blank_lines(put):
    with pytest.raises(fl.DataError, match="no row that ends near its start"):
        list(fl.read_csv(put("a.csv", "\n" * 10**7 + "a,b\n1,2\n")))


def field(number, data):
    length = bytes([len(data) & 127 | 128, len(data) >> 7 & 127 | 128, len(data) >> 14])
    return bytes([number << 3 | 2]) + length + data


@pytest.mark.parametrize(
    ("kind", "sound", "large"),
    [(3, field(1, bytes(60_000)), field(1, bytes(70_000))), (1, b"\n\0" * 2000, b"\n\0" * 2100)],
    ids=["integers", "strings"],
)
def test_an_example_has_a_limited_number_of_values(put, monkeypatch, kind, sound, large):
    monkeypatch.setattr(example, "MAX_MEMBER_BYTES", 2**20)
    records = [field(1, field(1, field(1, b"x") + field(2, field(kind, values)))) for values in (sound, large)]
    items, error = read_until_error(fl.read_tfrecord(put("a", tfrecord_bytes(records)), max_record_bytes=2**20))
    assert [len(item["x"]) for item in items] == [60_000 if kind == 3 else 2000]
    assert "more than 65,536 integers or 2,048 strings and features" in str(error)


@pytest.mark.parametrize("size", [2**29, 2**50, 2**80])
def test_a_tar_member_that_claims_more_than_the_file_holds_reserves_nothing(put, size):
    member = tarfile.TarInfo("a")
    member.size = size
    errors = []
    pipe = fl.read_tar(put("a.tar", member.tobuf(tarfile.GNU_FORMAT) + bytes(1024)), on_error=errors.append)
    assert read_within(pipe, 2**26)[0] == []
    assert "ends inside member a, at byte 1,536" in str(errors[-1])
