import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits.py"


def test_a_killed_and_resumed_training_ends_with_the_unbroken_weights(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    assert "resuming at step 160, in epoch 3" in done.stdout
    unbroken, resumed = re.findall(r"(\d+) steps, test accuracy ([\d.]+)%, SHA-256 (\w+)", done.stdout)
    assert unbroken == resumed
    assert unbroken[0] == "376"
    assert float(unbroken[1]) > 85
    assert list(tmp_path.iterdir()) == []
