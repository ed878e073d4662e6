import json
import runpy
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import feedline as fl

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrain.py"


def log(folder, ranks):
    texts = [(folder / f"log-{rank}-of-{ranks}.jsonl").read_text() for rank in range(ranks)]
    return sorted((json.loads(line) for text in texts for line in text.splitlines()), key=lambda line: line["step"])


@pytest.mark.slow
@pytest.mark.timeout(500)
def test_a_killed_job_resumes_on_more_ranks_with_longer_rows_and_loses_no_document(tmp_path):
    out = tmp_path / "out"
    done = subprocess.run([sys.executable, EXAMPLE, "--keep", out], capture_output=True, text=True, timeout=490)
    assert done.returncode == 0, done.stderr
    before, after = [line for line in log(out, 2) if line["step"] <= 20], log(out, 3)
    assert (after[0]["step"], after[-1]["step"], len(after)) == (21, 40, 60)
    assert max(line["loss"] for line in after) < before[0]["loss"] - 0.5

    begun = Counter(tuple(record) for line in before + after for *record, first in line["records"] if first == 0)
    assert begun.total() - len(begun) <= 2  # In each of the two lanes, the document that a row's end had cut.

    # The documents of an unbroken run, over fewer tokens than both lanes have been through.
    unbroken = fl.Loader(runpy.run_path(EXAMPLE)["batches"](out, 64), seed=0, lanes=2)
    for _ in islice(unbroken, 150):
        assert {(origin.source, origin.path, origin.index) for origin in unbroken.origins()} <= set(begun)
