import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import feedline as fl
from feedline.io.cache.claim import Claim


@pytest.mark.slow
def test_a_writer_killed_100_times_leaves_no_wrong_partial_or_missing_result(tmp_path):
    program = Path(__file__).with_name("kill_writers.py")
    done = subprocess.run([sys.executable, program, tmp_path], capture_output=True, text=True, check=True)
    seen = json.loads(done.stdout)
    assert seen.pop("taken over") >= 10, "too few kills came while a file was being written"
    assert seen == {"killed": 100, "failed": 0, "made twice": 0, "partial files": 0}, done.stderr


class Crash(BaseException):
    pass


@pytest.mark.parametrize("before", [[], ["key"], ["a", "key"], ["a", "b"]])
@pytest.mark.parametrize("after", [["key"], ["a", "key", "b"], ["a", "b"]])
def test_a_crash_at_any_step_of_a_commit_never_mixes_two_versions(tmp_path, monkeypatch, before, after):
    def read(folder, names, version, fresh):
        block = fl.items([f"{folder}/key"]).on_disk_cache(extra_check_fn=lambda path: not fresh)
        paths = block.flatmap(lambda _: [(f"{folder}/{name}", version) for name in names]).end_caching()
        return [(Path(path).name, Path(path).read_text()) for path in paths]

    def crashing(call, steps):
        def step(*arguments):
            if not steps:
                raise Crash
            steps.pop()
            return call(*arguments)

        return step

    for count in range(8):
        folder, steps = tmp_path / str(count), [None] * count
        if before:
            read(folder, before, "old", True)
        with monkeypatch.context() as patch, suppress(Crash):
            patch.setattr(os, "replace", crashing(os.replace, steps))
            patch.setattr(os, "unlink", crashing(os.unlink, steps))
            patch.setattr(Claim, "release", lambda claim: os.close(claim.descriptor))
            read(folder, after, "new", True)
        assert read(folder, after, "new", False) in ([(n, "old") for n in before], [(n, "new") for n in after])


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path):
    program = """
import resource, sys
import feedline as fl
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
block = fl.items([0]).on_disk_cache(lambda _: "a").flatmap(lambda _: [("a", b"fits"), ("b", bytes(20_000))])
for pipe in block.end_caching(on_error="skip"), fl.items([20_000]).cached_map(bytes, "."):
    try:
        list(pipe)
    except OSError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-Bc", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "no room to write b, and no part of it was kept" in done.stdout
    assert done.stdout.count("Free some space") == 2
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
