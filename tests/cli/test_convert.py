import os
import zipfile
from pathlib import Path

import pytest

import feedline as fl

ROWS = [{"n": n, "text": "é" * n, "tags": [n]} for n in range(5)]


@pytest.mark.parametrize("through", ["tar", "tar.gz", "parquet", "jsonl.gz"])
def test_rows_survive_a_trip_through_each_format(cli, through):
    fl.write_shards(ROWS, "in.jsonl")
    assert cli("convert", "in.jsonl", f"mid/{{:02d}}.{through}", "--max-items", 2, "--json").json == {
        "records": 5,
        "skipped": 0,
        "files": [f"mid/0{n}.{through}" for n in range(3)],
    }
    assert cli("convert", "mid", "out.jsonl").out == "Wrote 5 records to 1 file: out.jsonl.\n"
    assert list(fl.read_jsonl("out.jsonl")) == ROWS


def test_samples_survive_a_trip_through_parquet(cli):
    samples = [{"__key__": "a/cat", "jpg": b"\xff\0", "cls": b"1"}, {"__key__": "dog", "jpg": b"\xfe"}]
    fl.write_shards(samples, "in.tar")
    assert cli("convert", "in.tar", "mid.parquet").status == cli("convert", "mid.parquet", "out.tar").status == 0
    assert list(fl.read_webdataset("out.tar")) == [sample | {"__url__": "out.tar"} for sample in samples]


def test_loose_files_and_zip_members_become_samples(cli):
    members = {"cats/1.cls": b"0", "cats/1.jpg": b"\0a", "cows/2.jpg": b"\0b"}
    with zipfile.ZipFile("in.zip", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
        archive.extractall("loose")
    cli("convert", "in.zip", "zip.tar")
    cli("convert", "loose", "loose.tar", "--format", "bytes")
    for name in ("zip.tar", "loose.tar"):
        assert dict(fl.read_tar(name)) == {f"{name}/{member}": data for member, data in members.items()}


def test_shards_keep_within_a_size(cli):
    Path("in.txt").write_text(("x" * 97 + "\n") * 25)
    files = cli("convert", "in.txt", "{}.jsonl", "--max-bytes", "1kB", "--json").json["files"]
    assert list(map(os.path.getsize, files)) == [1000, 1000, 500]


def test_nothing_is_overwritten_unasked_and_an_input_never(cli):
    fl.write_shards([1], "part-7.jsonl")
    fl.write_shards([2], "other.jsonl")
    assert "is an input" in cli("convert", "part-7.jsonl", "./part-{}.jsonl", "--overwrite").error
    assert "--overwrite" in cli("convert", "part-7.jsonl", "other.jsonl").error
    assert list(fl.read_jsonl("*.jsonl")) == [2, 1]
    assert cli("convert", "part-7.jsonl", "other.jsonl", "--overwrite").status == 0
    assert list(fl.read_jsonl("*.jsonl")) == [1, 1]


def test_a_damaged_record_stops_it_unless_errors_are_skipped(cli):
    Path("in.jsonl").write_text("1\n{\n2\n")
    assert "line 2" in cli("convert", "in.jsonl", "out.jsonl").error
    assert not Path("out.jsonl").exists()
    assert "Skipped 1 error." in cli("convert", "in.jsonl", "out.jsonl", "--skip-errors").out
    assert list(fl.read_jsonl("out.jsonl")) == [1, 2]


def test_bytes_are_refused_for_json_lines(cli):
    fl.write_shards([{"jpg": b"\xff"}], "in.tar")
    assert "JSON cannot hold bytes" in cli("convert", "in.tar", "out.jsonl").error


@pytest.mark.parametrize("lanes", [[], ["--lanes", "2"]], ids=["one stream", "lanes"])
def test_a_corpus_is_tokenized_and_a_job_that_stopped_goes_on(cli, lanes):
    from tokenizers import Tokenizer, models

    Tokenizer(models.BPE({"a": 0, "b": 1, "<end>": 2}, merges=[])).save("tokenizer.json")
    fl.write_shards([{"body": "a" * n + "b"} for n in range(8)], "in.jsonl")
    output = "out/{lane}-{}.bin" if lanes else "out/{}.bin"
    flags = "--tokenizer tokenizer.json --field body --end-token 2 --workers 0 --max-items 2 --resume".split()  # noqa: SIM905
    (blocked := Path(output.format(1, lane=1))).mkdir(parents=True)
    assert cli("convert", "in.jsonl", output, *flags, *lanes, "--overwrite").status == 2
    first = (written := Path(output.format(0, lane=0))).stat().st_ino
    blocked.rmdir()
    assert "Wrote 8 records to 4 files" in cli("convert", "in.jsonl", output, *flags, *lanes).out
    assert sorted(map(list, fl.read_tokens("out")), key=len) == [[0] * n + [1, 2] for n in range(8)]
    assert written.stat().st_ino == first


def test_a_megatron_pair_is_read_as_its_documents(cli):
    fl.write_shards([[1, 2], [3]], "in/a.bin")
    assert cli("convert", "in", "out.jsonl").status == 0
    assert list(fl.read_jsonl("out.jsonl")) == [[1, 2], [3]]
    assert "(tokens)" in cli("peek", "in/a.idx").out
    os.truncate("in/a.bin", 4)
    assert "does not match" in cli("check", "in").out
