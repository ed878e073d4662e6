import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.io.sample_files import by_rank, parquet_bytes, read_until_error

ROWS = [{"n": n, "text": f"<row {n}>", "nested": {"tags": [n, None]}} for n in range(10)]


@pytest.fixture
def path(put):
    return put("a.parquet", parquet_bytes(ROWS, row_group_size=4))


def test_rows_columns_and_row_groups_can_be_chosen(path):
    assert list(fl.read_parquet(path)) == ROWS
    assert list(fl.read_parquet(path, columns=["n"], row_groups=[2, 0])) == [{"n": n} for n in (8, 9, 0, 1, 2, 3)]


def test_batches_are_arrow_batches_and_resume(path):
    assert all(isinstance(batch, pyarrow.RecordBatch) for batch in fl.read_parquet(path, batch_size=3))
    pipe = fl.read_parquet(path, batch_size=3).map(lambda batch: batch["n"].to_pylist())
    assert check_pipe(pipe, workers=0, lanes=2) == [[0, 1, 2], [3], [4, 5, 6], [7], [8, 9]]


def test_lanes_divide_batches_by_row(put):
    path = put("big.parquet", parquet_bytes([{"n": n, "x": f"{n:0400}"} for n in range(3001)], compression="none"))
    parts = by_rank(fl.read_parquet(path, batch_size=700).map(lambda batch: batch["n"].to_pylist()).flatmap(), 3)
    assert parts == [list(range(1000)), list(range(1000, 2000)), list(range(2000, 3001))]


def test_an_unknown_column_is_an_error_that_lists_the_others(path):
    with pytest.raises(fl.DataError, match=r"no column 'label'\.\nIts columns are 'n', 'text', 'nested'"):
        list(fl.read_parquet(path, columns=["n", "label"]))


def test_columns_of_the_same_name_are_not_merged(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table([[1], [2]], names=["a", "a"]), tmp_path / "a.parquet")
    with pytest.raises(fl.DataError, match="two columns named 'a'"):
        list(fl.read_parquet(tmp_path / "a.parquet"))


def test_a_cut_file_is_an_error(put):
    with pytest.raises(fl.DataError, match=r"a\.parquet is cut, damaged or not Parquet"):
        list(fl.read_parquet(put("a.parquet", parquet_bytes(ROWS)[:-9])))


def test_a_damaged_row_group_is_skipped_alone(put):
    content = parquet_bytes(ROWS, row_group_size=4, compression="none", write_page_checksum=True)
    path = put("a.parquet", content.replace(b"<row 5>", b"<row ?>"))
    with pytest.raises(fl.DataError, match="row group 1: it is damaged"):
        list(fl.read_parquet(path))
    pipe = fl.read_parquet(path, on_error="skip")
    assert [row["n"] for row in check_pipe(pipe, workers=0)] == [0, 1, 2, 3, 8, 9]


def test_a_row_over_the_limit_is_skipped_alone(put):
    path = put("a.parquet", parquet_bytes([{"x": "a"}, {"x": "b" * 2000}, {"x": "c"}]))
    assert list(fl.read_parquet(path, max_record_bytes=1000, on_error="skip")) == [{"x": "a"}, {"x": "c"}]


@pytest.fixture
def partitioned(tmp_path):
    table = pyarrow.table({"x": range(5), "label": [1, 2, 1, 10, 2], "lang": ["a/b", "en", "7", "en", "en"]})
    pyarrow.parquet.write_to_dataset(table, tmp_path / "run=3", partition_cols=["label", "lang"])
    return tmp_path / "run=3"


@pytest.mark.parametrize(
    "naming", [Path, lambda folder: folder / "**" / "*.parquet", lambda folder: folder.rglob("*.parquet")]
)
def test_partitioned_folders_give_what_pyarrow_reads(partitioned, naming):
    expected = pyarrow.parquet.read_table(partitioned)
    assert list(fl.read_parquet(naming(partitioned))) == expected.to_pylist()
    assert pyarrow.Table.from_batches(fl.read_parquet(naming(partitioned), batch_size=2)) == expected


@pytest.mark.parametrize("columns", [["label"], ["lang", "x"]])
def test_columns_in_folder_names_can_be_chosen(partitioned, columns):
    rows = list(fl.read_parquet(partitioned, columns=columns))
    assert rows == pyarrow.parquet.read_table(partitioned, columns=columns).to_pylist()
    assert list(rows[0]) == columns


def test_a_folder_that_was_named_is_no_column_and_a_null_partition_is_none(partitioned, put):
    assert list(fl.read_parquet(partitioned / "label=10")) == [{"x": 3, "lang": "en"}]
    put("run=3/label=10/lang=__HIVE_DEFAULT_PARTITION__/a.parquet", parquet_bytes([{"x": 5}]))
    put("run=3/label=10/_temporary/0/a.parquet", parquet_bytes([{"x": 5}]))
    for pattern in (partitioned / "label=10", partitioned / "label=10/**/*.parquet"):
        assert list(fl.read_parquet(pattern)) == [{"x": 5, "lang": None}, {"x": 3, "lang": "en"}]


def write(tmp_path, columns, **options):
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", **options)
    return tmp_path / "a.parquet"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (pyarrow.array([0, 2**58, 1], pyarrow.timestamp("us")), "year 1 to 9999"),
        (pyarrow.array([0, 2**30, 1], pyarrow.date32()), "year 1 to 9999"),
        (pyarrow.array([b"a", b"\xff", b"c"]).view(pyarrow.string()), "utf-8"),
    ],
)
def test_a_value_that_python_cannot_hold_costs_its_row_alone(tmp_path, values, cause):
    path = write(tmp_path, {"n": range(3), "x": values})
    with pytest.raises(fl.DataError, match=f"row 2: .* column 'x' .*{cause}"):
        list(fl.read_parquet(path))
    assert [row["n"] for row in fl.read_parquet(path, on_error="skip")] == [0, 2]


def run_alone(program, folder):
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_nanoseconds_without_pandas_are_named(tmp_path):
    write(tmp_path, {"x": pyarrow.array([1000, 1001], pyarrow.timestamp("ns"))})
    program = """
import sys, feedline as fl
class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
print(len(list(fl.read_parquet("a.parquet", on_error=print))))
"""
    assert re.search(r"row 2: .*nanoseconds, which need pandas.*\n1\n", run_alone(program, tmp_path), re.DOTALL)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 2, 1)])
def test_tensors_keep_their_shape_wherever_they_are(tmp_path, axes):
    arrays = np.arange(48).reshape(2, 2, 3, 4).transpose(axes)
    tensors = pyarrow.FixedShapeTensorArray.from_numpy_ndarray(arrays)
    inside = pyarrow.StructArray.from_arrays([pyarrow.ListArray.from_arrays([0, 1, 2], tensors)], ["all"])
    rows = list(fl.read_parquet(write(tmp_path, {"x": tensors, "inside": inside})))
    assert rows == [{"x": array, "inside": {"all": [array]}} for array in arrays.tolist()]


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_an_encrypted_file_is_called_so(tmp_path, plaintext_footer):
    from pyarrow.parquet import encryption

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return key.hex()

    config = encryption.EncryptionConfiguration("k", column_keys={"k": ["x"]}, plaintext_footer=plaintext_footer)
    keys = encryption.CryptoFactory(lambda _: Keys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), config
    )
    path = write(tmp_path, {"n": [1], "x": ["secret"]}, encryption_properties=keys)
    with pytest.raises(fl.DataError, match="is encrypted"):
        list(fl.read_parquet(path))


def repeated(values, indices):
    return pyarrow.DictionaryArray.from_arrays(indices, values)


LARGE = "x" * 2**20
REPEATS = {
    "three values": lambda: repeated([letter * 100_000 for letter in "abc"], [n % 3 for n in range(1100)]),
    "after many short ones": lambda: repeated([*map(str, range(2000)), LARGE], [*range(2000), *[2000] * 150]),
    "after a null": lambda: repeated([LARGE], [None, *[0] * 150]),
    "in lists": lambda: pyarrow.ListArray.from_arrays(range(0, 151, 3), repeated([LARGE], [0] * 150)),
    "runs of numbers": lambda: pyarrow.ListArray.from_arrays(range(0, 10**7 + 1, 10**5), np.zeros(10**7, np.int64)),
}


@pytest.mark.parametrize("kind", REPEATS)
def test_values_that_are_stored_once_are_decoded_a_few_at_a_time(tmp_path, kind):
    column = REPEATS[kind]()
    path = write(tmp_path, {"x": column}, store_schema=False, dictionary_pagesize_limit=1 << 24)
    before = pyarrow.total_allocated_bytes()
    sizes = [pyarrow.total_allocated_bytes() - before for _ in fl.read_parquet(path)]
    assert len(sizes) == len(column)
    assert max(sizes) < 40 << 20


def test_a_batch_that_decodes_past_the_limit_is_refused(tmp_path):
    path = write(tmp_path, {"x": repeated(["a", LARGE], [0] * 50 + [1] * 5000)}, store_schema=False)
    batches, error = read_until_error(fl.read_parquet(path, batch_size=25, max_record_bytes=20 << 20))
    assert [batch.num_rows for batch in batches] == [25, 25]
    assert "Lower batch_size" in str(error)


@pytest.mark.parametrize("indexed", [False, True])
def test_partitioned_arrow_files_get_their_columns_too(tmp_path, indexed):
    import pyarrow.dataset

    table = pyarrow.table({"x": [5, 6], "y": [0, 1]})
    pyarrow.dataset.write_dataset(table, tmp_path, format="feather", partitioning=["y"], partitioning_flavor="hive")
    assert list(fl.read_arrow(tmp_path, indexed=indexed)) == table.to_pylist()
    assert list(fl.read_arrow(tmp_path, indexed=indexed, columns=["y"])) == [{"y": 0}, {"y": 1}]


def test_a_reader_of_text_says_that_it_leaves_partitions_out(put, caplog):
    folder = Path(put("table/label=3/part-0.json", '{"x": 1}')).parents[1]
    assert list(fl.read_jsonl(folder)) == [{"x": 1}]
    assert "like partitions, by label" in caplog.text


def test_a_row_that_repeats_a_value_past_the_limit_is_refused_before_it_is_decoded(tmp_path):
    def read(indices):
        column = pyarrow.ListArray.from_arrays([0, len(indices)], repeated(["a", "b" * 2**22], indices))
        return list(fl.read_parquet(write(tmp_path, {"x": column}, store_schema=False)))

    assert read([1] + [0] * 999) == [{"x": ["b" * 2**22] + ["a"] * 999}]
    with pytest.raises(fl.DataError, match="row group 0: the record is larger than max_record_bytes"):
        read([1] * 1000)


def test_a_row_of_more_values_than_python_could_hold_costs_only_itself(tmp_path):
    table = pyarrow.table({"x": pyarrow.ListArray.from_arrays([0, 1, 2**30, 2**30 + 2], pyarrow.nulls(2**30 + 2))})
    with pyarrow.ipc.new_stream(tmp_path / "a", table.schema) as writer:
        writer.write_table(table)
    assert list(fl.read_arrow(tmp_path / "a", on_error="skip")) == [{"x": [None]}, {"x": [None, None]}]
