import errno
import fcntl
import os
import threading

import pytest

from feedline.io.cache.atomic import atomic_write
from feedline.io.cache.claim import Claim, LocksUnsupported


@pytest.mark.parametrize("name", ["a", "é" * 127])
def test_a_file_appears_only_when_it_is_whole(tmp_path, name):
    path = tmp_path / "new" / name
    with atomic_write(path) as file:
        file.write(b"old")
        assert not path.exists()
    with pytest.raises(KeyError), atomic_write(path) as file:
        file.write(b"new")
        raise KeyError
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == [name]


def test_two_writers_of_one_path_do_not_mix_or_wait(tmp_path):
    with atomic_write(tmp_path / "a") as outer:
        outer.write(b"outer")
        with atomic_write(tmp_path / "a") as inner, inner:
            inner.write(b"the inner one")
    assert (tmp_path / "a").read_bytes() == b"outer"


def test_what_a_killed_writer_left_goes_with_the_next_write(tmp_path):
    (tmp_path / ".a.0.partial").write_bytes(b"half of something long")
    with atomic_write(tmp_path / "a") as file:
        file.write(b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"new"}


def test_without_locks_a_write_works_and_a_claim_says_why_not(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with atomic_write(tmp_path / "a") as file:
        file.write(b"new")
    with pytest.raises(LocksUnsupported, match="has no file locks"):
        Claim.attempt(str(tmp_path / "lock"))
    assert os.listdir(tmp_path) == ["a"]


def test_a_claim_has_one_owner_at_a_time(tmp_path):
    owners, seen = [], []

    def contend():
        for _ in range(100):
            with Claim.wait(str(tmp_path / "lock"), 60, lambda _: None):
                owners.append(None)
                os.stat(tmp_path)  # Lets other threads run.
                seen.append(len(owners))
                owners.pop()

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [1] * 400
    assert os.listdir(tmp_path) == []


def test_a_waiter_gives_up_only_on_an_owner_that_makes_no_progress(tmp_path):
    path, ticks = str(tmp_path / "lock"), list(range(1, 6))

    def sleep(_):
        if ticks:
            os.utime(path, (ticks[-1], ticks.pop()))
        threading.Event().wait(0.03)

    with Claim.attempt(path):
        assert Claim.wait(path, 0.05, sleep) is None
    assert ticks == []
