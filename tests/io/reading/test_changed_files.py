"""A restore notices files that have changed, and takes no offence at files that were copied or moved."""

import os
import pickle
import shutil
import subprocess
import sys

import pytest

import feedline as fl
from tests.io.sample_files import KINDS, rest_from, state_after


@pytest.fixture
def paths(put):
    return [put(f"data/{n}.txt", f"{n}a\n{n}b\n") for n in range(5)]


def swap(first, second):
    os.rename(first, f"{first}~"), os.rename(second, first), os.rename(f"{first}~", second)


NAMINGS = {
    "list": fl.items,
    "mapped list": lambda paths: fl.items(paths).map(os.path.normpath),
    "shuffled list": lambda paths: fl.items(paths).shuffle(),
    "generator": lambda paths: fl.items(lambda: iter(paths)),
}


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("naming", NAMINGS)
def test_paths_in_another_order_are_refused(paths, naming, lanes):
    _, state = state_after(fl.Loader(fl.read_lines(NAMINGS[naming](paths)), lanes=lanes), 5)
    paths[0], paths[4] = paths[4], paths[0]
    with pytest.raises(fl.StateError, match="not in the order"):
        rest_from(fl.Loader(fl.read_lines(NAMINGS[naming](paths)), lanes=lanes), state)


def test_files_of_one_name_in_another_order_are_refused(put):
    paths = [put(f"{n}/part.txt", "same\n" * 2000 + f"{n}\n" + "same\n" * 2000) for n in range(3)]
    _, state = state_after(fl.Loader(fl.read_lines(fl.items(paths))), 5000)
    with pytest.raises(fl.StateError, match="not in the order"):
        rest_from(fl.Loader(fl.read_lines(fl.items(paths[::-1]))), state)


@pytest.mark.parametrize("naming", [fl.files, fl.items])
@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_and_an_unread_file_that_trade_places_are_noticed(put, kind, naming):
    read, content, _ = KINDS[kind]
    paths = [put(str(n), content([2 * n + 10, 2 * n + 11], 8)) for n in range(3)]
    pipe = read(naming(paths))
    _, state = state_after(fl.Loader(pipe), 3)
    swap(paths[0], paths[2])
    with pytest.raises(fl.StateError, match="contents"):
        rest_from(fl.Loader(pipe), state)


@pytest.mark.parametrize("naming", [fl.files, *NAMINGS.values()])
def test_copied_files_resume(paths, tmp_path, naming):
    taken, state = state_after(fl.Loader(fl.read_lines(naming(paths))), 5)
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copyfile)
    copies = [str(tmp_path / "copy" / os.path.basename(path)) for path in paths]
    assert taken + rest_from(fl.Loader(fl.read_lines(naming(copies))), state) == list(
        fl.Loader(fl.read_lines(naming(paths)))
    )


def test_files_that_moved_to_a_store_resume(paths, tmp_path):
    import fsspec

    _, state = state_after(fl.Loader(fl.read_lines(paths)), 7)
    urls = [f"memory://{tmp_path.name}/{os.path.basename(path)}" for path in paths]
    fsspec.filesystem("memory").put(paths, urls)
    assert rest_from(fl.Loader(fl.read_lines(urls)), state) == ["3b", "4a", "4b"]


def test_finished_files_of_a_list_may_be_removed(paths):
    _, state = state_after(fl.Loader(fl.read_lines(fl.items(paths))), 7)
    os.remove(paths[0])
    assert rest_from(fl.Loader(fl.read_lines(fl.items(paths))), state) == ["3b", "4a", "4b"]


def test_a_file_of_another_size_than_was_listed_is_an_error_that_is_never_skipped(paths, put):
    pipe = fl.read_lines(paths, on_error="skip")
    put("data/3.txt", "3a\n")
    with pytest.raises(fl.FeedlineError, match=r"3\.txt has 3 bytes, and had 6 when it was listed"):
        list(pipe)


@pytest.mark.parametrize("naming", [fl.files, fl.items])
def test_relative_paths_keep_their_meaning_in_a_copy_of_the_pipe(put, tmp_path, monkeypatch, naming):
    put("here/a", "1"), put("there/a", "2")
    monkeypatch.chdir(tmp_path / "here")
    copy = pickle.dumps(fl.read_bytes(naming(["a"])))
    monkeypatch.chdir(tmp_path / "there")
    assert list(pickle.loads(copy)) == [("a", b"1")]
    shutil.rmtree(tmp_path / "here")
    assert list(pickle.loads(copy)) == [("a", b"2")]


def test_more_sources_than_the_process_may_have_open_files_are_read(put, tmp_path):
    for n in range(100):
        put(str(n), KINDS["lines"].content(range(3 * n, 3 * n + 3), 30_000))
    program = """
import resource, feedline as fl
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
first, *others = [fl.read_lines(str(n)) for n in range(100)]
assert sorted(first.mux_longest(*others).map(int)) == list(range(300))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("wrap", [str, lambda name: (name, 0), lambda name: {"path": name}])
def test_a_list_in_another_order_is_refused_without_a_reader_too(wrap):
    def pipe(folder, numbers):
        return fl.items([wrap(f"{folder}/{n}.jpg") for n in numbers]).shuffle()

    _, state = state_after(fl.Loader(pipe("old", range(100))), 30)
    with pytest.raises(fl.StateError, match="not in the order"):
        fl.Loader(pipe("moved", reversed(range(100)))).load_state_dict(state)
    for numbers in (range(100), ["mended", *range(1, 99), "as well"]):
        assert len(rest_from(fl.Loader(pipe("moved", numbers)), state)) == 70


def test_more_indexed_sources_than_the_process_may_have_open_files_are_read(put, tmp_path):
    for n in range(80):
        put(f"{n}.jsonl", f"{n}\n")
    code = (
        "import resource, feedline as fl\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
        "sources = {str(n): fl.read_jsonl(f'{n}.jsonl', indexed=True) for n in range(80)}\n"
        "assert sorted(fl.mix(sources, stop='all_exhausted')) == list(range(80))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
