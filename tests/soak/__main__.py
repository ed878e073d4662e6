"""Kill workers and the trainer at random, break the network, and check each batch against an unbroken run.

A third of the time goes to short-lived trainers, each resumed with another number of workers. Then come two long-lived
ones, whose memory, descriptors and shared memory must stay flat: one whose workers are killed, and one whose workers
are left alone, since only an old worker can show a leak. Linux only, since it reads /proc.
Before that, random plans that branch and join are checked for half as long again, and so are the parsers and states.
A run of 300 s or more also passes each limit on files once, at its real size.
"""

import argparse
import queue
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import feedline as fl
from tests.io.remote.conftest import Server
from tests.model.__main__ import search
from tests.soak import limits, trainer

SHARDS = "{00..11}.tar"
HANG_SECONDS = 60
FAULTS = [500, 502, 503, "mute", ("drop", 100), ("drop", 150_000), ("stall", 50_000)]

# What the median may rise by, from the second quarter of a trainer's life to the fourth. A worker's heap and its slots
# grow until they fit its largest replies, of 8 MiB. The slots come and go with each worker that is replaced; to leak
# those of each dead one would add that much every few seconds.
TRAINER_GROWTH = {"trainer MB": 5, "descriptors": 4, "threads": 3, "shared memory MB": 75}
WORKER_GROWTH = {"worker MB": 10}


class Soak:
    def __init__(self, folder, server, rng, pace):
        self.folder, self.server, self.rng, self.pace = folder, server, rng, pace
        self.counts = Counter()
        samples = fl.items(range(1800)).map(lambda n: {"__key__": str(n), "bin": random.Random(n).randbytes(2048)})
        fl.write_shards(samples, f"{folder}/{{:02d}}.tar", max_items=150)
        for path in folder.glob("*.tar"):
            server.put(f"/{path.name}", path.read_bytes())
        server.on_request = self.maybe_break
        self.unbroken = trainer.digests(fl.Loader(trainer.batches(f"{folder}/{SHARDS}")))
        self.expected = []

    def maybe_break(self, request):
        if request.method == "GET" and self.rng.random() < 0.25:
            self.counts["network faults"] += 1
            self.server.faults[request.path].append(self.rng.choice(FAULTS))

    def check_batch(self, line, due):
        step, digest = int(line.split()[0]), line.split()[1]
        assert step in due, f"Step {step} came where {due} was due."
        if step == len(self.expected):
            self.expected.append(next(self.unbroken))
        assert digest == self.expected[step], f"Batch {step} differs from the unbroken run's."
        self.counts["batches checked"] += 1
        return step

    def live(self, seconds, workers, kills_workers=True):
        """Run a trainer for that long from its first batch, kill it, and return what it used over time."""
        arguments = f"{self.server.url}/{SHARDS}", self.folder / "checkpoint.json", workers, self.pace
        job = psutil.Popen(
            [sys.executable, "-m", trainer.__name__, *map(str, arguments)], stdout=subprocess.PIPE, text=True
        )
        lines, usage = queue.SimpleQueue(), []
        threading.Thread(target=lambda: [*map(lines.put, job.stdout), lines.put(None)], daemon=True).start()
        due = range(max(0, len(self.expected) - 2 * trainer.SAVE_EVERY), len(self.expected) + 1)
        end = next_kill = next_look = None
        try:
            while end is None or time.monotonic() < end:
                line = next_line(lines)
                assert line is not None, f"The trainer ended by itself, with status {job.wait()}."
                step, now = self.check_batch(line, due), time.monotonic()
                due = [step + 1]
                if end is None:
                    end, next_kill, next_look = now + seconds, now + self.rng.uniform(0, 3), now
                if now >= next_look:
                    next_look = now + 0.25
                    with suppress(psutil.NoSuchProcess):
                        usage.append(usage_of(job))
                if kills_workers and now >= next_kill:
                    next_kill = now + self.rng.uniform(1, 5)
                    self.kill_a_worker(job)
            time.sleep(self.rng.uniform(0, 2 * self.pace))
        finally:
            orphans = job.children(recursive=True) if job.poll() is None else []
            with suppress(psutil.NoSuchProcess):
                job.kill()
            job.wait()
        self.counts["trainers killed"] += 1
        while (line := next_line(lines)) is not None and line.endswith("\n"):
            due = [self.check_batch(line, due) + 1]
        check_gone(orphans)
        return usage

    def kill_a_worker(self, job):
        with suppress(psutil.NoSuchProcess):
            if workers := job.children():
                self.rng.choice(workers).kill()
                self.counts["workers killed"] += 1


def next_line(lines):
    try:
        return lines.get(timeout=HANG_SECONDS)
    except queue.Empty:
        raise AssertionError(f"No batch came for {HANG_SECONDS} s.") from None


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def check_gone(workers):
    deadline = time.monotonic() + 10
    while left := list(filter(is_alive, workers)):
        assert time.monotonic() < deadline, f"Workers outlived their trainer: {left}"
        time.sleep(0.05)


def usage_of(job):
    def private_megabytes(process):
        memory = process.memory_info()
        return (memory.rss - memory.shared) / 1e6

    mappings = [line.split() for line in Path(f"/proc/{job.pid}/maps").read_text().splitlines()]
    shared = [[int(edge, 16) for edge in fields[0].split("-")] for fields in mappings if fields[1].endswith("s")]
    return {
        "trainer MB": private_megabytes(job),
        "worker MB": max(map(private_megabytes, job.children()), default=0),
        "descriptors": job.num_fds(),
        "threads": job.num_threads(),
        "shared memory MB": sum(end - start for start, end in shared) / 1e6,
    }


def check_flat(usage, allowances):
    quarter = len(usage) // 4
    grown = []
    for name, allowed in allowances.items():
        early, late = (statistics.median(look[name] for look in usage[k * quarter :][:quarter]) for k in (1, 3))
        print(f"{name}: {early:.1f} early, {late:.1f} late")
        grown += [name] * (late > early + allowed)
    assert not grown, f"Not flat: {', '.join(grown)}."


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="how long to run, 20 at least (default: 600)")
    parser.add_argument("--seed", type=int, default=0, help="for the faults; timing varies them too (default: 0)")
    parser.add_argument("--pace", type=float, default=0.02, help="seconds that a training step takes (default: 0.02)")
    options = parser.parse_args()
    if options.seconds < 20:
        parser.error("--seconds must be 20 or more")

    assert not search(options.seconds / 2, 1000 + options.seed * 10**6), "Some random plans failed."
    fuzz = ["-m", "tests.io.fuzz", "--seconds", str(options.seconds / 2), "--first", str(1000 + options.seed * 10**6)]
    assert not subprocess.run([sys.executable, *fuzz]).returncode, "Some generated files were misread."
    if options.seconds >= 300:
        assert all(list(map(limits.passes, limits.CASES))), "Some limits did not hold."
    rng, third, start = random.Random(options.seed), options.seconds / 3, time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Server() as server:
        soak, workers = Soak(Path(folder), server, rng, options.pace), 0
        while time.monotonic() - start < third:
            workers = rng.choice([count for count in range(5) if count != workers])
            soak.live(rng.uniform(0, min(12, third / 3)), workers)
            print(f"{time.monotonic() - start:4.0f} s  {workers} workers  step {len(soak.expected):,}", flush=True)
        print(f"One trainer for {third:.0f} s, whose workers are killed", flush=True)
        check_flat(soak.live(third, 2), TRAINER_GROWTH)
        print(f"One trainer for {third:.0f} s, whose workers are left alone", flush=True)
        check_flat(soak.live(third, 2, kills_workers=False), TRAINER_GROWTH | WORKER_GROWTH)
    print(", ".join(f"{count:,} {what}" for what, count in sorted(soak.counts.items())))
    assert len(soak.counts) == 4, "Some kind of fault never happened. Run for longer."
    print("Every batch equalled the unbroken run's.")


if __name__ == "__main__":
    main()
