import gzip
import random

import pyarrow as pa
import pyarrow.feather
import pytest

import feedline as fl
from feedline.testing import check_pipe

both_ways = pytest.mark.parametrize("indexed", [False, True], ids=["streamed", "indexed"])

ROWS = [
    {"n": n, "text": "é" * (n % 5), "ids": list(range(n % 3)), "meta": {"tags": ["a"] * (n % 2)}} for n in range(25)
]


def arrow_bytes(table, kind, rows=4, **options):
    sink = pa.BufferOutputStream()
    new = pa.ipc.new_file if kind == "file" else pa.ipc.new_stream
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue().to_pybytes()


@both_ways
def test_a_saved_dataset_is_read_without_what_map_left_in_its_folder(tmp_path, indexed):
    import datasets

    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path, num_shards={"train": 3})
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"more": 1})
    assert list((tmp_path / "train").glob("cache-*.arrow"))
    assert list(fl.read_arrow(tmp_path / "train", indexed=indexed)) == ROWS
    with pytest.warns(UserWarning, match="left by Dataset.map"):
        fl.read_arrow(tmp_path / "train" / "*.arrow", indexed=indexed)
    with pytest.raises(ValueError, match="holds the splits train"):
        fl.read_arrow(tmp_path, indexed=indexed)
    (tmp_path / "train" / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(FileNotFoundError, match=r"00001-of-00003.arrow is missing"):
        fl.read_arrow(tmp_path / "train", indexed=indexed)


@both_ways
@pytest.mark.parametrize("kind", ["file", "stream"])
@pytest.mark.parametrize("options", [{}, {"compression": "lz4"}, {"compression": "zstd"}, {"use_legacy_format": True}])
@pytest.mark.parametrize("dictionary", [False, True])
def test_rows_are_those_that_pyarrow_wrote(put, indexed, kind, options, dictionary):
    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(1, "text", table["text"].dictionary_encode()) if dictionary else table
    path = put("a", arrow_bytes(table, kind, **options))
    assert list(fl.read_arrow(path, indexed=indexed)) == ROWS
    assert list(fl.read_arrow(path, indexed=indexed, columns=["text", "n"]))[7] == {"text": "éé", "n": 7}


@both_ways
@pytest.mark.parametrize("deltas", [False, True])
def test_a_dictionary_may_grow_or_be_replaced(put, indexed, deltas):
    words = [["a"], ["a", "b"], ["c"], ["c", "a"]]
    table = pa.table({"word": pa.chunked_array([pa.array(part).dictionary_encode() for part in words])})
    path = put("a", arrow_bytes(table, "stream", emit_dictionary_deltas=deltas))
    assert "".join(row["word"] for row in fl.read_arrow(path, indexed=indexed)) == "aabcca"


@both_ways
def test_lanes_share_a_file_and_resume(put, indexed):
    path = put("a", arrow_bytes(pa.Table.from_pylist(ROWS), "stream"))
    assert check_pipe(fl.read_arrow(path, indexed=indexed), workers=0, lanes=3, cuts=5) == ROWS


def test_a_gzipped_file_is_streamed(put):
    assert list(fl.read_arrow(put("a", gzip.compress(arrow_bytes(pa.Table.from_pylist(ROWS), "file"))))) == ROWS


@both_ways
@pytest.mark.parametrize("kind", ["file", "stream"])
def test_a_cut_file_is_an_error_wherever_it_is_cut(put, indexed, kind):
    sound = arrow_bytes(pa.table({"n": [1, 2]}), kind, rows=1)
    for size in range(0, len(sound), 4):
        with pytest.raises(fl.DataError, match=r"cut.arrow"):
            list(fl.read_arrow(put("cut.arrow", sound[:size]), indexed=indexed))


@both_ways
def test_an_unknown_column_and_another_format_are_named(put, indexed):
    with pytest.raises(fl.DataError, match=r"no column 'x'.*\nIts columns are 'n'"):
        list(fl.read_arrow(put("a", arrow_bytes(pa.table({"n": [1]}), "file")), columns=["x"], indexed=indexed))
    with pytest.raises(fl.DataError, match="is not an Arrow file"):
        list(fl.read_arrow(put("b", '{"text": "a line of JSON"}\n'), indexed=indexed))


@both_ways
def test_a_batch_that_claims_to_unpack_to_terabytes_is_refused(put, indexed):
    sound = arrow_bytes(pa.table({"n": [0] * 1000}), "stream", rows=1000, compression="zstd")
    path = put("a", sound.replace((8000).to_bytes(8, "little"), (1 << 42).to_bytes(8, "little")))
    with pytest.raises(fl.DataError, match=r"batch 0: .*max_record_bytes"):
        list(fl.read_arrow(path, indexed=indexed))


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("kind", ["file", "stream"])
@pytest.mark.parametrize("columns", [["n", "text", "ids"], ["text", "meta"]])
def test_a_damaged_file_gives_what_pyarrow_reads_or_an_error(put, indexed, kind, columns):
    sound, rng = arrow_bytes(pa.Table.from_pylist(ROWS[:8]).select(columns), kind), random.Random(0)
    for _ in range(400):
        at = rng.randrange(len(sound))
        content = sound[:at] + bytes([sound[at] ^ 1 << rng.randrange(8)]) + sound[at + 1 :]
        try:
            found = list(fl.read_arrow(put("bad.arrow", content), indexed=indexed))
        except fl.DataError as error:
            assert "bad.arrow" in str(error)
            continue
        if found != [{name: row[name] for name in columns} for row in ROWS[:8]]:
            assert found == (pa.ipc.open_file if kind == "file" else pa.ipc.open_stream)(content).read_all().to_pylist()


@both_ways
def test_the_arrays_of_datasets_come_as_it_gives_them(tmp_path, indexed):
    import datasets

    rows = [{"fixed": [[n, 1], [2, 3]], "any length": [[n]] * (1 + n % 3)} for n in range(7)]
    shapes = {"fixed": (2, 2), "any length": (None, 1)}
    features = datasets.Features({name: datasets.Array2D(shape, "int32") for name, shape in shapes.items()})
    (dataset := datasets.Dataset.from_list(rows, features)).save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert list(fl.read_arrow(tmp_path / "saved", indexed=indexed)) == rows
    assert list(fl.read_parquet(tmp_path / "a.parquet", indexed=indexed)) == rows


@both_ways
def test_only_a_stream_without_markers_may_end_in_four_zeros(tmp_path, indexed):
    table, path = pa.Table.from_pylist(ROWS), tmp_path / "a.arrow"
    path.write_bytes(arrow_bytes(table, "stream", use_legacy_format=True))
    assert list(fl.read_arrow(path, indexed=indexed)) == ROWS
    path.write_bytes(arrow_bytes(table[:8], "stream")[:-8] + bytes(4))
    with pytest.raises(fl.DataError, match="damaged message"):
        list(fl.read_arrow(path, indexed=indexed))
