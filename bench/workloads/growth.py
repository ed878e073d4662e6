"""What must not grow in a run that goes on for weeks."""

import logging
import time
from collections import deque
from itertools import islice

from bench.harness import Bench, workload


@workload("An endless cycle over 1,000 records, of which 1 in 50 is skipped")
def endless_cycle(bench: Bench) -> None:
    """One run is read to its 2 millionth item. Its next stretches of 50,000 items are then timed in turn with the
    first 50,000 of a fresh run, in CPU time, so that a change in the machine's speed hits both."""
    import feedline as fl

    count, stretch = bench.size(2_000_000, quick=20_000), bench.size(50_000, quick=5000)
    pipe = fl.items([str(n) if n % 50 else "x" for n in range(1000)]).map(int, on_error="skip").cycle()

    def seconds(run):
        start = time.process_time()
        assert sum(1 for _ in islice(run, stretch)) == stretch
        return time.process_time() - start

    logging.disable(logging.WARNING)
    try:
        with iter(pipe) as old:
            deque(islice(old, count), maxlen=0)
            ratios = []
            for _ in range(9):
                with iter(pipe) as fresh:
                    ratios.append(seconds(old) / seconds(fresh))
            entries = sum(len(journal) for journal in old.driver.run.journals[0].values())
            bench.value(f"time of an item after {count:,} over the first", ratios, "x", at_most=1.2)
            bench.value("errors skipped", old.state_dict()["skips"])
            bench.value("journal entries in memory", entries, at_most=4096)
    finally:
        logging.disable(logging.NOTSET)
