import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from tests.io.sample_files import read_until_error

RECORDS = [{"text": "café \u2028 ☃", "n": 2**70}, {"n": -(2**64), "inf": math.inf}, ["\ud800"], None]
JSONL = "".join(json.dumps(record, ensure_ascii=record == ["\ud800"]) + "\n" for record in RECORDS)

SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be with a mark": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("saved", SAVED_AS)
def test_text_reads_the_same_however_it_was_saved(put, saved):
    save = SAVED_AS[saved]
    assert list(fl.read_lines(put("a.TXT", save("première\n\n two \x0c words\n")))) == [
        "première",
        "",
        " two \x0c words",
    ]
    assert list(fl.read_jsonl(put("a.JSONL", save(JSONL)))) == RECORDS
    assert list(fl.read_json(put("a.JSON", save(json.dumps(RECORDS, indent=1) + "\n")))) == RECORDS
    assert list(fl.read_csv(put("a.CSV", save("name,n\nZoë,1\n")))) == [{"name": "Zoë", "n": "1"}]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_whole_across_blocks(put, end):
    lines = ["x" * (n % 7) for n in range(50_000)] + ["y" * 200_000, "z"]
    assert list(fl.read_lines(put("a", end.join(lines)))) == lines


def test_a_carriage_return_inside_a_line_does_not_split_it(put):
    assert list(fl.read_lines(put("a", "one\rstill\ntwo\n"))) == ["one\rstill", "two"]


def test_blank_lines_marks_of_joined_files_and_nan_pass_in_json_lines(put):
    first, second = fl.read_jsonl(put("a", '\n{"a": 1}\n \t\n\ufeff{"a": NaN}\n\n\x1a'))
    assert (first, math.isnan(second["a"])) == ({"a": 1}, True)


@pytest.mark.parametrize("read", [fl.read_lines, fl.read_jsonl, fl.read_csv, fl.read_json])
def test_invalid_bytes_are_an_error_with_file_and_line(put, read):
    content = b'["a",\n"b",\n"caf\xe9"]' if read is fl.read_json else b'"a"\n"b"\n"caf\xe9"\n'
    path = put("latin.txt", content)
    with pytest.raises(fl.DataError, match=r"latin\.txt, line 3: byte 0xe9 is not valid utf-8\.\nPass the encoding"):
        list(read(path))
    assert "café" in str(list(read(path, encoding="cp1252"))[-1])


def test_invalid_utf16_is_an_error_with_its_line(put):
    lines, error = read_until_error(fl.read_lines(put("a", "one\ntwo".encode("utf-16") + b"\x00\xd8\n\x00")))
    assert lines == ["one"]
    assert "line 2: it is not valid utf-16-le" in str(error)


def test_an_encoding_with_several_bytes_to_a_character_is_read(put):
    assert list(fl.read_jsonl(put("a", '"表"\n'.encode("shift_jis")), encoding="shift_jis")) == ["表"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "not valid JSON"),
        ('{"a": 1}{"a": 2}', "Extra data"),
        ('{"a": 1,}', "comma"),
        ("3 null", "Extra data"),
        ("{'a': 1}", "Python's notation"),
        ("// note", "a comment"),
        ("{", "use read_json"),
        ("[" * 257 + "]" * 257, "nested more than 256"),
        ('{"a":' * 50_000, "nested more than 256"),
        ("9" * 5000, "digits|out of range"),
        (f'"{"x" * 400_000}"', "max_record_bytes=300,000"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_json_line_is_named_and_can_be_skipped(put, line, message):
    path = put("a.jsonl", f"1\n\n{line}\n2\n")
    with pytest.raises(fl.DataError, match=rf"(?s)a\.jsonl, line 3: .*({message})"):
        list(fl.read_jsonl(path, max_record_bytes=300_000))
    assert list(fl.read_jsonl(path, max_record_bytes=300_000, on_error="skip")) == [1, 2]


def test_json_at_the_limit_of_nesting_is_read(put):
    text = "[" * 256 + "1" + "]" * 256
    assert list(fl.read_jsonl(put("a", text))) == [json.loads(text)]


def test_the_limit_counts_the_record_without_its_line_end(put):
    assert list(fl.read_lines(put("a", "1234\r\n12345\r\n1"), max_record_bytes=4, on_error="skip")) == ["1234", "1"]


@pytest.mark.parametrize(("text", "expected"), [(" [ ] ", []), ('{"a": [1]}', [{"a": [1]}]), ("12", [12])])
def test_a_json_document_that_is_no_array_is_one_record(put, text, expected):
    assert list(fl.read_json(put("a", text))) == expected


@pytest.mark.parametrize(
    ("text", "before", "message"),
    [
        ("", [], "line 1: the file ends before"),
        ("[1,\n23", [1], "line 2: the file ends before"),
        ("[1,\n2,]", [1, 2], "line 2: not valid JSON (a comma before"),
        ('{"a": 1}\n{"a": 2}', [], "use read_jsonl"),
        ("[1]\n[2]", [1], "use read_jsonl"),
        ("[" * 100_000, [], "nested more than 256"),
    ],
    ids=["empty", "cut", "comma", "objects", "arrays", "deep"],
)
def test_a_bad_json_document_gives_its_sound_elements_and_then_says_why(put, text, before, message):
    items, error = read_until_error(fl.read_json(put("a", text)))
    assert items == before
    assert message in str(error)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.lists(_JSON, max_size=4), st.integers(0, 40), st.booleans())
def test_array_elements_are_whole_wherever_a_block_ends(tmp_path_factory, values, room, escaped):
    values = ["x" * (65_536 - 5 - room), *values]
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_bytes(json.dumps(values, ensure_ascii=escaped).encode())
    assert list(fl.read_json(path)) == values
