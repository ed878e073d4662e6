import io
import math
import os
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import feedline as fl

READERS = {"tar": lambda paths: fl.read_webdataset(paths).decode(), "jsonl": fl.read_jsonl, "parquet": fl.read_parquet}


@pytest.mark.parametrize("extension", ["tar", "tar.gz", "tar.xz", "jsonl", "jsonl.zst", "JSONL.BZ2", "parquet"])
def test_shards_are_cut_at_max_items_and_read_back(tmp_path, extension):
    pipe = fl.items(range(5)).map(lambda n: {"cls": n, "txt": "é" * n})
    paths = fl.write_shards(pipe, tmp_path / f"new/{{:02d}}.{extension}", max_items=2)
    assert paths == list(fl.files(tmp_path)) == [f"{tmp_path}/new/0{n}.{extension}" for n in range(3)]
    read = READERS[extension.lower().partition(".")[0]]
    assert [[(row["cls"], row["txt"]) for row in read(path)] for path in paths] == [
        [(0, ""), (1, "é")],
        [(2, "éé"), (3, "ééé")],
        [(4, "éééé")],
    ]


@pytest.mark.parametrize(("extension", "counts"), [("tar", [2, 1, 1, 1]), ("jsonl", [3, 1, 1])])
def test_only_an_item_that_is_too_large_alone_takes_a_shard_past_max_bytes(tmp_path, extension, counts):
    items = [{"txt": "x" * size} for size in (1000, 1000, 1000, 9000, 1000)]
    paths = fl.write_shards(items, tmp_path / f"{{}}.{extension}", max_bytes=4500)
    assert [len(list(READERS[extension](path))) for path in paths] == counts
    assert [os.path.getsize(path) > 4500 for path in paths[-3:]] == [False, True, False]


def test_webdataset_reads_what_is_written_and_the_other_way_round(tmp_path):
    import webdataset

    image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    sample = {"__key__": "d/" + "é" * 99, "png": image, "cls": np.int64(3), "json": {"a": [1]}, "npy": image[0]}
    sample |= {"npz": {"file": image}, "txt": "hi"}
    (ours,) = fl.write_shards([sample], tmp_path / "ours.tar")
    with webdataset.TarWriter(theirs := str(tmp_path / "theirs.tar"), format="PAX_FORMAT") as writer:
        writer.write(sample | {"cls": 3, "npz": {"x": image}})

    (found,) = webdataset.WebDataset([ours], shardshuffle=False).decode("rgb8")
    np.testing.assert_equal({name: found[name] for name in sample}, sample)
    np.testing.assert_equal(list(READERS["tar"](theirs)), [sample | {"npz": {"x": image}, "__url__": theirs}])


def test_the_same_samples_give_the_same_bytes_as_in_the_first_release(tmp_path, samples):
    (path,) = fl.write_shards([{"txt": "a"}, {"__key__": "b", "cls": 1}], tmp_path / "a.tar")
    assert (tmp_path / "a.tar").read_bytes() == (samples / "shard-1.tar").read_bytes()
    assert [sample["__key__"] for sample in fl.read_webdataset(path)] == ["000000000", "b"]


def test_json_lines_keep_nan_large_integers_and_arrays(tmp_path):
    (row,) = fl.read_jsonl(fl.write_shards([[math.nan, 2**70, np.eye(2), "\ud800"]], tmp_path / "a.jsonl"))
    assert (math.isnan(row[0]), row[1:]) == (True, [2**70, [[1, 0], [0, 1]], "\ud800"])


def test_pyarrow_reads_every_column_that_any_row_has(tmp_path):
    rows = [{"n": 1}, {"n": 2.5, "grid": np.eye(2, dtype=np.uint8), "raw": b"\xff"}]
    table = pyarrow.parquet.read_table(*fl.write_shards(rows, tmp_path / "a.parquet"))
    assert table.to_pydict() == {"n": [1.0, 2.5], "grid": [None, [[1, 0], [0, 1]]], "raw": [None, b"\xff"]}
    assert table.schema.field("grid").type.value_type.value_type == pyarrow.uint8()


@pytest.mark.parametrize("late", [{"n": 1, "x": 2.5}, {"n": 1.5}])
def test_a_column_that_changes_after_the_first_row_group_needs_a_schema(tmp_path, monkeypatch, late):
    monkeypatch.setattr("feedline.io.writing.encoders._GROUP_ROWS", 2)
    rows = [{"n": 1}, {"n": 1}, late]
    with pytest.raises(ValueError, match="schema="):
        fl.write_shards(rows, tmp_path / "a.parquet")
    schema = pyarrow.schema({"n": pyarrow.float64(), "x": pyarrow.float64()})
    assert list(fl.read_parquet(fl.write_shards(rows, tmp_path / "a.parquet", schema=schema)))[2] == {"x": None} | late


@pytest.mark.parametrize("extension", ["tar", "jsonl.gz", "parquet"])
def test_a_failure_leaves_the_whole_shards_and_no_part_of_another(tmp_path, extension):
    with pytest.raises(ZeroDivisionError):
        fl.write_shards(({"cls": 1 // (3 - n)} for n in range(5)), tmp_path / f"{{}}.{extension}", max_items=2)
    assert os.listdir(tmp_path) == [f"0.{extension}"]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"__key__": "../up", "txt": ""}], "outside its folder"),
        ([{"__key__": "/etc/a", "txt": ""}], "outside its folder"),
        ([{"__key__": "a.b", "txt": ""}], "would not be read back"),
        ([{"__key__": "a", "txt": ""}, {"__key__": "a", "cls": 1}], "read as one"),
        ([{"__key__": "a"}], "no field"),
        ([{"label": 0.5}], "label.json"),
        (["text"], "dicts by extension"),
    ],
)
def test_a_sample_that_would_not_come_back_as_it_is_is_refused(tmp_path, samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.write_shards(samples, tmp_path / "a.tar")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("pattern", ["a.tar", "{}.csv", "{name}.tar", "http://127.0.0.1/{}.tar"])
def test_a_bad_pattern_is_refused_before_anything_is_read(pattern):
    with pytest.raises(ValueError, match=r"\n"):
        fl.write_shards((1 / 0 for _ in "a"), pattern, max_items=2)


def test_shards_left_from_a_longer_run_are_pointed_out(tmp_path, caplog):
    fl.write_shards(range(3), tmp_path / "{}.jsonl", max_items=1)
    fl.write_shards(range(2), tmp_path / "{}.jsonl", max_items=1)
    assert "2.jsonl is left from an earlier run" in caplog.text


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(tmp_path, monkeypatch, terminal):
    monkeypatch.setattr(sys, "stderr", type("Stream", (io.StringIO,), {"isatty": lambda self: terminal})())
    fl.read_jsonl(fl.write_shards(range(7), tmp_path / "a.jsonl"), indexed=True)
    assert [text in sys.stderr.getvalue() for text in ("Writing", "7/7", "Indexing")] == [terminal] * 3


@pytest.mark.parametrize(
    "read",
    [
        fl.read_jsonl,
        lambda folder: fl.read_jsonl(folder, indexed=True),
        lambda folder: fl.Loader(fl.read_jsonl(folder)),
    ],
    ids=["streamed", "indexed", "loader"],
)
def test_resharding_over_the_files_being_read_is_refused(tmp_path, read):
    fl.write_shards(range(30), tmp_path / "{:02d}.jsonl", max_items=10)
    with pytest.raises(ValueError, match=r"00\.jsonl is an input"):
        fl.write_shards(read(tmp_path), f"{tmp_path}/./{{:02d}}.jsonl", max_items=4)
    assert list(fl.read_jsonl(tmp_path)) == list(range(30))
    assert len(fl.write_shards(read(tmp_path), tmp_path / "new-{:02d}.jsonl", max_items=15)) == 2


@pytest.mark.parametrize(
    ("kind", "fits", "loses"),
    [
        (pyarrow.int64(), 1.0, 1.5),
        (pyarrow.list_(pyarrow.int32()), [1, 2.0], [1, 2.5]),
        (pyarrow.struct([("a", pyarrow.int64())]), {"a": 1}, {"a": 1, "b": 2}),
        (pyarrow.list_(pyarrow.struct([("a", pyarrow.int64())])), [{"a": 1}], [{"a": 0.5}]),
    ],
)
def test_a_schema_that_would_lose_part_of_a_value_is_an_error(tmp_path, kind, fits, loses):
    schema = pyarrow.schema([("x", kind)])
    paths = fl.write_shards([{"x": fits}, {"x": None}], tmp_path / "a.parquet", schema=schema)
    assert list(fl.read_parquet(paths)) == [{"x": fits}, {"x": None}]
    with pytest.raises(ValueError, match="column 'x'"):
        fl.write_shards([{"x": fits}, {"x": None}, {"x": loses}], tmp_path / "b.parquet", schema=schema)


def test_a_class_with_a_fraction_is_not_rounded(tmp_path):
    with pytest.raises(TypeError):
        fl.write_shards([{"cls": np.array(1.5)}], tmp_path / "a.tar")
