import gzip
import json
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import feedline as fl

ROWS = [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]


@pytest.mark.parametrize(
    ("name", "content", "format", "records"),
    [
        ("a.jsonl", b'{"a": 1}\n{"a": NaN}\n', "jsonl", [{"a": 1}, {"a": "nan"}]),
        ("no-extension", gzip.compress(b'{"a": 1}\n{"a": 2}\n'), "jsonl", [{"a": 1}, {"a": 2}]),
        ("a.json", b"[1, [2]]", "json", [1, [2]]),
        ("a.csv", b"a;b\r\n007;x\r\n", "csv", [{"a": "007", "b": "x"}]),
        ("a.txt", b"one\ntwo", "lines", ["one", "two"]),
        ("a.bin", bytes(9), "bytes", [["a.bin", {"bytes": 9}]]),
        ("empty.jsonl", b"", "jsonl", []),
    ],
)
def test_it_finds_the_format_and_gives_the_records(cli, name, content, format, records):
    Path(name).write_bytes(content)
    result = cli("peek", name, "--json").json
    assert (result["read"], result["records"]) == ([{"path": name, "format": format}], records)
    assert cli("peek", name).out.startswith(f"{name} ({format})\n")


def test_it_reads_parquet_and_zip(cli):
    fl.write_shards(ROWS, "a.parquet")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("cat.txt", "meow")
    assert cli("peek", "a.parquet", "--json").json["records"] == ROWS
    assert cli("peek", "a.zip", "--json").json["records"] == [["a.zip/cat.txt", {"bytes": 4, "text": "meow"}]]


def test_a_sample_is_shown_field_by_field(cli):
    samples = [{"__key__": "cat", "cls": 3, "png": np.zeros((4, 6, 3), np.uint8)}, {"__key__": "dog", "cls": 4}]
    fl.write_shards(samples, "a.tar")
    assert cli("peek", "a.tar", "--decode").out == (
        "a.tar (webdataset)\n\n"
        "field    type\n__key__  str\n__url__  str\ncls      int\npng      uint8 array (not in all)\n\n"
        "record 0\n  __key__  'cat'\n  __url__  'a.tar'\n  cls      3\n  png      <uint8 [4, 6, 3]>\n\n"
        "record 1\n  __key__  'dog'\n  __url__  'a.tar'\n  cls      4\n"
    )


def test_it_goes_on_to_the_next_file_and_no_further_than_it_must(cli):
    fl.write_shards(range(4), "{}.jsonl", max_items=2)
    Path("2.jsonl").write_text("{")
    assert cli("peek", "*.jsonl", "-n", 3, "--json").json["records"] == [0, 1, 2]
    assert "2.jsonl" in cli("peek", "*.jsonl").error


def test_data_cannot_steer_the_terminal(cli):
    Path("a.jsonl").write_text('{"\\u001b[2J": "\\u001b[2J\\ud800"}\n')
    assert cli("peek", "a.jsonl").out.replace("\n", "").isprintable()


def test_reading_options_reach_the_reader(cli):
    Path("a.dat").write_bytes('title\n"é\t1\n'.encode("cp1252"))
    options = "--delimiter", r"\t", "--encoding", "cp1252", "--skip-rows", 1, "--no-header", "--quoting", "none"
    assert cli("peek", "a.dat", "--json", *options).json["records"] == [['"é', "1"]]


def test_an_error_advises_a_flag_that_works(cli):
    Path("a.jsonl").write_text("{\n1\n")
    Path("b.jsonl").write_text("[\n1\n]")
    assert "--skip-errors" in cli("peek", "a.jsonl").error
    assert json.loads(cli("peek", "a.jsonl", "--skip-errors", "--json").out)["records"] == [1]
    assert "use --format json." in cli("peek", "b.jsonl").error
    assert cli("peek", "b.jsonl", "--format", "json", "--json").json["records"] == [1]


def test_it_reads_a_url_and_keeps_its_secret(cli, tmp_path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    fl.write_shards(ROWS, "a.jsonl.gz")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            outcome = cli("peek", f"http://127.0.0.1:{server.server_port}/a.jsonl.gz?token=secret", "--json")
        finally:
            server.shutdown()
    assert outcome.json["records"] == ROWS
    assert "secret" not in outcome.out
