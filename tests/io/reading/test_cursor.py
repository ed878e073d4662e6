import gzip
import json
import logging
import os
import shutil
import threading
import tracemalloc

import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.io.sample_files import KINDS, rest_from, state_after


@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_keeps_the_promises(put, kind):
    read, content, number = KINDS[kind]
    paths = [put("a", content(range(4), 8)), put("b", gzip.compress(content([4, 5], 8))), put("c", content([6], 8))]
    assert check_pipe(read(paths, interleave=2).map(number), workers=0, lanes=3) == [0, 4, 1, 5, 2, 6, 3]


def test_read_bytes_keeps_the_promises_and_the_index_of_its_paths(put):
    paths = [put("a", "1"), put("b", gzip.compress(b"2")), put("c", "")]
    pipe = fl.read_bytes(paths).shuffle()
    assert sorted(check_pipe(pipe, workers=0, lanes=2)) == list(zip(paths, [b"1", b"2", b""], strict=True))
    assert len(pipe) == 3
    assert next(iter(fl.read_bytes(paths[1], decompress=False)))[1][:2] == b"\x1f\x8b"


def test_shuffled_shards_under_a_shuffle_keep_the_promises_on_workers(put):
    read, content, number = KINDS["webdataset"]
    shards = fl.files([put(f"{n}.tar", content(range(5 * n, 5 * n + 5), 8)) for n in range(4)]).shuffle()
    pipe = read(shards, interleave=3).shuffle(buffer_size=4).map(number)
    assert sorted(check_pipe(pipe, cuts=6, lanes=2)) == list(range(20))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_in_the_middle_of_files_of_many_blocks(put, kind, pack):
    read, content, number = KINDS[kind]
    paths = [put(str(n), pack(content(range(n, 120, 2), 4000))) for n in range(2)]
    pipe = read(paths, interleave=2).map(number)
    for cut in (31, 34, 119):
        taken, state = state_after(fl.Loader(pipe), cut)
        assert taken + rest_from(fl.Loader(pipe), state) == list(range(120))


def test_a_resume_reads_nothing_far_before_its_place(put):
    path = put("a.jsonl", KINDS["jsonl"].content(range(3000), 1000))
    _, state = state_after(fl.Loader(fl.read_jsonl(path)), 2900)
    with open(path, "r+b") as file:
        file.seek(20_000)
        file.write(b"?" * 2_000_000)
    assert [int(n) for n, _ in rest_from(fl.Loader(fl.read_jsonl(path)), state)] == list(range(2900, 3000))


@pytest.mark.parametrize("kind", KINDS)
def test_a_reader_holds_only_a_little_of_a_large_file(put, kind):
    read, content, _ = KINDS[kind]
    list(read(put("small", content([0], 8))))
    pipe = read(put("large", content(range(100), 120_000)))
    tracemalloc.start()
    try:
        assert sum(1 for _ in pipe) == 100
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()


def test_a_file_that_ends_passes_its_turn_to_the_next_one(put):
    paths = [put(str(n), "\n".join(letters)) for n, letters in enumerate(["a", "bbbb", "", "cc", "ddd"])]
    assert "".join(fl.read_lines(paths, interleave=2)) == "abcbcbdbdd"


def test_a_state_follows_a_moved_folder_and_holds_no_path(put, tmp_path):
    put("secret-old/a.txt", "1\n2\n3\n"), put("secret-old/b.txt", "4\n")
    _, state = state_after(fl.Loader(fl.read_lines(tmp_path / "secret-old")), 1)
    shutil.move(tmp_path / "secret-old", tmp_path / "new")
    assert "secret" not in str(state)
    assert rest_from(fl.Loader(fl.read_lines(tmp_path / "new")), state) == ["2", "3", "4"]


@pytest.mark.parametrize(("name", "text"), [("c.txt", "5\n"), ("b.txt", "44\n"), ("a.txt", "3\n2\n1\n")])
def test_a_state_is_refused_once_the_files_have_changed(put, tmp_path, name, text):
    put("a.txt", "1\n2\n3\n"), put("b.txt", "4\n")
    _, state = state_after(fl.Loader(fl.read_lines(tmp_path)), 1)
    put(name, text)
    with pytest.raises(fl.StateError):
        rest_from(fl.Loader(fl.read_lines(tmp_path)), state)


def test_a_state_of_the_first_release_resumes(put, tmp_path, samples):
    for n in range(3):
        put(f"{n}.jsonl", "".join(f"{10 * n + k}\n" for k in range(4)))
    pipe = fl.read_jsonl(fl.files(tmp_path).shuffle(), interleave=2)
    state = json.loads((samples / "reader-state-1.json").read_text())
    assert rest_from(fl.Loader(pipe, rank=1, world_size=2, uneven="keep"), state) == [23, 12, 13]


def test_skips_are_logged_once_with_their_place_across_a_resume(put, caplog):
    pipe = fl.read_jsonl(put("a.jsonl", "1\n?\n2\n?\n3\n4\n5\n?\n6"), on_error="skip")
    assert check_pipe(pipe, workers=0) == [1, 2, 3, 4, 5, 6]
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        taken, state = state_after(fl.Loader(pipe.shuffle(buffer_size=2)), 2)
        assert sorted(taken + rest_from(fl.Loader(pipe.shuffle(buffer_size=2)), state)) == [1, 2, 3, 4, 5, 6]
    assert [message.split("a.jsonl, ")[1][:6] for message in caplog.messages] == ["line 2", "line 4", "line 8"]


def test_skips_stop_at_their_limit(put):
    with pytest.raises(fl.DataError, match="line 3"):
        list(fl.read_jsonl(put("a", "?\n?\n?\n"), on_error="skip", max_skips=2))


def test_a_state_saved_after_an_error_meets_it_again(put):
    pipe = fl.read_jsonl(put("a", "1\n?\n2\n"))
    with fl.Loader(pipe) as loader:
        with pytest.raises(fl.DataError):
            list(loader)
        with pytest.raises(fl.DataError, match="line 2"):
            rest_from(fl.Loader(pipe), loader.state_dict())


def test_a_missing_file_is_never_skipped(tmp_path):
    with pytest.raises(FileNotFoundError):
        list(fl.read_lines(fl.items([tmp_path / "gone"]), on_error="skip"))


def test_an_error_in_a_later_stage_names_file_and_line(put):
    paths = [put("a.txt", "1\n2\n"), put("b.txt", "3\nx\n")]
    with pytest.raises(ValueError, match="invalid literal") as caught:
        list(fl.read_lines(paths, interleave=2).map(int))
    assert "b.txt, line 2" in caught.value.__notes__[0]


def test_paths_are_taken_only_as_they_are_needed(put):
    taken = []
    paths = fl.items([put("a", "1\n2\n"), put("b", "3\n")]).map(lambda path: taken.append(path) or path)
    assert (list(fl.read_lines(paths).header(2)), len(taken)) == (["1", "2"], 1)


def test_endless_paths_of_empty_files_are_an_error_and_no_hang(put, monkeypatch):
    monkeypatch.setattr("feedline.io.reading.cursor._MAX_EMPTY_FILES", 50)
    with pytest.raises(fl.DataError, match="no record"):
        list(fl.read_lines(fl.files(put("a", "")).cycle()))


def test_a_named_pipe_is_read(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    writer = threading.Thread(target=path.write_bytes, args=(gzip.compress(b"1\n2\n"),))
    writer.start()
    assert list(fl.read_lines(path)) == ["1", "2"]
    writer.join()


@pytest.mark.parametrize(
    "options", [{"interleave": 0}, {"on_error": "ignore"}, {"encoding": "hex"}, {"cache_bytes": 5}, {"interleaf": 2}]
)
def test_bad_options_are_refused_when_the_pipe_is_built(put, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fl.read_lines(put("a", ""), **options)
