"""`feedline.jax.Loader` in one process."""

import json
import threading

import numpy as np
import pytest

import feedline as fl

pytestmark = pytest.mark.slow  # JAX starts threads, which the tests that fork had better not inherit.


@pytest.fixture(scope="module")
def Loader():
    import feedline.jax

    return feedline.jax.Loader


def test_batches_are_placed_ahead_and_the_state_stays_with_the_consumer(Loader):
    import jax

    third = threading.Event()
    pipe = fl.items(range(12)).map(lambda n: {"n": n, "name": third.set() or "x" if n == 5 else "x"}).batch(2).collate()
    with Loader(pipe) as loader, Loader(pipe, depth=0) as resumed:
        batches = iter(loader)
        first = next(batches)
        assert third.wait(30)
        assert (isinstance(first["n"], jax.Array), first["name"]) == (True, ["x", "x"])
        resumed.load_state_dict(loader.state_dict())
        resumed.advance(1)
        assert [batch["n"].tolist() for batch in resumed] == [[4, 5], [6, 7], [8, 9], [10, 11]]
        assert len(loader) == 6


def test_a_lone_short_batch_is_filled_to_the_batch_size(Loader):
    ((rows, is_padding),) = Loader(fl.items([7, 8]).batch(5).collate(), uneven="pad")
    assert (rows.tolist(), is_padding.tolist()) == ([7, 8, 7, 8, 7], [False, False, True, True, True])


def test_integers_that_jax_would_cut_are_an_error(Loader):
    with pytest.raises(fl.DataError, match=r"batch\['id'\] holds integers"):
        list(Loader(fl.items([{"id": np.array([2**40])}])))


def test_bad_arguments_are_refused(Loader):
    with pytest.raises(TypeError, match="from the sharding"):
        Loader(fl.items([]), rank=0)
    with pytest.raises(TypeError, match="NamedSharding"):
        Loader(fl.items([]), sharding="data")
    with pytest.raises(ValueError, match="uneven"):
        Loader(fl.items([]), uneven="keep")


def test_stored_files_still_restore_and_a_missing_one_is_an_error(Loader, samples, tmp_path):
    from feedline.jax.checkpoint import LoaderHandler

    loader = Loader(fl.items(range(8)).batch(2).collate())
    for name, state in json.loads((samples / "orbax-v1.json").read_text()).items():
        with pytest.raises(fl.StateError, match=r"holds no|is missing"):
            LoaderHandler().restore(tmp_path, loader.restore_args())
        (tmp_path / name).write_text(json.dumps(state))
    LoaderHandler().restore(tmp_path, loader.restore_args())
    assert [batch.tolist() for batch in loader] == [[4, 6], [5, 7]]


def test_the_segment_bounds_of_packed_rows_are_not_taken_for_rows(Loader):

    pipe = fl.items([[1, 2], [3], [4, 5, 6], [7, 8]]).pack(3).batch(2).collate().map(fl.causal_lm)
    batch, is_padding = list(Loader(pipe, uneven="pad"))[-1]
    assert (batch["input_ids"].shape, is_padding.tolist()) == ((2, 3), [False, True])
    assert batch["cu_seqlens"].tolist() == [0, 2, 3]
