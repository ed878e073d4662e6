import asyncio
import threading
import time

import pytest

from feedline.workers.eventloop import AsyncPool
from feedline.workers.pool import Cancelled, Job, Lost
from feedline.workers.threads import ThreadPool
from tests.workers.probes import CALL, run, until


async def await_call(function, beacon):
    beacon[0], beacon[1], beacon[2] = 4, 1, 77
    return await function()


AWAIT = Job(await_call, "await")


def test_threads_start_as_needed_up_to_the_size_and_end_on_close():
    before = set(threading.enumerate())
    pool = ThreadPool(4)
    run(pool, int)
    assert len(set(threading.enumerate()) - before) == 1
    barrier = threading.Barrier(4)
    assert {ticket.result() for ticket in [pool.submit(CALL, barrier.wait) for _ in range(12)]} == {0, 1, 2, 3}
    assert len(set(threading.enumerate()) - before) == 4
    pool.close()
    assert set(threading.enumerate()) <= before


def test_a_thread_whose_start_was_interrupted_ends_with_the_pool(monkeypatch):
    started, start = [], threading.Thread.start

    def interrupted(thread):
        start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    pool = ThreadPool(2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        pool.submit(CALL, int)
    pool.close()
    assert until(lambda: not started[0].is_alive())


def test_resizing_takes_effect_on_queued_work(closing):
    before = set(threading.enumerate())
    pool, barrier = closing(ThreadPool(1)), threading.Barrier(3)
    tickets = [pool.submit(CALL, barrier.wait) for _ in range(3)]
    pool.resize(3)
    assert {ticket.result() for ticket in tickets} == {0, 1, 2}
    pool.resize(1)
    assert until(lambda: run(pool, int) == 0 and len(set(threading.enumerate()) - before) == 1)


def test_cancelling_wakes_a_waiter_and_queued_work_never_runs(closing):
    pool, release, ran = closing(ThreadPool(1)), threading.Event(), []
    running, queued = pool.submit(CALL, release.wait), pool.submit(CALL, lambda: ran.append(1))
    queued.cancel()
    threading.Timer(0.01, running.cancel).start()
    with pytest.raises(Cancelled):
        running.result()
    release.set()
    assert run(pool, lambda: ran) == []


def test_a_stalled_thread_is_replaced_and_stops_at_its_next_item(closing):
    release, reached, ended = threading.Event(), [], threading.Event()

    def chunk(payload, beacon):
        try:
            for n in range(3):
                beacon[0] = n
                reached.append(n)
                if n == 1:
                    release.wait()
        finally:
            ended.set()

    pool = closing(ThreadPool(1, timeout=0.2))
    with pytest.raises(Lost, match=r"timeout=0\.2 s") as caught:
        pool.submit(Job(chunk, "chunk"), None).result()
    assert (caught.value.element, run(pool, int), pool.restarts) == (1, 0, 1)
    release.set()
    ended.wait()
    assert reached == [0, 1]


def test_each_thread_prepares_a_job_once_and_a_failure_keeps_its_type(closing):
    prepared, barrier = [], threading.Barrier(2)

    class Function:
        def prepare(self):
            prepared.append(threading.get_ident())

        def __call__(self, payload, beacon):
            return barrier.wait()

    pool, job = closing(ThreadPool(2)), Job(Function(), "job")
    for ticket in [pool.submit(job, None) for _ in range(6)]:
        ticket.result()
    assert len(prepared) == len(set(prepared)) == 2
    Function.prepare = lambda self: {}["model"]
    with pytest.raises(KeyError):
        pool.submit(Job(Function(), "job"), None).result()


@pytest.mark.parametrize(("kind", "job"), [(ThreadPool, CALL), (AsyncPool, AWAIT)])
def test_a_dropped_pool_ends_its_threads_and_a_closed_one_cancels(kind, job):
    before = set(threading.enumerate())
    pool = kind(2, timeout=5)
    with pytest.raises(ZeroDivisionError):
        pool.submit(job, lambda: 1 / 0).result()
    del pool
    until(lambda: set(threading.enumerate()) <= before)
    pool = kind(1)
    pool.close()
    with pytest.raises(Cancelled):
        pool.submit(job, int).result()


def test_at_most_size_coroutines_run_at_once_even_inside_a_running_loop(closing):
    pool, running, seen, barrier = closing(AsyncPool(3)), set(), [], asyncio.Barrier(3)

    async def visit():
        running.add(asyncio.current_task())
        seen.append(len(running))
        await barrier.wait()
        running.remove(asyncio.current_task())

    async def notebook_cell():
        for ticket in [pool.submit(AWAIT, visit) for _ in range(12)]:
            ticket.result()

    asyncio.run(notebook_cell())
    assert (len(seen), max(seen)) == (12, 3)


@pytest.mark.parametrize("how", ["timeout", "cancel", "close"])
def test_a_coroutine_that_is_given_up_gets_to_clean_up(closing, how):
    pool = closing(AsyncPool(1, timeout=0.1 if how == "timeout" else None))
    began, cleaned = threading.Event(), threading.Event()

    async def forever():
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.set()

    ticket = pool.submit(AWAIT, forever)
    began.wait()
    {"timeout": int, "cancel": ticket.cancel, "close": pool.close}[how]()
    with pytest.raises(Lost if how == "timeout" else Cancelled):
        ticket.result()
    assert cleaned.wait(30)


def test_a_coroutine_that_blocks_the_loop_still_times_out(closing):
    release = threading.Event()

    async def blocking():
        release.wait()

    began = time.monotonic()
    with pytest.raises(Lost):
        closing(AsyncPool(1, timeout=0.1)).submit(AWAIT, blocking).result()
    release.set()
    assert time.monotonic() - began >= 0.1
