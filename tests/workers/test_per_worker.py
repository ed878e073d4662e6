import itertools
import os
import threading

import pytest

from feedline.workers.per_worker import per_worker
from feedline.workers.pool import Job
from feedline.workers.threads import ThreadPool
from tests.workers.probes import CALL, run


def numbered():
    numbers = itertools.count()
    return per_worker(lambda: lambda number=next(numbers): number)  # noqa: B008


def test_threads_outside_a_pool_share_one_function():
    function, seen = numbered(), []
    thread = threading.Thread(target=lambda: seen.append(function()))
    thread.start()
    thread.join()
    assert [*seen, function(), function()] == [0, 0, 0]


def test_each_pool_thread_builds_its_own(closing):
    function, pool, barrier = numbered(), closing(ThreadPool(3)), threading.Barrier(3)
    tickets = [pool.submit(CALL, lambda: (barrier.wait(), function())[1]) for _ in range(9)]
    assert sorted(ticket.result() for ticket in tickets) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_a_process_builds_it_once_for_all_jobs_and_what_was_built_here_stays_here(pool):
    function = per_worker(lambda: lambda lock=threading.Lock(), built=os.urandom(8): (os.getpid(), built))  # noqa: B008
    function()
    jobs = [Job(lambda *_: function(), "first"), Job(lambda *_: function(), "second")]
    seen = {ticket.result() for ticket in [pool.submit(job, None) for job in jobs * 5]} | {run(pool, function)}
    assert len(seen) == len(dict(seen))
    assert os.getpid() not in dict(seen)


def test_a_factory_must_build_a_function():
    with pytest.raises(TypeError, match="built None, which is not callable"):
        per_worker(lambda: None)(1)
    with pytest.raises(TypeError, match="factory must be callable"):
        per_worker(3)
