import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.io.indexing import lookup
from feedline.io.tables import parquet
from feedline.testing import check_pipe


def number(row):
    return row["n"]


@pytest.fixture
def rows(tmp_path):
    """Reads the numbers up to `count` from two files, in row groups of ten."""

    def read(count=200, **options):
        for name, part in enumerate((range(count // 20 * 10), range(count // 20 * 10, count))):
            pq.write_table(pa.table({"n": pa.array(part, "int64")}), tmp_path / f"{name}.parquet", row_group_size=10)
        return fl.read_parquet(tmp_path, indexed=True, **options).map(number)

    return read


@pytest.fixture
def loads(monkeypatch):
    seen, block = [], parquet._RowGroups.block
    monkeypatch.setattr(parquet._RowGroups, "block", lambda *arguments: seen.append(1) or block(*arguments))
    return seen


def test_indexed_parquet_has_the_rows_of_the_streamed_one(tmp_path):
    table = pa.table({"n": range(30), "label": ["a", "b", "c"] * 10, "ids": [[1, 2]] * 30})
    pq.write_to_dataset(table, tmp_path, partition_cols=["label"], row_group_size=4)
    for options in {}, {"columns": ["label", "n"]}, {"row_groups": [2, 0]}:
        assert list(fl.read_parquet(tmp_path, indexed=True, **options)) == list(fl.read_parquet(tmp_path, **options))
    with pytest.raises(ValueError, match="batch_size"):
        fl.read_parquet(tmp_path, indexed=True, batch_size=2)


def test_a_file_without_a_footer_is_an_error_or_is_left_out(rows, put):
    put("2.parquet", b"PAR1 cut")
    with pytest.raises(fl.DataError, match=r"2\.parquet is cut"):
        rows()
    loader = fl.Loader(rows(on_error="skip"))
    assert (list(loader), loader.stats()["skips"]) == (list(range(200)), 1)


def test_a_window_mixes_the_rows_of_its_blocks_and_each_block_is_read_once(rows, loads):
    loader = fl.Loader(rows().shuffle(blocks=4))
    first = list(loader)
    windows = [{n // 10 for n in first[at : at + 40]} for at in range(0, 200, 40)]
    assert (sorted(first), list(map(len, windows)), len(loads)) == (list(range(200)), [4] * 5, 20)
    assert len({n // 10 for n in first[:10]}) > 2
    assert {n // 10 for n in list(loader)[:40]} != windows[0]


def test_the_order_is_pinned(rows):
    assert list(fl.Loader(rows(30).shuffle(blocks=2), seed=1, lanes=2))[:12] == [
        21,
        25,
        0,
        29,
        4,
        15,
        23,
        14,
        1,
        28,
        2,
        13,
    ]


@pytest.mark.parametrize(("count", "lanes"), [(200, 4), (197, 3), (25, 7), (5, 8), (0, 2)])
@pytest.mark.parametrize("window", [1, 3, 100])
def test_lanes_get_every_row_once_and_share_only_the_blocks_at_their_borders(rows, loads, count, lanes, window):
    pipe = rows(count).shuffle(blocks=window)
    ranks = [list(fl.Loader(pipe, rank=rank, world_size=lanes, uneven="keep")) for rank in range(lanes)]
    assert sorted(n for rank in ranks for n in rank) == list(range(count))
    assert len(loads) < -(-count // 10) + lanes


@pytest.mark.parametrize("concurrency", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_it_resumes_and_runs_on_workers(rows, concurrency):
    found = check_pipe(rows(45, concurrency=concurrency).shuffle(blocks=2), workers=concurrency - 1, lanes=2, cuts=4)
    assert sorted(found) == list(range(45))


def test_a_whole_shuffle_that_outgrows_the_memory_for_blocks_says_what_to_use(rows, monkeypatch):
    assert list(rows().shuffle()) == list(fl.items(range(200)).shuffle())
    monkeypatch.setattr(lookup, "BLOCK_BYTES", 200)
    monkeypatch.setattr(lookup, "_CHEAP_BLOCK_BYTES", 10)
    with pytest.warns(UserWarning, match=r"shuffle\(blocks="):
        assert list(rows().shuffle()) == list(fl.items(range(200)).shuffle())


def test_it_needs_an_indexed_reader(rows):
    for pipe in fl.items(range(3)), rows().skip(1), rows().filter(bool):
        with pytest.raises(ValueError, match="straight after an indexed reader"):
            pipe.shuffle(blocks=2)
