import pyarrow
import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.io.sample_files import by_rank, parquet_bytes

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
