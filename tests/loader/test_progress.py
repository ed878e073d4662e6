import io
import re
import sys
import threading

import pytest

import feedline as fl


class Terminal(io.StringIO):
    def isatty(self):
        return True

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.getvalue())


@pytest.fixture
def attach(monkeypatch):
    """pytest puts its own stderr back between a fixture and its test, so the test has to do it."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")

    def attach():
        monkeypatch.setattr(sys, "stderr", terminal := Terminal())
        return terminal

    return attach


def test_the_bar_goes_on_from_a_resumed_position(attach):
    terminal, pipe = attach(), fl.items(range(2000))
    first, loader = fl.Loader(pipe), fl.Loader(pipe, progress=True)
    first.advance(3200)
    loader.load_state_dict(first.state_dict())
    list(loader)
    counts = re.findall(r"Epoch 1 .*? ([\d,]+)/2,000", terminal.text)
    assert (counts[0], counts[-1]) == ("1,200", "2,000")


def test_a_pipe_without_a_length_shows_its_count(attach):
    terminal = attach()
    list(fl.Loader(fl.items(range(78)).filter(bool), progress=True))
    assert re.search(r"Epoch 0 \S* +77\b(?!/)", terminal.text)


def test_only_rank_0_shows_a_bar(attach):
    terminal = attach()
    list(fl.Loader(fl.items(range(8)), progress=True, rank=1, world_size=2))
    assert terminal.text == ""
    list(fl.Loader(fl.items(range(8)), progress=True, rank=0, world_size=2))
    assert "4/4" in terminal.text


def test_nothing_is_written_to_a_log_file(capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert len(list(fl.Loader(fl.items(range(8)), progress=True))) == 8
    assert capfd.readouterr() == ("", "")


def test_nested_and_abandoned_bars_give_the_terminal_back(attach, capsys):
    terminal = attach()
    train, validate = (fl.Loader(fl.items(range(n)), progress=True) for n in (9, 3))
    for _ in train:
        print(list(validate))
        break
    assert capsys.readouterr().out == "[0, 1, 2]\n"
    assert re.search(r"1/9.*\n.*0/3", terminal.text)
    assert terminal.getvalue().rindex("\x1b[?25h") > terminal.getvalue().rindex("\x1b[?25l")
    assert sys.stderr is terminal
    for thread in threading.enumerate():
        if type(thread).__module__.startswith("rich"):
            thread.join()
