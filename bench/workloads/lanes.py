"""Whole lanes in worker processes: what they gain, and what the trainer's own process still pays."""

import os
import statistics
import tarfile
import threading
import time
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from itertools import islice

import feedline as fl
from bench.harness import Bench, dataset, workload
from bench.workloads import text


def with_cpu_times(side, times):
    """The side, noting the CPU time that this process spends on each call."""

    def timed():
        began = time.process_time()
        work = side()
        times.append(time.process_time() - began)
        return work

    return timed


def cpu_seconds_of_children():
    import psutil

    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


@workload("The text pipeline on 2 workers")
def packed(bench: Bench) -> None:
    """Workers are kept from round to round, as between epochs. The serial share is the trainer's part of all CPU time.

    No number of cores can make a job faster than that share allows, which gives the ceilings (Amdahl's law).
    """
    paths, buffer = text.corpus(bench.size(text.RECORDS)), bench.size(text.BUFFER)
    pipe, by_hand, trainer, shares = text.pipeline(paths, buffer), [], [], []
    with fl.Loader(pipe, workers=2, lanes=2, uneven="keep") as two, fl.Loader(pipe, workers=2) as one:

        def on_two_lanes():
            workers = cpu_seconds_of_children()
            work = with_cpu_times(lambda: text.tally(two), trainer)()
            shares.append(trainer[-1] / (trainer[-1] + cpu_seconds_of_children() - workers))
            return work

        sides = {
            "by hand": with_cpu_times(lambda: text.tally(text.by_hand(paths, buffer)), by_hand),
            "no workers": lambda: text.tally(fl.Loader(pipe)),
            "2 lanes": on_two_lanes,
            "1 lane": lambda: text.tally(one),
        }
        race = bench.race(sides, unit="tokens", rounds=5)
    race.rate("2 lanes", "no workers", at_least=1.25)
    race.rate("1 lane", "no workers", at_least=0.9)
    ratios = [ours / theirs for ours, theirs in zip(trainer[1:], by_hand[1:], strict=True)]
    bench.value("trainer's CPU time on 2 lanes over the hand-written loop's", ratios, "x", at_most=0.4)
    share = bench.value("serial share", [100 * share for share in shares[1:]], "%") / 100
    for cores in (16, 96):
        bench.value(f"ceiling on {cores} cores, in cores' worth", 1 / (share + (1 - share) / cores), "x")


def same(item):
    return item


def count(items):
    return sum(1 for _ in items)


@workload("map of a trivial function, on 2 workers against none")
def trivial(bench: Bench) -> None:
    """Items reach the consumer one by one, so there is no batch to spread any cost over."""
    sources = {
        "integers": fl.items(range(bench.size(2_000_000))),
        "JSON records": fl.read_jsonl(text.corpus(bench.size(text.RECORDS))),
    }
    for name, source in sources.items():
        with fl.Loader(source.map(same), workers=2) as loader:
            alone = fl.Loader(source.map(same))
            race = bench.race({name: partial(count, loader), f"{name}, no workers": partial(count, alone)}, rounds=5)
        race.rate(name, f"{name}, no workers", at_least=0.9)


def busy(turns):
    total = 0
    for n in range(turns):
        total += n
    return total


def busy_for(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        busy(200)


def _hand_written_dataset(paths, buffer):
    from torch.utils.data import IterableDataset

    class Batches(IterableDataset):
        def __iter__(self):
            return text.by_hand(paths, buffer, 32)

    return Batches()


@workload("A step of 5 ms that holds the GIL, fed 32 rows by 1 worker")
def beside_a_step(bench: Bench) -> None:
    """The step is a fixed amount of pure Python, so whatever else takes the GIL lengthens it.

    It lasts 5 ms only while the machine keeps the speed that it had at the start.
    """
    seconds = statistics.median(_seconds(partial(busy, 100_000)) for _ in range(21))
    _race_beside(bench, partial(busy, int(100_000 * 0.005 / seconds)))


@workload("The same with a step that ends after 5 ms of its thread's CPU time")
def beside_a_clocked_step(bench: Bench) -> None:
    """This step keeps its length at any speed of the machine, so it cannot show that a loader slows the CPU itself."""
    _race_beside(bench, partial(busy_for, 0.005))


def _race_beside(bench, step):
    """Each loader is read without a break, after its first batches. DataLoader's worker runs the hand-written loop."""
    from torch.utils.data import DataLoader

    paths, buffer, steps = text.corpus(bench.size(text.RECORDS)), bench.size(text.BUFFER), bench.size(200, quick=10)

    def train(batches):
        return len([step() for _ in islice(batches, steps)])

    with ExitStack() as stack:
        ours = stack.enter_context(fl.Loader(text.pipeline(paths, buffer, 32), workers=1))
        peer = iter(DataLoader(_hand_written_dataset(paths, buffer), batch_size=None, num_workers=1))
        sides = {
            "the step alone": partial(train, range(steps)),
            "feedline": partial(train, stack.enter_context(iter(ours))),
            "DataLoader": partial(train, peer),
        }
        race = bench.race(sides, unit="steps", rounds=5)
    race.time("feedline", "the step alone", at_most=1.15)
    race.time("DataLoader", "the step alone")


def _seconds(fn):
    began = time.perf_counter()
    fn()
    return time.perf_counter() - began


def _write_videos(folder, count, size):
    data = os.urandom(size)
    with tarfile.open(folder / "videos.tar", "w") as tar:
        for n in range(count):
            member = tarfile.TarInfo(f"{n:04}.mp4")
            member.size = size
            tar.addfile(member, BytesIO(data))


def _peak_megabytes(pipe, count):
    """The most that this process and all its workers held together, sampled every 10 ms. Shared pages count once."""
    import psutil

    own, done, peak = psutil.Process(), threading.Event(), [0]

    def watch():
        while not done.wait(0.01):
            try:
                peak[0] = max(peak[0], sum(each.memory_full_info().pss for each in (own, *own.children(True))))
            except psutil.Error:
                continue

    (watcher := threading.Thread(target=watch)).start()
    with fl.Loader(pipe, workers=2) as loader:
        found = sum(len(batch) for batch in loader)
    done.set()
    watcher.join()
    if found != count:
        raise ValueError(f"{found} samples came, and not {count}.")
    return peak[0] / 1e6


def _memory_with_videos(path, count, through_generator):
    samples = fl.read_webdataset(path)
    source = fl.items(lambda: iter(samples)) if through_generator else samples
    return _peak_megabytes(source.map(lambda sample: len(sample["mp4"])).batch(16).collate(), count)


@workload("60 samples of 30 MB through a map, batch(16) and collate, on 2 workers")
def large_samples(bench: Bench) -> None:
    """In a new process. A user's generator stays in the trainer's process, so its samples have to be sent."""
    from bench.processes import call_apart

    count, size = bench.size(60, quick=20), bench.size(30_000_000, quick=300_000)
    path = str(dataset(f"videos-{count}-{size}", lambda folder: _write_videos(folder, count, size)) / "videos.tar")
    for name, through_generator in (("from a shard", False), ("from a generator", True)):
        peak = call_apart(_memory_with_videos, path, count, through_generator)
        bench.value(f"peak memory of all processes, {name}", peak, "MB", at_most=800)
