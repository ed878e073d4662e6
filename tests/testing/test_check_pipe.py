"""Each of check_pipe's checks passes a sound pipe, and fails one that has the fault."""

import itertools
import mmap
import os
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest

import feedline as fl
from feedline.core.stage import Unary
from feedline.core.stream import Cursor
from feedline.testing import check_pipe, leaks

# What faulty stages share with the test. A pickled copy of a pipe reaches the same objects.
left_open = []
ticks = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class RunningSum(Unary):
    fault: str = ""

    def length(self, share):
        length = self.source.length(share)
        return length and length + {"too long": 1, "too short": -1}.get(self.fault, 0)

    def split(self, part):
        return self.over(part(self.source)) if self.fault == "splits early" else part.after(self)

    def open(self, ctx, mark):
        stream = ctx.open(self.source, mark and mark["input"])
        total = 0 if mark is None or self.fault == "forgets" else mark["total"]
        total *= (self.fault, total) != ("forgets at one cut", 10)
        before = total if self.fault == "saves only its own part" else 0

        def items():
            nonlocal total
            for item in stream.items:
                total += item
                yield total

        def save():
            return {"input": stream.position(), "total": total - before, "more": {1} if self.fault == "no JSON" else 0}

        return Cursor(items(), save)


def running_sum(fault=""):
    return fl.Pipe(RunningSum(fl.items(range(1, 7))._stage, fault))


def test_a_sound_stage_passes_every_check():
    assert check_pipe(running_sum(), lanes=2) == [1, 3, 6, 10, 15, 21]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("too long", "is 7, but 6 items came"),
        ("too short", "is 5, but 6 items came"),
        ("forgets", "Resuming after 0 items and again after 1 gave 2 as item 1, and an unbroken run 3"),
        ("saves only its own part", "Resuming after 2 items and again after 4 gave 12 as item 4"),
        ("forgets at one cut", "Resuming after 2 items and again after 4 gave 5 as item 4"),
        ("no JSON", "not plain JSON"),
        ("splits early", "2 lanes together gave 3 0 times, and one lane 1"),
    ],
)
def test_a_faulty_stage_fails(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_pipe(running_sum(fault), workers=0, lanes=2)


def tick(_):
    return next(ticks)


def test_a_pipe_that_does_not_repeat_fails():
    with pytest.raises(AssertionError, match="A second pass gave"):
        check_pipe(fl.items(range(3)).map(tick), workers=0)


def test_a_pipe_that_does_not_pickle_fails():
    lock = threading.Lock()
    with pytest.raises(AssertionError, match="does not pickle"):
        check_pipe(fl.items(range(3)).map(lambda x: lock and x), workers=0)


class LosesItsFactor:
    factor = 1

    def __call__(self, x):
        return x * self.factor

    def __reduce__(self):
        return LosesItsFactor, ()


def test_a_pipe_that_changes_when_pickled_fails():
    scale = LosesItsFactor()
    scale.factor = 2
    with pytest.raises(AssertionError, match="A pickled copy gave 1 as item 1, and an unbroken run 2"):
        check_pipe(fl.items(range(3)).map(scale), workers=0)


def test_a_pipe_that_differs_on_workers_fails():
    trainer = os.getpid()
    pipe = fl.items(range(3)).map(lambda _: os.getpid() == trainer)
    assert check_pipe(pipe, workers=0) == [True] * 3
    with pytest.raises(AssertionError, match="workers=1 gave False as item 0"):
        check_pipe(pipe, workers=1)


def test_an_endless_pipe_is_read_up_to_the_limit():
    assert check_pipe(fl.items("abc").cycle(), limit=5, workers=0, lanes=3) == list("abcab")


def test_an_empty_pipe_passes():
    assert check_pipe(fl.items([]), workers=0, lanes=2) == []


def test_a_few_cuts_still_find_a_fault():
    with pytest.raises(AssertionError, match="Resuming after"):
        check_pipe(running_sum("forgets"), workers=0, cuts=2)


def test_records_picks_out_what_lanes_must_agree_on():
    pipe = fl.items(range(6)).batch(2).collate()
    with pytest.raises(AssertionError, match="pass records="):
        check_pipe(pipe, workers=0, lanes=2)
    assert len(check_pipe(pipe, workers=0, lanes=2, records=iter)) == 3


def start_thread():
    stop = threading.Event()
    (thread := threading.Thread(target=stop.wait)).start()
    return lambda: (stop.set(), thread.join())


def start_process():
    process = subprocess.Popen([sys.executable, "-S", "-c", ""])
    return process.wait


def open_descriptor():
    fd = os.open(os.devnull, os.O_RDONLY)
    return lambda: os.close(fd)


def map_shared_memory():
    return mmap.mmap(-1, 4096).close


@pytest.mark.parametrize(
    ("acquire", "name"),
    [
        (start_thread, "thread"),
        (start_process, "process"),
        (open_descriptor, "descriptor"),
        (map_shared_memory, "shared memory"),
    ],
)
def test_a_source_that_cleans_up_only_at_its_end_fails(acquire, name, monkeypatch):
    monkeypatch.setattr(leaks, "PATIENCE", 0)
    try:
        with pytest.raises(AssertionError, match=f"Closing early left behind: {name}"):
            check_pipe(fl.items(CleansUpAtTheEnd(acquire)), workers=0)
    finally:
        while left_open:
            left_open.pop()()


@dataclass
class CleansUpAtTheEnd:
    acquire: object

    def __iter__(self):
        left_open.append(self.acquire())
        yield 1
        left_open.pop()()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"limit": 0}, ValueError), ({"cuts": 0}, ValueError), ({"workers": -1}, ValueError), ({"lanes": 1.5}, TypeError)],
)
def test_bad_arguments_are_named(arguments, error):
    with pytest.raises(error, match=f"^{next(iter(arguments))} must"):
        check_pipe(fl.items([1]), **arguments)


def test_what_is_no_pipe_is_refused():
    with pytest.raises(TypeError, match="must be a feedline pipe, not a list"):
        check_pipe([1])
