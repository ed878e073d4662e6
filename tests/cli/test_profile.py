import json
import sys
from pathlib import Path

import pytest

SCRIPT = """
import feedline as fl
from tests.clock import work

def fetch(n):
    work()

def pipe():
    print("building")
    return fl.items(range(100)).map(fetch)

loader = fl.Loader(fl.items([1, 0]).map(lambda n: 1 / n))
"""


@pytest.fixture(autouse=True)
def script(cli, simulated_time):
    Path("jobs").mkdir()
    Path("jobs/slow_job.py").write_text(SCRIPT)
    yield
    for name in ("jobs", "jobs.slow_job", "slow_job"):
        sys.modules.pop(name, None)


def test_it_profiles_a_function_and_writes_the_files(cli):
    outcome = cli("profile", "jobs.slow_job:pipe", "--items", 3, "--html", "p.html", "--trace", "p.json")
    assert "Bottleneck: map(fetch) at slow_job.py:10" in outcome.out
    assert "map(fetch)" in Path("p.html").read_text()
    assert json.loads(Path("p.json").read_text())["traceEvents"]


def test_json_is_not_mixed_with_what_the_script_prints(cli):
    outcome = cli("profile", "jobs/slow_job.py:pipe", "--seconds", 0.1, "--workers", 1, "--json")
    assert outcome.err == "building\n"
    assert json.loads(outcome.out)["stages"][1]["runs_on"] == "1 process"


def test_an_error_in_a_function_is_one_line_that_names_the_stage(cli):
    assert cli("profile", "jobs.slow_job:loader").error == (
        "feedline profile: ZeroDivisionError: division by zero. In map(<lambda>), on item 1.\n"
    )
