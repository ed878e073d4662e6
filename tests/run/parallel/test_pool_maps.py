import asyncio
import contextlib
import itertools
import os
import threading
import time

import pytest

import feedline as fl


def parallel(kind, pipe, fn, *arguments, **options):
    async def awaitable(*fields):
        await asyncio.sleep(0)
        return fn(*fields)

    method = getattr(pipe, kind)
    return method(awaitable if kind == "async_map" else fn, *arguments, **{"max_workers": 2, **options})


KINDS = pytest.mark.parametrize("kind", ["threadpool_map", "processpool_map", "async_map"])


@KINDS
def test_order_length_and_columns_are_those_of_map(kind):
    rows = fl.items([{"a": n, "b": 1} for n in range(300)])
    pipe = parallel(kind, rows, lambda a, b: time.sleep(0.002 * (a % 50 == 0)) or a + b, ["a", "b"], "sum")
    assert (len(pipe), list(pipe)) == (300, [{"a": n, "b": 1, "sum": n + 1} for n in range(300)])


@KINDS
@pytest.mark.parametrize("scheduled_tasks", [1, 7])
def test_no_more_than_scheduled_tasks_items_are_in_flight(kind, scheduled_tasks):
    read = []
    source = fl.items(range(1500 if kind == "threadpool_map" else 60)).map(lambda n: read.append(n) or n)
    ahead = [len(read) - n for n in parallel(kind, source, int, scheduled_tasks=scheduled_tasks)]
    assert max(ahead) <= scheduled_tasks


@KINDS
def test_an_error_comes_in_its_turn_with_its_type_and_place(kind):
    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        for item in parallel(kind, fl.items(range(500)), lambda n: n + 0 // (n - 321)):
            seen.append(item)
    assert seen == list(range(321))
    assert f"{kind}(" in caught.value.__notes__[0] and "321" in caught.value.__notes__[0]


@KINDS
def test_stop_iteration_in_the_function_is_an_error(kind):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(parallel(kind, fl.items(range(9)), lambda n: next(iter(())) if n == 5 else n))


@KINDS
def test_a_call_that_hangs_is_named_after_the_items_before_it(kind):
    async def wait(n):
        return await asyncio.sleep(100 * (n == 40), n)

    def block(n):
        while n == 40 and not os.environ.get("FEEDLINE_TEST_RELEASE"):
            time.sleep(0.01)
        return n

    seen = []
    pipe = getattr(fl.items(range(99)), kind)(wait if kind == "async_map" else block, max_workers=2)
    with pytest.MonkeyPatch.context() as patch:
        with pytest.raises(fl.WorkerError, match=rf"{kind}\((wait|block)\), on item 40\b.*timeout=0\.4 s"):
            for item in fl.Loader(pipe, timeout=0.4):
                seen.append(item)
        patch.setenv("FEEDLINE_TEST_RELEASE", "1")
        for thread in threading.enumerate():
            if thread.name == "feedline-worker":
                thread.join(1)
    assert seen == list(range(40))


def test_slow_calls_spread_over_all_threads_even_after_cheap_ones():
    barrier = threading.Barrier(16, timeout=30)
    pipe = fl.items(range(160)).threadpool_map(lambda n: n >= 96 and barrier.wait(), scheduled_tasks=32, max_workers=16)
    assert sorted(list(pipe)[96:]) == sorted(list(range(16)) * 4)


def test_several_pools_serve_one_pipeline_and_several_pipelines_at_once():
    pipe = fl.items(range(400)).threadpool_map(lambda n: n + 1).threadpool_map(str, max_workers="auto")
    assert list(zip(pipe, pipe, strict=True)) == [(str(n + 1),) * 2 for n in range(400)]


def test_each_thread_builds_its_own_function():
    numbers, barrier = itertools.count(), threading.Barrier(3, timeout=30)

    def build():
        number = next(numbers)
        return lambda item: (barrier.wait(), number)[1]

    pipe = fl.items(range(6)).threadpool_map(fl.per_worker(build), max_workers=3, scheduled_tasks=3)
    assert sorted(pipe) == [0, 0, 1, 1, 2, 2]


def test_closing_from_another_thread_ends_a_blocked_read():
    began, release = threading.Event(), threading.Event()
    run = iter(fl.items(range(3)).threadpool_map(lambda n: began.set() or release.wait()))
    closer = threading.Thread(target=lambda: (began.wait(), run.close(), release.set()))
    closer.start()
    with pytest.raises(fl.FeedlineError, match="closed"):
        next(run)
    closer.join()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_workers": 0}, ValueError, "max_workers must be 1 or more"),
        ({"max_workers": "all"}, ValueError, 'max_workers must be an integer or "auto"'),
        ({"max_workers": 2.0}, TypeError, "max_workers must be an integer"),
        ({"scheduled_tasks": 0}, ValueError, "scheduled_tasks must be 1 or more"),
    ],
)
def test_bad_sizes_are_refused_when_the_pipe_is_built(options, error, message):
    with pytest.raises(error, match=message):
        fl.items([]).threadpool_map(abs, **options)


def increment(box):
    box[0] += 1
    return box


def boxes(count):
    return fl.items(lambda: ([n] for n in range(count)))


def test_a_function_that_works_in_place_runs_once_for_each_item_in_a_replay():
    pipe = boxes(3000).threadpool_map(increment).shuffle(buffer_size=300)
    with iter(pipe) as run:
        head, state = list(itertools.islice(run, 2000)), run.state_dict()
    resumed = fl.Loader(pipe)
    resumed.load_state_dict(state)
    assert head + list(resumed) == list(boxes(3000).map(increment).shuffle(buffer_size=300))


@pytest.mark.parametrize("advance", [0, 12])
def test_a_timeout_on_a_thread_runs_no_item_twice_and_a_skipped_item_causes_none(advance):
    release, seen = threading.Event(), []

    def hang_once(box):
        if box[0] == 1010:
            release.wait()
        return increment(box)

    loader = fl.Loader(boxes(1100).threadpool_map(hang_once, max_workers=1, scheduled_tasks=512), timeout=0.5)
    run = iter(loader)
    try:
        seen += itertools.islice(run, 700)
        loader.advance(advance and 300 + advance)
        with contextlib.nullcontext() if advance else pytest.raises(fl.WorkerError, match=r"item 1,?010"):
            for box in run:
                seen.append(box)
    finally:
        release.set()
        loader.close()
    assert seen == [[n + 1] for n in ([*range(700), *range(1012, 1100)] if advance else range(1010))]
