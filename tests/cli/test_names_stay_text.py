"""Names and values from data files never reach a terminal with their control characters."""

import json
import tarfile
import traceback
from pathlib import Path

import pytest

import feedline as fl

NAME = "a\x1b]0;title\x07\x9b2J\r\u202e"


def is_text(output):
    return "\\x1b" in output and output.replace("\n", "").isprintable()


@pytest.fixture
def shard(cli):
    fl.write_shards([{"__key__": NAME, "json": b"{", f"{NAME}.txt": "x"}], "plain.tar")
    with tarfile.open("plain.tar", "a") as tar:
        link = tarfile.TarInfo(NAME)
        link.type, link.linkname = tarfile.SYMTYPE, NAME
        tar.addfile(link)
    return Path("plain.tar").rename(f"{NAME}.tar")


@pytest.mark.parametrize(
    "command",
    [
        ["peek", "FILE"],
        ["peek", "FILE", "--decode"],
        ["peek", "FILE", "--format", "jsonl", "--skip-errors"],
        ["peek", "FILE", "--" + NAME],
        ["check", "FILE", "--decode"],
        ["convert", "FILE", NAME + "-out.tar"],
        ["state", "FILE"],
        ["profile", NAME + ".py:build"],
    ],
)
def test_a_command_prints_and_logs_names_as_text(command, shard, cli, caplog):
    outcome = cli(*[shard if part == "FILE" else part for part in command])
    assert is_text("\n".join([outcome.out, outcome.err, *caplog.messages]))


def test_the_values_in_a_state_are_shown_as_text(cli):
    Path("state.json").write_text(json.dumps({NAME: fl.Loader(fl.items([1])).state_dict() | {"seed": NAME}}))
    outcome = cli("state", "state.json")
    assert (outcome.out + outcome.err).replace("\n", "").isprintable()


@pytest.mark.parametrize("fail", [lambda pipe: pipe.decode(), lambda pipe: pipe.map(lambda sample: 1 / 0)])
def test_a_traceback_shows_names_as_text(fail, shard):
    with pytest.raises((fl.DataError, ZeroDivisionError)) as caught:
        list(fail(fl.read_webdataset(shard)))
    assert is_text("".join(traceback.format_exception(caught.value)))


def test_a_name_cannot_forge_a_line_of_the_log(caplog):
    list(fl.items([{"__key__": "a\nERROR: b", "cls": b"x"}]).decode(on_error="skip"))
    assert "\n" not in caplog.messages[0]
