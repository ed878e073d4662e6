import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("command", ["peek", "check", "convert", "profile", "state"])
def test_each_command_has_help_and_json(cli, command):
    outcome = cli(command, "--help")
    assert (outcome.status, outcome.err) == (0, "")
    assert "--json" in outcome.out
    assert f"Example: feedline {command}" in " ".join(outcome.out.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "COMMAND"),
        (["peak"], "invalid choice"),
        (["peek", "a", "-n", "0"], "not a whole number above 0"),
        (["peek", "a", "--storage-options", "{"], "expected a JSON object"),
        (["peek", "none.jsonl"], "There is no file or folder none.jsonl"),
        (["check", "none-*.tar"], "No file matches none-*.tar"),
        (["convert", "a", "b.tar", "--max-bytes", "lots"], "not a size"),
        (["profile", "train"], "Write it like train:make_loader"),
        (["profile", "no_such_module:f"], "No module named 'no_such_module'"),
        (["profile", "none.py:f"], "There is no file none.py"),
        (["profile", "os:nothing"], "has no nothing"),
        (["profile", "os:getpid"], "must return a pipe or a loader"),
        (["state", "none.json"], "none.json: No such file"),
    ],
)
def test_an_error_is_one_line(cli, arguments, message):
    assert message in cli(*arguments).error


def test_the_traceback_can_be_asked_for(cli):
    with pytest.raises(FileNotFoundError):
        cli("peek", "none.jsonl", "--traceback")


def test_it_runs_as_a_module_and_is_quiet_when_its_reader_goes_away(cli):
    Path("a.txt").write_text("line\n" * 20_000)
    command = [sys.executable, "-m", "feedline", "peek", "a.txt", "-n", "20000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"a.txt (lines)\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
