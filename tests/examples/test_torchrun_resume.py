import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchrun_resume.py"


def in_turn(folder, ranks):
    logs = [(folder / f"batches-{rank}-of-{ranks}.jsonl").read_text().splitlines() for rank in range(ranks)]
    return [json.loads(line) for lines in zip(*logs, strict=True) for line in lines]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_job_killed_on_two_ranks_resumes_on_three_with_the_unbroken_batches(tmp_path):
    out = tmp_path / "out"
    done = subprocess.run([sys.executable, EXAMPLE, "--keep", out], capture_output=True, text=True, timeout=390)
    assert done.returncode == 0, done.stderr
    assert not (out / "killed" / "weights.npy").exists()

    unbroken = in_turn(out / "unbroken", 2)
    first_epoch = [number for _, numbers, _ in unbroken[: len(unbroken) // 2 - 6] for number in numbers]
    assert len(set(first_epoch)) == len(first_epoch) > 1800
    assert in_turn(out / "resumed", 3) == unbroken[15 * 6 :]
    weights = [np.load(out / name / "weights.npy") for name in ("resumed", "unbroken")]
    assert np.allclose(*weights, atol=1e-3)
