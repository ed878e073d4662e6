import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("first", "cases"), [(0, 15), pytest.param(15, 150, marks=pytest.mark.slow)])
def test_generated_files_give_the_reference_records_or_a_located_error(first, cases):
    command = [sys.executable, "-m", "tests.io.fuzz", "--first", str(first), "--cases", str(cases)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(f"{cases} cases")


@pytest.mark.parametrize(
    ("parser", "number"), [("json_lines", 1722), ("parquet", 1443), ("arrow", 1942), ("released_state", 1459)]
)
def test_a_file_that_was_once_misread_is_not(parser, number):
    command = [sys.executable, "-m", "tests.io.fuzz", "--only", parser, "--first", str(number), "--cases", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
