import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "tokens.py"


@pytest.mark.slow  # It downloads the tokenizer.
def test_mixed_and_packed_text_resumes_with_the_same_and_with_other_weights(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    assert "on 1 worker: the same batches" in done.stdout
    assert list(map(float, re.findall(r"manual ([\d.]+)%", done.stdout))) == pytest.approx([25, 75], abs=1.5)
