"""Sweep `threadpool_map`'s `max_workers` against `scheduled_tasks`: print the table, and draw the plot.

python -m bench.sweep docs/images/sweep.png
"""

import argparse
import functools
import itertools
import statistics
import time
from collections import defaultdict

from bench.workloads.tuning import FUNCTIONS, endless

WORKERS = (1, 2, 4, 16, 64)
SCHEDULED = (2, 8, 32, 128)
COLOURS = ("#9ecae1", "#4292c6", "#08519c", "#e6550d")


def rate_over(seconds, run):
    began = time.perf_counter()
    for count, _ in enumerate(run, 1):
        if (elapsed := time.perf_counter() - began) > seconds:
            return count / elapsed
    raise AssertionError("The input is endless.")


def measure(seconds, rounds):
    rates = defaultdict(list)
    for _, name, scheduled, workers in itertools.product(range(rounds), FUNCTIONS, SCHEDULED, WORKERS):
        pipe = endless().threadpool_map(FUNCTIONS[name], scheduled_tasks=scheduled, max_workers=workers)
        # The machine's speed drifts, so each setting is compared with a plain loop just before and after it.
        plain = functools.partial(rate_over, seconds / 8, map(FUNCTIONS[name], itertools.count()))
        before = plain()
        with iter(pipe) as run:
            rate_over(seconds / 2, run)  # while threads start
            rate = rate_over(seconds, run)
        rates[name, scheduled, workers].append(2 * rate / (before + plain()))
    return {setting: statistics.median(samples) for setting, samples in rates.items()}


def print_table(rates):
    print("| Function | `scheduled_tasks` |", " | ".join(f"`max_workers={n}`" for n in WORKERS), "|")
    print("|---|" + "--:|" * (len(WORKERS) + 1))
    for name, scheduled in itertools.product(FUNCTIONS, SCHEDULED):
        cells = [f"{rates[name, scheduled, workers]:.1f}" for workers in WORKERS]
        print(f"| {name if scheduled == SCHEDULED[0] else ''} | {scheduled} |", " | ".join(cells), "|")


def draw(rates, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(FUNCTIONS)), FUNCTIONS, strict=True):
        for scheduled, colour in zip(SCHEDULED, COLOURS, strict=True):
            axes.plot(WORKERS, [rates[name, scheduled, n] for n in WORKERS], "o-", color=colour, label=scheduled)
        axes.set_xscale("log", base=2)
        axes.set_xticks(WORKERS, map(str, WORKERS))
        axes.set(title=name, xlabel="max_workers", ylabel="rate over a plain loop", ylim=(0, 1.08 * axes.dataLim.y1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(title="scheduled_tasks", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__.splitlines()[0])
    parser.add_argument("plot", nargs="?", help="the picture to write")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each setting in each round")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    print_table(rates := measure(options.seconds, options.rounds))
    if options.plot:
        draw(rates, options.plot)


if __name__ == "__main__":
    main()
