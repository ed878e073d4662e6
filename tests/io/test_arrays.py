import numpy as np
import pytest
import zarr

import feedline as fl
from tests.resuming import cut

ROWS = np.arange(46).reshape(23, 2)


@pytest.fixture
def array(tmp_path):
    return zarr.create_array(tmp_path / "rows.zarr", data=ROWS, chunks=(5, 1))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_zarr_array_is_indexed_on_request(array, workers):
    pipe = fl.items(array, indexed=True).shuffle().map(np.ndarray.tolist)
    before, state = cut(pipe, 9)
    with fl.Loader(pipe, workers) as loader:
        loader.load_state_dict(state)
        rows = before + list(loader)
    assert (len(pipe), rows, sorted(rows)) == (23, list(pipe), ROWS.tolist())


def test_rows_in_order_read_each_chunk_once_and_are_copies(array, monkeypatch):
    reads, read = [], zarr.Array.__getitem__
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda self, rows: reads.append(rows.start) or read(self, rows))
    pipe = fl.items(array, indexed=True)
    assert [row.tolist() for row in pipe] == ROWS.tolist()
    assert reads == [0, 5, 10, 15, 20]
    next(iter(pipe))[:] = -1
    assert next(iter(pipe)).tolist() == [0, 1]
