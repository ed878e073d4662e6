"""Check random plans that branch and join, until the time is up. Each that fails is shown in its smallest form."""

import argparse
import faulthandler
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from tests.model import tangles

HANG_SECONDS = 300
KINDS = {"alone": {}, "workers": {"workers": True}, "portable": {"workers": True, "portable": True}}


def search(seconds, first_seed, kinds=tuple(KINDS), most_failures=5):
    """Give each kind of case an equal share of the time. Return how many failed."""
    failures = 0
    with tempfile.TemporaryDirectory() as folder, tangles.quietly(), patch.dict(os.environ, XDG_CACHE_HOME=folder):
        for kind in kinds:
            seed, end = first_seed, time.monotonic() + seconds / len(kinds)
            while time.monotonic() < end and failures < most_failures:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                if text := tangles.fault(case := tangles.draw(seed, **KINDS[kind]), Path(folder)):
                    print(f"--kind {kind} --seed {seed}: {text}", flush=True)
                    print(tangles.report(case, Path(folder)) or "It fails only at times.", flush=True)
                    failures += 1
                seed += 1
            faulthandler.cancel_dump_traceback_later()
            print(f"Checked {seed - first_seed:,} random plans ({kind}).", flush=True)
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.model", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="of the first plan")
    parser.add_argument("--kind", choices=KINDS, action="append")
    options = parser.parse_args()
    sys.exit(search(options.seconds, options.seed, options.kind or tuple(KINDS)) > 0)
