"""The tuners and the chunk sizer, against model pools on a model clock."""

from types import SimpleNamespace

import pytest

from feedline.run.parallel.chunk_size import ChunkSizer
from feedline.workers import tuning
from feedline.workers.tuning import ThreadTuner, Tuner


class Machine:
    """An item takes `wait` seconds, and `cpu` seconds on at most `cores` cores. The consumer needs `step` for each."""

    def __init__(self, monkeypatch, size):
        self.size, self.now, self.used = size, 0.0, 0.0
        clocks = SimpleNamespace(perf_counter=lambda: self.now, process_time=lambda: self.used)
        monkeypatch.setattr(tuning, "time", clocks)

    def resize(self, size):
        self.size = size

    def run(self, tuner, seconds, *, wait=0.0, cpu=0.0, cores=1, step=0.0):
        """The size in force for each item."""
        sizes, end = [], self.now + seconds
        while self.now < end:
            gap = max((wait + cpu) / self.size, cpu / cores)
            self.now += max(gap, step)
            self.used += cpu
            sizes.append(self.size)
            tuner.observe(1, gap * self.size if gap >= step else wait + cpu, max(0.0, gap - step))
        return sizes


@pytest.mark.parametrize(
    ("work", "best"),
    [
        ({"wait": 0.005, "cpu": 1e-5}, {128}),
        ({"cpu": 0.001, "cores": 16}, {16}),
        ({"cpu": 0.001, "cores": 1}, {1}),
        ({"wait": 0.007, "cpu": 0.001, "cores": 1}, {8}),
    ],
    ids=["waiting", "releases the GIL", "holds the GIL", "waits, then holds the GIL"],
)
def test_threads_settle_at_the_size_that_the_work_can_use(monkeypatch, work, best):
    machine = Machine(monkeypatch, 4)
    tuner = ThreadTuner(machine, 128, cpus=16)
    machine.run(tuner, 3, **work)
    sizes = machine.run(tuner, 3, **work)
    assert sum(size in best for size in sizes) > 0.9 * len(sizes)


def test_threads_keep_to_this_ranks_share_of_the_cpus(monkeypatch):
    machine = Machine(monkeypatch, 4)
    assert max(machine.run(ThreadTuner(machine, 128, cpus=8), 3, cpu=0.001, cores=64)) == 8


def test_processes_grow_to_the_limit_and_shrink_when_the_consumer_is_the_slow_one(monkeypatch):
    machine = Machine(monkeypatch, 4)
    tuner = Tuner(machine, 24)
    assert machine.run(tuner, 2, cpu=0.01, cores=64)[-1] == 24
    assert machine.run(tuner, 15, cpu=0.01, cores=64, step=0.01)[-1] == 24
    assert machine.run(tuner, 100, cpu=0.01, cores=64, step=0.01)[-1] == 3


def test_processes_that_keep_up_do_not_grow(monkeypatch):
    machine = Machine(monkeypatch, 4)
    assert set(machine.run(Tuner(machine, 24), 5, cpu=0.01, cores=64, step=0.003)) == {4}


@pytest.mark.parametrize(
    ("seconds", "nbytes", "workers", "handover", "limit", "size"),
    [
        (1 / 1024, 0, 2, 0.0, 10**9, 10),
        (0.5, 0, 2, 0.0, 10**9, 1),
        (1e-7, 0, 2, 0.0, 10**9, 1024),
        (1e-5, 2**20, 2, 0.0, 10**9, 4),
        (1 / 1024, 0, 10, 300e-6, 10**9, 102),
        (1e-4, 0, 4, 0.0, 128, 16),
        (1e-7, 0, 4, 0.0, 128, 64),
    ],
)
def test_chunks_follow_time_bytes_workers_and_the_window(seconds, nbytes, workers, handover, limit, size):
    sizer, pool = ChunkSizer(1024, limit), SimpleNamespace(size=workers, handover=handover)
    for _ in range(100):
        sizer.observe(sizer.size, SimpleNamespace(seconds=seconds * sizer.size, nbytes=nbytes * sizer.size), pool)
    assert sizer.size == size


@pytest.mark.parametrize(("seconds", "nbytes", "size"), [(1 / 1024, 0, 32), (1 / 1024, 2**20, 4), (1 / 8, 0, 4)])
def test_chunks_grow_to_the_consumers_batch_within_their_limits(seconds, nbytes, size):
    sizer, pool = ChunkSizer(1024, 10**9, batch=32), SimpleNamespace(size=2, handover=0.0)
    for _ in range(100):
        sizer.observe(sizer.size, SimpleNamespace(seconds=seconds * sizer.size, nbytes=nbytes * sizer.size), pool)
    assert sizer.size == size


@pytest.mark.parametrize(
    ("batch", "batch_bytes", "size"), [(1, 2**25, 4), (20, 2**25, 20), (99, 2**25, 32), (20, 0, 4)]
)
def test_a_chunk_of_large_results_grows_to_a_batch_if_the_limit_in_bytes_allows(batch, batch_bytes, size):
    sizer, pool = ChunkSizer(16_384, 10**9, batch, batch_bytes), SimpleNamespace(size=2, handover=3e-4)
    for _ in range(10):
        sizer.observe(sizer.size, SimpleNamespace(seconds=1e-3 * sizer.size, nbytes=2**20 * sizer.size), pool)
    assert sizer.size == size
