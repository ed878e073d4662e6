import fractions
import os
import pathlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.io.cache import values
from feedline.testing import check_pipe

SAMPLE = {"text": "é", "pair": (1, 2.5), "bytes": b"\0\1", "set": {None}, 7: [np.arange(6, dtype="<i2").reshape(2, 3)]}


def through(value):
    return values.decode(bytearray(b"".join(values.encode(value, False))), False)


def entries(folder):
    return list(folder.glob("*/*"))


class Counted:
    def __init__(self, fn):
        self.fn, self.calls = fn, []

    def __call__(self, item):
        self.calls.append(item)
        return self.fn(item)


def test_each_value_is_computed_once_for_each_key_and_version(tmp_path):
    upper = Counted(str.upper)
    assert list(fl.items("abab").cached_map(upper, tmp_path)) == list("ABAB")
    assert list(fl.items("cba").cached_map(upper, tmp_path)) == list("CBA")
    assert list(fl.items("a").cached_map(upper, tmp_path, version=2)) == ["A"]
    assert list(fl.items(["dx", "dy"]).cached_map(upper, tmp_path, key_fn=lambda text: text[0])) == ["DX", "DX"]
    assert upper.calls == ["a", "b", "c", "a", "dx"]


def test_keys_that_only_compare_equal_are_told_apart(tmp_path):
    keys = [1, 1.0, True, "1", b"1", (1,), [1], np.int8(1), np.array([1], "i1"), np.array([1], "u1"), pathlib.Path("1")]
    assert list(fl.items(keys).cached_map(repr, tmp_path)) == list(map(repr, keys))


hashable = (
    st.none() | st.booleans() | st.integers() | st.text("a\0é\ud800") | st.binary() | st.floats() | st.complex_numbers()
)


@settings(max_examples=40)
@given(
    st.recursive(
        hashable | st.binary().map(bytearray),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(hashable, inner),
        max_leaves=8,
    )
)
def test_plain_values_come_back_with_their_types(value):
    assert repr(through(value)) == repr(value)


@pytest.mark.parametrize("dtype", ["?", ">i4", "f2", "c8", "U3", "M8[s]", [("a", "i1"), ("b", "f4", (2,))]])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_arrays_come_back_equal_and_writable(dtype, shape):
    array = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T
    _, back = through((b"odd", array))
    assert (type(back), back.dtype, back.shape, back.tobytes()) == (
        np.ndarray,
        array.dtype,
        array.shape,
        array.tobytes(),
    )
    assert back.flags.writeable and back.flags.aligned


def test_tensors_come_back_equal():
    import torch

    for tensor in (torch.arange(6).reshape(2, 3).T, torch.tensor(1.5, dtype=torch.bfloat16), torch.empty(0, 2)):
        assert through(tensor).dtype == tensor.dtype and torch.equal(through(tensor), tensor)


def test_pickle_is_neither_written_nor_read_unasked(tmp_path):
    pipe, third = fl.items([3]), Counted(lambda n: [fractions.Fraction(1, n)])
    with pytest.raises(TypeError, match=r"cannot store a fractions\.Fraction without pickle"):
        list(pipe.cached_map(third, tmp_path, on_error="skip"))
    assert entries(tmp_path) == []
    for _ in range(2):
        assert list(pipe.cached_map(third, tmp_path, allow_pickle=True)) == [[fractions.Fraction(1, 3)]]
    assert len(third.calls) == 2
    assert list(pipe.cached_map(str, tmp_path)) == ["3"]
    with pytest.raises(TypeError, match=r"cannot make a key out of a object\.\nPass a key_fn"):
        list(fl.items([object()]).cached_map(str, tmp_path))


def test_an_entry_that_is_damaged_anywhere_is_computed_again(tmp_path):
    fn = Counted(lambda text: [text, b"data"])
    pipe = fl.items("a").cached_map(fn, tmp_path)
    list(pipe)
    (path,) = entries(tmp_path)
    whole = path.read_bytes()
    damaged = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for content in [*damaged, b"", whole[:-1], whole + b"\0"]:
        path.write_bytes(content)
        assert list(pipe) == [["a", b"data"]]
        assert path.read_bytes() == whole


def test_the_least_recently_used_entries_go_first(tmp_path):
    fn = Counted(lambda key: bytes(50_000 if key == "z" else 10_000))
    list(fl.items("abcadzacdb").cached_map(fn, tmp_path, max_bytes=35_000))
    assert fn.calls == list("abcdzb")
    assert len(entries(tmp_path)) == 3


def test_a_limit_counts_what_was_stored_without_one_and_spares_other_files(tmp_path):
    (tmp_path / "ab").mkdir()
    (tmp_path / "ab" / f".{'0' * 62}.partial").write_bytes(b"left by a killed writer")
    (tmp_path / "notes.txt").write_bytes(bytes(50_000))
    for keys, limit in (("a", 25_000), ("bcde", None), ("f", 25_000)):
        list(fl.items(keys).cached_map(lambda key: bytes(10_000), tmp_path, max_bytes=limit))
    assert len(entries(tmp_path)) == 2
    assert (tmp_path / "notes.txt").exists()


def test_two_readers_share_a_cache_that_is_too_small_for_both(tmp_path):
    def read(keys):
        pipe = fl.items(keys).cached_map(lambda key: np.full(1000, key), tmp_path, max_bytes=30_000)
        return [array.tolist() for array in list(pipe.cycle(20))]

    orders = [[0, 1, 2, 3, 4], [6, 5, 4, 3, 2]]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read, orders)) == [[[key] * 1000 for key in keys] * 20 for keys in orders]
    assert sum(map(os.path.getsize, entries(tmp_path))) <= 30_000


def test_readers_that_miss_together_compute_once(tmp_path):
    together, fn = threading.Barrier(4, timeout=30), Counted(str)
    pipe = fl.items(range(10)).cached_map(fn, tmp_path, key_fn=lambda n: (together.wait(), n)[1])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(list, [pipe] * 4)) == [list("0123456789")] * 4
    assert fn.calls == list(range(10))


def test_it_runs_on_workers_and_keeps_every_promise(tmp_path):
    pipe = fl.items(range(6)).cached_map(lambda n: (n, os.getpid()), tmp_path).shuffle()
    with fl.Loader(pipe, workers=1) as loader:
        assert os.getpid() not in {pid for _, pid in loader}
    assert len(pipe) == len(check_pipe(pipe, workers=0, lanes=2)) == 6


def test_an_entry_of_the_first_format_is_still_read(samples, tmp_path):
    shutil.copytree(samples / "cached-map-1", tmp_path / "cache")
    assert repr(list(fl.items([("key", 1)]).cached_map(str, tmp_path / "cache", version="v"))) == repr([SAMPLE])


def test_a_folder_that_cannot_be_written_to_is_never_skipped_as_a_bad_item(tmp_path):
    (taken := tmp_path / "taken").write_text("a file")
    block = fl.items([1]).on_disk_cache(lambda n: f"{taken}/{n}").end_caching(same_filepath_fn=True, on_error="skip")
    for pipe in fl.items([1]).cached_map(abs, taken, on_error="skip"), block:
        with pytest.raises(NotADirectoryError):
            list(pipe)


def test_two_functions_in_one_pipe_share_a_folder_only_under_different_versions(tmp_path):
    first = fl.items([2]).cached_map(abs, tmp_path)
    with pytest.raises(ValueError, match="other's results"):
        first.cached_map(str, tmp_path)
    assert list(first.cached_map(str, tmp_path, version="text")) == ["2"]


def test_workers_that_are_killed_in_mid_call_leave_no_file(tmp_path):
    os.mkfifo(entered := tmp_path / "entered")

    def stuck(n):
        if n:
            entered.write_text("in the function")
            threading.Event().wait()
        return n

    with fl.Loader(fl.items(range(2)).cached_map(stuck, tmp_path / "cache"), workers=2) as loader:
        run = iter(loader)
        assert next(run) == 0
        assert entered.read_text()
    assert [path.suffix for path in (tmp_path / "cache").rglob("*") if path.is_file()] == [".entry"]
