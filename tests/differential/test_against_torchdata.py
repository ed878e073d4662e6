"""The same programs on feedline and on the real TorchData 0.9 and 0.11, each in a process of its own."""

import ast
import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.differential import datapipe_programs, node_programs
from tests.differential.outcomes import agree, plain

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "reference" / "torchdata.md").read_text("utf-8")

LEFT_OUT = re.compile("AIS|IoPath|GDrive|Rar|.*DataFrame")
NOT_CALLED_BY_PROGRAMS = {"DataChunk", "DataLoader2Iterator", "PrototypeMultiProcessingReadingService"}
OTHER_DEFAULTS = {"buffer_size", "errors", "conversion", "sampler"}


def installed(release):
    """The folder with that release in it. `make test-slow` has filled it; otherwise it is filled here."""
    folder = Path(sys.prefix, f"torchdata-{release}")
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*install, f"torchdata=={release}.0", "portalocker"], check=True)
    return folder


def both_sides(programs, release, folder):
    for side in ("ours", "theirs"):
        (folder / side).mkdir()
    command = [sys.executable, "-m", "tests.differential.outcomes", programs.__name__, release, folder / "theirs.json"]
    path = os.pathsep.join(map(str, [installed(release), ROOT]))
    real = subprocess.Popen(command, cwd=folder / "theirs", env=os.environ | {"PYTHONPATH": path})
    try:
        with contextlib.chdir(folder / "ours"):
            ours = json.loads(json.dumps(programs.run("feedline")))
        assert real.wait() == 0
    finally:
        real.kill()
    return ours, json.loads((folder / "theirs.json").read_text())


def check_programs(programs, ours, theirs):
    written = {line: (ours["written"][line], theirs["written"][line]) for line in programs.SAME}
    drawn = dict(enumerate(zip(ours["random"], theirs["random"], strict=True)))
    assert {name: pair for name, pair in (written | drawn).items() if not agree(*pair)} == {}
    assert sum("raises" in str(theirs.get("items", theirs)) for _, theirs in drawn.values()) < len(drawn) / 20


def check_surface(ours, theirs):
    """Every name is there with its parameters, and on the page."""
    assert ours["methods"] == theirs["methods"]
    for module, exports in theirs["exports"].items():
        assert set(exports) - set(ours["exports"][module]) == set()
        for name, parameters in exports.items():
            if not LEFT_OUT.match(name) and name not in NOT_CALLED_BY_PROGRAMS:
                wanted = [each for each in parameters if not each[1].startswith("VAR")]
                found = [each for each in ours["exports"][module][name] if not each[1].startswith("VAR")]
                shown = [[each[: 2 if each[0] in OTHER_DEFAULTS else 3] for each in side] for side in (wanted, found)]
                assert shown[1][: len(wanted)] == shown[0], name
    names = [name for exports in theirs["exports"].values() for name in exports]
    methods = [f".{method.partition('.')[2]}" for method in theirs["methods"]]
    assert [name for name in names + methods if f"`{name}`" not in PAGE] == []


def in_brief(found):
    """An outcome as different.txt writes it: the exception's own class, or else the value."""
    result = found.get("items", found)
    if isinstance(result, list):
        return {"list": result}
    return result["raises"][0] if "raises" in result else result["value"]


# One test for each release, because parallel test processes would each run all the programs for a shared fixture.
def test_datapipes_and_dataloader2_behave_as_in_torchdata_0_9_but_for_the_listed_differences(tmp_path):
    ours, theirs = both_sides(datapipe_programs, "0.9", tmp_path)
    check_programs(datapipe_programs, ours, theirs)
    check_surface(ours["surface"], theirs["surface"])
    for line, expected in datapipe_programs.DIFFERENT.items():
        assert not agree(ours["written"][line], theirs["written"][line]), line
        wanted = expected if expected.endswith("Error") else plain(ast.literal_eval(expected))
        assert in_brief(ours["written"][line]) == wanted, line


def test_nodes_behave_and_resume_as_in_torchdata_0_11(tmp_path):
    ours, theirs = both_sides(node_programs, "0.11", tmp_path)
    check_programs(node_programs, ours, theirs)
    check_surface(ours["surface"], theirs["surface"])
