"""Tokens, resuming, lanes and ranks."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.loader import writing_job
from tests.io.tokens import references

DOCUMENTS = [[n % 7 + 1] * (n % 5 + 1) for n in range(40)]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if not path.name.startswith(".")}


class Killed(BaseException):
    pass


class Making:
    """Turns a number into an item for a format, and dies at one of them."""

    def __init__(self, extension, dies_at=None):
        self.extension, self.dies_at, self.made = extension, dies_at, []

    def __call__(self, n):
        if len(self.made) == self.dies_at:
            raise Killed
        self.made.append(n)
        if self.extension == "bin":
            return np.array(DOCUMENTS[n], "uint16" if n == 0 else "int64")
        return {"json": DOCUMENTS[n]} if self.extension == "tar" else {"n": n, "note": "first" if n == 0 else None}


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_the_files_are_those_that_megatron_writes_and_reads(tmp_path, dtype):
    (path,) = fl.write_shards([*DOCUMENTS, []], tmp_path / "ours.bin", dtype=dtype)
    references.write_megatron(tmp_path / "theirs", [[each] for each in [*DOCUMENTS, []]], np.dtype(dtype).type)
    files = contents(tmp_path)
    assert (files["ours.bin"], files["ours.idx"]) == (files["theirs.bin"], files["theirs.idx"])
    assert references.read_megatron(path) == [*DOCUMENTS, []]


@pytest.mark.parametrize(
    ("documents", "dtype", "message"),
    [
        ([[70_000]], "uint16", "70,000 does not fit uint16"),
        ([np.ones(1, "uint16"), [-1]], None, "-1 does not fit uint16"),
        ([[1]], "uint32", "cannot hold dtype='uint32'"),
        (["text"], None, "not str"),
        ([[0.5]], None, "not float64"),
        ([[[1], [2]]], None, r"shape \(2, 1\)"),
        ([{"input_ids": [1], "labels": [1]}], None, "not dict"),
    ],
)
def test_what_a_token_file_would_not_keep_is_refused(tmp_path, documents, dtype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.write_shards(documents, tmp_path / "a.bin", dtype=dtype)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("extension", ["bin", "tar", "jsonl.gz", "parquet"])
@pytest.mark.parametrize("limit", ["max_items", "max_bytes"])
@pytest.mark.parametrize("kind", ["pipe", "generator"])
def test_a_job_that_is_killed_again_and_again_gives_the_same_files(tmp_path, monkeypatch, extension, limit, kind):
    monkeypatch.setattr(writing_job, "_ITEMS_BETWEEN_STATES", 3)
    sizes = {"bin": 30, "tar": 6000, "jsonl.gz": 100, "parquet": 200}
    options = {limit: 4 if limit == "max_items" else sizes[extension]}

    def write(folder, making, **more):
        numbers = fl.items([0]).concat(fl.items(range(1, 40), indexed=False).shuffle(5))
        items = numbers.map(making) if kind == "pipe" else map(making, numbers)
        return fl.write_shards(items, tmp_path / folder / f"{{:02d}}.{extension}", **options, **more)

    whole = write("whole", Making(extension))
    for dies_at in (0, 13, 14) if kind == "pipe" else (0, 13, 27):
        with pytest.raises(Killed):
            write("resumed", Making(extension, dies_at), resume=True)
    first = os.stat(whole[0].replace("whole/", "resumed/")).st_ino
    paths = write("resumed", last := Making(extension), resume=True)
    assert (len(paths), contents(tmp_path / "resumed")) == (len(whole), contents(tmp_path / "whole"))
    assert os.stat(paths[0]).st_ino == first
    assert kind != "pipe" or len(last.made) < 30
    assert write("resumed", again := Making(extension), resume=True) == paths
    assert kind != "pipe" or again.made == []
    if extension == "parquet":
        assert pq.read_schema(paths[-1]) == pq.read_schema(paths[0])


def test_a_job_resumes_after_sigkill(tmp_path):
    program = """
import os, sys, feedline as fl
def document(n):
    if n == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
    return [n] * 3
fl.write_shards(fl.items(range(20)).map(document), sys.argv[1] + "/{}.bin", max_items=6, resume=True)
"""
    codes = [subprocess.run([sys.executable, "-c", program, tmp_path / "a", at]).returncode for at in ("14", "11")]
    fl.write_shards([[n] * 3 for n in range(20)], tmp_path / "b/{}.bin", max_items=6)
    assert (codes, contents(tmp_path / "a")) == ([-signal.SIGKILL, 0], contents(tmp_path / "b"))
    assert [name for name in os.listdir(tmp_path / "a") if name.startswith(".")] == [".0.bin.progress"]


def test_another_job_does_not_resume_this_one(tmp_path):
    def write(count=40, dies_at=None, **options):
        pipe = fl.items(range(count)).map(Making("bin", dies_at))
        return fl.write_shards(pipe, tmp_path / "{}.bin", **{"max_items": 4, "resume": True} | options)

    with pytest.raises(Killed):
        write(dies_at=10)
    for options, message in ({"max_items": 5}, "started with max_items=4"), ({"count": 39}, "length=39"):
        with pytest.raises(fl.StateError, match=message):
            write(**options)
    os.unlink(tmp_path / "0.bin")
    with pytest.raises(fl.StateError, match=r"0\.bin was written, and is gone"):
        write()
    write(resume=False)
    assert not (tmp_path / ".0.bin.progress").exists()


def test_a_note_of_the_first_version_resumes(tmp_path, samples):
    def write(folder, **options):
        return fl.write_shards(fl.items(DOCUMENTS), tmp_path / folder / "{}.bin", max_items=16, **options)

    write("whole"), write("resumed")
    for name in "1.bin", "1.idx", "2.bin", "2.idx":
        os.unlink(tmp_path / "resumed" / name)
    (tmp_path / "resumed/.0.bin.progress").write_bytes((samples / "shards-progress-1.json").read_bytes())
    first = os.stat(tmp_path / "resumed/0.bin").st_ino
    assert os.stat(write("resumed", resume=True)[0]).st_ino == first
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


def with_process(n):
    return {"n": n, "process": os.getpid()}


def test_lanes_give_the_same_files_on_any_ranks_and_drop_nothing(tmp_path):
    pipe = fl.items(range(23)).shuffle().map(lambda n: {"cls": n})
    for world_size in 1, 2, 3:
        for rank in range(world_size):
            loader = fl.Loader(pipe, seed=5, lanes=6, rank=rank, world_size=world_size)
            paths = fl.write_shards(loader, tmp_path / f"{world_size}/{{lane}}-{{}}.tar", max_items=3)
            assert {int(os.path.basename(path)[0]) for path in paths} == set(range(rank, 6, world_size))
    assert contents(tmp_path / "1") == contents(tmp_path / "2") == contents(tmp_path / "3")
    samples = list(fl.read_webdataset(tmp_path / "1"))
    assert sorted(int(sample["cls"]) for sample in samples) == list(range(23))
    assert len({sample["__key__"] for sample in samples}) == 23


def test_lanes_resume_on_another_world_size(tmp_path):
    def write(folder, making, **place):
        loader = fl.Loader(fl.items(range(40)).map(making), lanes=4, **place)
        fl.write_shards(loader, tmp_path / folder / "{lane}-{}.bin", max_items=3, dtype="uint16", resume=True)

    write("whole", Making("bin"))
    for rank in range(2):
        with pytest.raises(Killed):
            write("resumed", Making("bin", 14), rank=rank, world_size=2)
    write("resumed", last := Making("bin"))
    assert (len(last.made), contents(tmp_path / "resumed")) == (14, contents(tmp_path / "whole"))


def test_workers_write_whole_lanes(tmp_path):
    fl.write_shards(range(30), tmp_path / "in/{}.jsonl", max_items=4)
    with fl.Loader(fl.read_jsonl(tmp_path / "in").map(with_process), workers=2, lanes=4) as loader:
        lanes = [list(fl.read_jsonl(path)) for path in fl.write_shards(loader, tmp_path / "{lane}.jsonl")]
    assert sorted(row["n"] for lane in lanes for row in lane) == list(range(30))
    processes = [{row["process"] for row in lane} - {os.getpid()} for lane in lanes]
    assert list(map(len, processes)) == [1] * 4


@pytest.mark.parametrize("pattern", ["{lane}{}.jsonl", "{:d}{lane}.jsonl"])
def test_a_pattern_whose_numbers_run_together_is_refused(tmp_path, pattern):
    with pytest.raises(ValueError, match="one name"):
        fl.write_shards(fl.Loader(fl.items(range(9)), lanes=12), tmp_path / pattern, max_items=1)


def test_a_rank_does_not_overwrite_the_shards_of_another(tmp_path):
    def write(rank, name):
        return fl.write_shards(fl.Loader(fl.items(range(8)), rank=rank, world_size=2), tmp_path / name, max_items=2)

    write(0, "{}.jsonl")
    with pytest.raises(fl.FeedlineError, match=r"Rank 1 would overwrite.*\n.*\{lane"):
        write(1, "{}.jsonl")
    assert list(fl.read_jsonl(write(0, "{}.jsonl"))) == [0, 2, 4, 6]
    assert list(fl.read_jsonl(write(1, "rank-1-{}.jsonl"))) == [1, 3, 5, 7]


def test_ranks_may_write_the_same_items_to_one_pattern_but_not_others(tmp_path, monkeypatch):
    def write(rank, items):
        monkeypatch.setenv("WORLD_SIZE", "3")
        monkeypatch.setenv("RANK", str(rank))
        return fl.write_shards(items, tmp_path / "a.jsonl")

    assert write(0, [1, 2]) == write(1, [1, 2])
    with pytest.raises(fl.FeedlineError, match="Rank 2 would overwrite"):
        write(2, [3, 4])
    assert list(map(json.loads, (tmp_path / "a.jsonl").read_text().split())) == [1, 2]


@pytest.mark.parametrize("extension", ["jsonl", "tar", "parquet"])
def test_ranks_whose_items_differ_only_later_are_told_at_the_end(tmp_path, monkeypatch, extension):
    def write(rank, last):
        monkeypatch.setenv("WORLD_SIZE", "3")
        monkeypatch.setenv("RANK", str(rank))
        fl.write_shards([{"txt": "a"}, {"txt": last}], tmp_path / f"a.{extension}")

    write(0, "b")
    write(1, "b")
    with pytest.raises(fl.FeedlineError, match="Rank 2 has overwritten"):
        write(2, "c")
