import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_short_soak_gives_the_unbroken_stream():
    done = subprocess.run([sys.executable, "-m", "tests.soak", "--seconds", "40"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("Every batch equalled the unbroken run's.\n")
