import io
import os
import pickle

import h5py
import numpy as np
import pytest

import feedline as fl
from feedline.workers.by_name import reduce_by_name

VALUES = np.arange(4 << 20, dtype=np.int32).reshape(-1, 1024)


def dumps(value):
    class Pickler(pickle.Pickler):
        reducer_override = staticmethod(reduce_by_name)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "values.npy", VALUES)
    return tmp_path / "values.npy"


@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a[100:][:0:-2, 3:], lambda a: a.T, np.asarray, lambda a: a.view(np.uint8)[7:]]
)
def test_any_view_of_a_mapped_file_goes_by_name(view, path):
    sent = view(np.load(path, mmap_mode="r"))
    received = pickle.loads(data := dumps(sent))
    assert len(data) < 1000
    assert (type(received), received.dtype) == (type(sent), sent.dtype)
    assert np.array_equal(received, view(VALUES))


def test_unflushed_writes_arrive_and_the_receivers_writes_stay_its_own(path):
    sent = np.load(path, mmap_mode="r+")
    sent[5] = -1
    received = pickle.loads(dumps(sent))
    received[6] = -2
    assert (received[5, 0], sent[6, 0]) == (-1, VALUES[6, 0])


def test_an_array_that_differs_from_its_file_goes_as_a_copy(path):
    private, mapped = np.load(path, mmap_mode="c"), np.load(path, mmap_mode="r")
    private[77, 77] = -1
    assert pickle.loads(dumps(private))[77, 77] == -1
    assert np.array_equal(pickle.loads(dumps(mapped + 1)), VALUES + 1)
    assert np.array_equal(pickle.loads(dumps(mapped[np.arange(999, 0, -1)])), VALUES[999:0:-1])
    earlier = dumps(mapped)
    np.save(path.with_name("new.npy"), -VALUES)
    os.replace(path.with_name("new.npy"), path)
    assert np.array_equal(pickle.loads(dumps(mapped)), VALUES)
    with pytest.raises(OSError, match="has been replaced"):
        pickle.loads(earlier)
    path.unlink()
    assert np.array_equal(pickle.loads(dumps(mapped)), VALUES)


def test_workers_map_the_file_and_reopen_hdf5(path, tmp_path):
    mapped = np.load(path, mmap_mode="r")
    with h5py.File(tmp_path / "written.h5", "w") as written, h5py.File(tmp_path / "read.h5", "w") as other:
        written["group/numbers"], other["names"] = [3, 1, 2], ["a", "b", "c", "d"]
        other.close()
        with h5py.File(tmp_path / "read.h5") as read:
            names = read["names"].asstr()
            pipe = fl.items(written["group/numbers"]).map(lambda n: (mapped[n, 0], names[n], str(mapped.filename)))
            with fl.Loader(pipe, workers=1) as loader:
                assert list(loader) == [(3072, "d", str(path)), (1024, "b", str(path)), (2048, "c", str(path))]
