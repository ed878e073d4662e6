"""Run each workload beside its peers and its limit, and print the ratios.

A missed target is reported and is no failure, since timings are noisy. A workload that raises is one.
"""

import argparse
import importlib
import json
import os
import pkgutil
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import asdict
from pathlib import Path

from bench import workloads
from bench.figures import Figure
from bench.harness import DATA, Bench

AREAS = sorted(module.name for module in pkgutil.iter_modules(workloads.__path__))

ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_CACHE": str(DATA / "datasets"),
    "RAY_USAGE_STATS_ENABLED": "0",
}


def run_here(selection: str, quick: bool) -> list[dict]:
    area, _, only = selection.partition(":")
    module = importlib.import_module(f"bench.workloads.{area}")
    found = {name: fn for name, fn in vars(module).items() if "workload_title" in getattr(fn, "__dict__", ())}
    if only and only not in found:
        sys.exit(f"{area} has no workload {only!r}. It has: {', '.join(found)}.")
    results = []
    for name in [only] if only else found:
        title, bench, error, start = found[name].workload_title, Bench(quick), None, time.monotonic()
        print(f"\n{area}:{name}  {title}", flush=True)
        try:
            found[name](bench)
        except Exception as raised:
            traceback.print_exc()
            error = repr(raised)
        seconds = round(time.monotonic() - start, 1)
        print(f"  ({seconds} s)", flush=True)
        figures = [asdict(figure) for figure in bench.figures]
        results.append(
            {"name": f"{area}:{name}", "title": title, "seconds": seconds, "error": error, "figures": figures}
        )
    return results


def run_apart(selection: str, quick: bool) -> list[dict]:
    """Run one area in a new process, so that what it imports and allocates cannot slow the next."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "bench", selection, "--json", report, "--no-summary"]
        status = subprocess.run(command + ["--quick"] * quick, check=False).returncode
        if report.exists():
            return json.loads(report.read_text())["workloads"]
    return [{"name": selection, "title": "", "seconds": 0, "error": f"exit status {status}", "figures": []}]


def summarise(results: list[dict]) -> None:
    figures = [(result["name"], Figure(**figure)) for result in results for figure in result["figures"]]
    verdicts = [figure.met for _, figure in figures]
    print(f"\n{verdicts.count(True)} targets met, {verdicts.count(False)} missed")
    for name, figure in figures:
        if figure.met is False:
            print(f"  {name}: {' '.join(str(figure).split())}")
    for result in results:
        if result["error"]:
            print(f"  {result['name']} FAILED: {result['error']}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("selections", nargs="*", metavar="area[:workload]", help=f"default: {' '.join(AREAS)}")
    parser.add_argument("--quick", action="store_true", help="small inputs and one round, to see that all runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to FILE")
    parser.add_argument("--no-summary", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    selections = options.selections or AREAS
    for area in {selection.partition(":")[0] for selection in selections}.difference(AREAS):
        parser.error(f"there is no area {area!r}; choose from {', '.join(AREAS)}")

    os.environ.update(ENVIRONMENT)
    run = run_here if len(selections) == 1 else run_apart
    results = [result for selection in selections for result in run(selection, options.quick)]
    if options.json:
        machine = {"system": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
        options.json.write_text(
            json.dumps({"machine": machine, "quick": options.quick, "workloads": results}, indent=1)
        )
    if not options.no_summary:
        summarise(results)
    return any(result["error"] for result in results)


if __name__ == "__main__":
    sys.exit(main())
