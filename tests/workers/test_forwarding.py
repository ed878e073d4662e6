import os
import resource

import numpy as np
import psutil
import pytest

from feedline.workers.pool import Job
from feedline.workers.processes import ProcessPool
from tests.workers.probes import output_of, run, until

GRID = Job(lambda n, beacon: np.arange(n, n + 240_000).reshape(400, 600), "grid")
CALL = Job(lambda work, beacon: work[0](work[1]), "call", takes_results=True)

VIEWS = {
    "whole": (lambda grid: grid, True),
    "fortran": (lambda grid: grid.T, True),
    "rows": (lambda grid: grid[100:300], True),
    "strided": (lambda grid: grid[::-1, ::2], False),
    "a copy": (lambda grid: grid + 1, False),
}


@pytest.fixture(scope="module")
def pool():
    pool = ProcessPool(2)
    pool.start([GRID, CALL])
    yield pool
    pool.close()


@pytest.mark.parametrize("name", VIEWS)
def test_any_view_of_a_result_arrives_equal_and_those_in_one_piece_are_forwarded(pool, name):
    view, forwarded = VIEWS[name]
    arrays = [view(pool.submit(GRID, n, n % 2).result()) for n in range(4)]
    mixed = [arrays[0], np.ones(50_000), *arrays[1:], arrays[0][:1]]
    back = pool.submit(CALL, (list, mixed)).result()
    assert all(np.array_equal(*pair) for pair in zip(back, mixed, strict=True))
    assert (pool.bytes_spared(arrays[0]) > 0) == forwarded


def test_a_worker_may_change_and_keep_what_it_was_forwarded(pool):
    def double_and_keep(grid):
        grid *= 2
        np.kept_by_test = grid

    grid = pool.submit(GRID, 1, 0).result()
    pool.submit(CALL, (double_and_keep, grid), 1).result()
    assert grid[0, :3].tolist() == [1, 2, 3]
    grid[:] = 0
    assert pool.submit(CALL, (lambda _: np.kept_by_test[0, :3].tolist(), None), 1).result() == [2, 4, 6]


@pytest.mark.parametrize(("limit", "descriptors"), [(2**20, 6), (512, 4), (64, 2)])
def test_a_task_carries_each_descriptor_once_and_only_its_share_of_the_limit(pool, monkeypatch, limit, descriptors):
    """Linux refuses more descriptors in flight than the limit, though not to root."""
    grids = [pool.submit(GRID, 1000 * n).result() for n in range(6)]
    parts = [grid[row : row + 8] for row in range(0, 400, 8) for grid in grids]
    duplicated, dup = [], os.dup
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    monkeypatch.setattr(os, "dup", lambda fd: duplicated.append(fd) or dup(fd))
    sums = pool.submit(CALL, (lambda parts: [int(part.sum()) for part in parts], parts)).result()
    assert sums == [part.sum() for part in parts] and len(duplicated) == descriptors


def test_a_result_of_a_dead_worker_is_copied(closing):
    pool = closing(ProcessPool(1))
    pool.start([GRID, CALL])
    grid = pool.submit(GRID, 7).result()
    psutil.Process(run(pool, lambda: psutil.Process().pid)).kill()
    until(lambda: pool.bytes_spared(grid) < 0)
    assert pool.submit(CALL, (np.sum, grid)).result() == grid.sum()


def test_a_pool_with_no_such_job_keeps_no_descriptors(closing):
    pool = closing(ProcessPool(1))
    run(pool, int)
    before = psutil.Process().num_fds()
    grids = [pool.submit(GRID, n).result() for n in range(10)]
    assert psutil.Process().num_fds() <= before and pool.bytes_spared(grids[0]) < 0


def test_segments_leave_most_of_a_low_limit_on_open_files_to_the_program():
    (line,) = output_of(f"""
        import resource, numpy as np, psutil
        from feedline.workers.pool import Job
        from feedline.workers.processes import ProcessPool

        resource.setrlimit(resource.RLIMIT_NOFILE, (80, {resource.getrlimit(resource.RLIMIT_NOFILE)[1]}))
        job = Job(lambda grids, beacon: np.ones(50_000) + sum(grids), "add", takes_results=True)
        pool = ProcessPool(1)
        grids = [pool.submit(job, []).result() for _ in range(30)]
        print(psutil.Process().num_fds(), sum(pool.bytes_spared(grid) > 0 for grid in grids), end=" ")
        print(int(pool.submit(job, grids).result().min()))
    """)
    descriptors, forwarded, total = map(int, line.split())
    assert descriptors <= 22 and 5 < forwarded < 30 and total == 31
