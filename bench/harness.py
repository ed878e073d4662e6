"""What a workload is written with.

A workload is a function in `bench/workloads/<area>.py`. It races sides (feedline, its peers, a limit) on equal work,
and states which ratios matter:

    from bench.harness import Bench, on_torchdata_09, workload

    @workload("range, map")
    def mapping(bench: Bench) -> None:
        n = bench.size(500_000, quick=10_000)
        race = bench.race({
            "feedline": lambda: sum(1 for _ in fl.items(range(n)).map(abs)),
            "built-ins": lambda: sum(1 for _ in map(abs, range(n))),
            "DataPipes": on_torchdata_09(map_with_datapipes, n),
        })
        race.rate("feedline", "DataPipes", at_least=5)
        race.time("feedline", "built-ins", at_most=1.6)
        bench.value("state", len(json.dumps(state)), "bytes", at_most=65_536)

A side takes no arguments, and returns how many items it handled, or `(count, checksum)`. All sides must return the
same. The whole call is timed, unless the side times a part of itself in `with stopwatch():`.

Import peers inside functions, since TorchData 0.9 runs in another process that imports the module too. Keep generated
data in `dataset(...)`. Keep a workload under about 15 s where it can be, so that the whole run takes about 10 minutes.
"""

from __future__ import annotations

import gc
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.figures import Figure
from bench.processes import TORCHDATA_09, call_beside, peak_memory

__all__ = ["Bench", "Race", "dataset", "on_torchdata_09", "peak_memory", "stopwatch", "workload"]

DATA = Path(__file__).resolve().parent.parent / ".bench_cache"

Side = Callable[[], Any]

_laps: list[float] = []


def workload(title: str) -> Callable[[Callable[[Bench], None]], Callable[[Bench], None]]:
    """Mark a function as a workload. `python -m bench area:function` runs it alone."""

    def mark(fn: Callable[[Bench], None]) -> Callable[[Bench], None]:
        fn.workload_title = title
        return fn

    return mark


def dataset(name: str, write: Callable[[Path], object]) -> Path:
    """The folder that `write(folder)` fills on first use. Put whatever shapes the data, such as its size, in `name`."""
    folder = DATA / name
    if not folder.exists():
        DATA.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=DATA, prefix="draft-"))
        try:
            write(draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


@contextmanager
def stopwatch() -> Iterator[None]:
    """Inside a side, time only this block. Several blocks add up."""
    start = time.perf_counter()
    yield
    _laps.append(time.perf_counter() - start)


def _timed(side: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    gc.collect()
    _laps.clear()
    start = time.perf_counter()
    work = side(*arguments)
    whole = time.perf_counter() - start
    return work, sum(_laps) if _laps else whole


@dataclass(frozen=True)
class _Beside:
    fn: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __call__(self) -> Any:
        work, seconds = call_beside(TORCHDATA_09, _timed, self.fn, *self.arguments)
        _laps.append(seconds)
        return work


def on_torchdata_09(fn: Callable[..., Any], *arguments: Any) -> Side:
    """A side that runs, and is timed, in a process where `import torchdata` gives 0.9. `fn` must be module-level."""
    return _Beside(fn, arguments)


@dataclass
class Bench:
    """One workload's run. It prints each figure as it comes, and keeps them."""

    quick: bool = False
    figures: list[Figure] = field(default_factory=list)

    def size(self, full: int, *, quick: int | None = None) -> int:
        """`full`, or in a quick run `quick`, which defaults to a tenth."""
        return (quick or max(1, full // 10)) if self.quick else full

    def race(
        self,
        sides: Mapping[str, Side],
        *,
        unit: str = "items",
        rounds: int = 5,
        warm_up: bool = True,
        equal_work: bool = True,
    ) -> Race:
        """Run the sides in turn, in an order that reverses each round, and report their rates.

        `warm_up` adds a first round that doesn't count, for imports, pools and the page cache. `equal_work=False`
        is for one program at two sizes, or a peer too slow for the whole input.
        """
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for turn in range(-1 if warm_up else 0, 1 if self.quick else rounds):
            done = {}
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                done[name], seconds = _timed(sides[name])
                count = done[name][0] if isinstance(done[name], tuple) else done[name]
                if not isinstance(count, int | float) or count <= 0:
                    raise ValueError(f"The side {name!r} returned {done[name]!r}, and not a count of its work.")
                if turn >= 0:
                    rates[name].append(count / seconds)
            if equal_work and any(work != done[name] for work in done.values()):
                raise ValueError(f"The sides did unequal work: {done}")
        for name, samples in rates.items():
            self.value(name, samples, f"{unit}/s")
        return Race(self, rates)

    def value(
        self,
        name: str,
        measured: float | list[float],
        unit: str = "",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> float:
        """Report one measurement, or the median and spread of several, with its target if it has one."""
        samples = [float(each) for each in (measured if isinstance(measured, list) else [measured])]
        figure = Figure(name, statistics.median(samples), min(samples), max(samples), unit, at_least, at_most)
        self.figures.append(figure)
        print(f"  {figure}", flush=True)
        return figure.median


@dataclass(frozen=True)
class Race:
    """Each side's rate in each round. Ratios are taken within a round, so that a slow minute hits both sides."""

    bench: Bench
    rates: dict[str, list[float]]

    def rate(self, side: str, other: str, *, at_least: float | None = None, at_most: float | None = None) -> float:
        """Report `side`'s rate over `other`'s."""
        ratios = [a / b for a, b in zip(self.rates[side], self.rates[other], strict=True)]
        return self.bench.value(f"rate of {side} over {other}", ratios, "x", at_least=at_least, at_most=at_most)

    def time(self, side: str, other: str, *, at_least: float | None = None, at_most: float | None = None) -> float:
        """Report `side`'s time for an item over `other`'s."""
        ratios = [b / a for a, b in zip(self.rates[side], self.rates[other], strict=True)]
        return self.bench.value(f"time of {side} over {other}", ratios, "x", at_least=at_least, at_most=at_most)
