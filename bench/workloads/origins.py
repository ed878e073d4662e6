"""What `Loader.origins()` costs on the pipeline of `text.py`: when it is not called, once, and at every step."""

from contextlib import ExitStack
from itertools import islice
from unittest import mock

import feedline as fl
from bench.harness import Bench, stopwatch, workload
from bench.workloads.text import BUFFER, RECORDS, corpus, pipeline, tally
from feedline.core import lineage

PLACES = {"no workers": {}, "2 workers, 2 lanes": {"workers": 2, "lanes": 2}}


def _half_pipeline(bench):
    return pipeline(corpus(bench.size(RECORDS // 2)), bench.size(BUFFER))


def _checked(origins):
    if not origins[-1].exact:
        raise ValueError("An origin was not found.")


@workload("The text pipeline, with origins() never called")
def unasked(bench: Bench) -> None:
    """Beside the same run with the logs that origins are looked up in switched off."""
    loader = fl.Loader(_half_pipeline(bench))

    def without_logs():
        with ExitStack() as stack:
            for log, writes in (lineage.SpanLog, "add"), (lineage.OutputLog, "append"), (lineage.Order, "plan"):
                stack.enter_context(mock.patch.object(log, writes, lambda self, entry: entry))
            return tally(loader)

    sides = {"feedline": lambda: tally(loader), "without logs": without_logs}
    bench.race(sides, unit="tokens", rounds=7).time(*sides, at_most=1.03)


@workload("The text pipeline, with origins() at every step")
def every_step(bench: Bench) -> None:
    """Workers are started before the clock is."""

    def asking(loader):
        for batch in loader:
            _checked(loader.origins())
            yield batch

    for what, options in PLACES.items():
        with fl.Loader(_half_pipeline(bench), uneven="keep", **options) as loader:
            sides = {f"{what}, asking": lambda: tally(asking(loader)), what: lambda: tally(loader)}
            bench.race(sides, unit="tokens", rounds=4).time(*sides, at_most=1.25)


@workload("One call of origins(), beside a restore")
def one_call(bench: Bench) -> None:
    """A restore is a load and the first batch, on workers that are running."""
    steps = bench.size(1000)
    for what, options in PLACES.items():
        with fl.Loader(_half_pipeline(bench), uneven="keep", **options) as loader:
            tally(islice(loader, steps))
            state = loader.state_dict()

            def restore(loader=loader, state=state):
                with stopwatch():
                    loader.load_state_dict(state)
                    next(iter(loader))
                return 1

            def call(closed, loader=loader, state=state):
                loader.load_state_dict(state)
                with iter(loader) as run:
                    tally(islice(run, 20))
                    if closed:
                        run.close()
                    with stopwatch():
                        _checked(loader.origins())
                return 1

            sides = {f"{what}, restore": restore, f"{what}, call": lambda: call(False)}
            sides[f"{what}, call after the pass"] = lambda: call(True)
            race, (restoring, live, replayed) = bench.race(sides, unit="calls", rounds=3), sides
            race.time(live, restoring, at_most=1)
            race.time(replayed, restoring, at_most=1)
