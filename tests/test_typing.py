import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_item_type_flows_through_the_chain():
    # Faults inside feedline are for `make lint` to report.
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "tests/typed_chain.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "Success: no issues found in 1 source file\n", done.stdout + done.stderr
