import json
import pickle
import subprocess
import threading
import traceback

import pytest

from feedline.workers.failures import Caught


class OddInit(Exception):
    def __init__(self, path, *, line):
        super().__init__(f"{path}:{line}")
        self.line = line


class Slotted(OSError):
    __slots__ = ("attempt",)

    def __init__(self, attempt):
        super().__init__(5, "device gone", "/data/a")
        self.attempt = attempt


def travelled(error):
    try:
        raise error
    except BaseException as raised:
        raised.add_note("in map(decode)")
        return pickle.loads(pickle.dumps(Caught(raised))).restore()


@pytest.mark.parametrize(
    "error",
    [
        OddInit("a.tar", line=3),
        Slotted(2),
        KeyError("k"),
        FileNotFoundError(2, "No such file", "a.tar"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        json.JSONDecodeError("Expecting value", "{", 1),
        subprocess.CalledProcessError(returncode=1, cmd="ffmpeg"),
        ModuleNotFoundError("No module named 'x'", name="x"),
        SystemExit(3),
        ValueError(threading.Lock()),
        ExceptionGroup("both", [OddInit("a", line=1), ValueError(threading.Lock())]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_type_message_notes_and_traceback(error):
    restored = travelled(error)
    assert (type(restored), str(restored), restored.__notes__) == (type(error), str(error), ["in map(decode)"])
    assert "in travelled" in "".join(traceback.format_exception(restored))


def test_attributes_survive_beside_one_that_cannot_be_pickled():
    error = OddInit("a.tar", line=3)
    error.lock = threading.Lock()
    restored = travelled(error)
    assert (restored.line, repr(restored.lock)) == (3, repr(error.lock))
    assert (travelled(Slotted(2)).attempt, travelled(Slotted(2)).errno) == (2, 5)


def test_an_exception_that_stayed_in_the_process_is_the_same_object():
    error = ValueError()
    assert Caught(error).restore() is error
