import gc
import sys
import threading

import pytest

import feedline as fl
from tests.resuming import Counter, cut, rest


def reads_after_one_item(depth, expected, item=0):
    """How many items the thread reads while the consumer holds still after its first."""
    read, reached = [], threading.Event()

    def generate():
        while True:
            read.append(1)
            if len(read) == expected:
                reached.set()
            yield item

    with iter(fl.items(generate).prefetch(depth)) as run:
        next(run)
        assert reached.wait(30)
    return len(read)


def test_the_thread_reads_ahead_by_the_depth():
    assert reads_after_one_item(5, 6) == 6


def test_a_limit_in_bytes_stops_it_sooner():
    assert reads_after_one_item(fl.BufferSpec(100, max_bytes=3000), 4, b"x" * 1000) == 4


def test_the_state_is_the_consumers_however_far_the_reader_has_run():
    pipe = fl.items(range(5000)).map(abs).prefetch(1000)
    assert rest(pipe, cut(pipe, 200)[1]) == list(range(200, 5000))


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_an_error_waits_for_its_turn(error):
    def generate():
        yield from "ab"
        raise error

    run = iter(fl.items(generate).prefetch(10))
    assert [next(run), next(run)] == ["a", "b"]
    with pytest.raises(error):
        next(run)


def test_dropping_a_run_ends_its_threads():
    before = set(threading.enumerate())
    run = iter(fl.items("a").cycle().prefetch(2).threadpool_map(str).prefetch(2))
    next(run)
    started = set(threading.enumerate()) - before
    del run
    for thread in started:
        thread.join(30)
    assert started
    assert not any(thread.is_alive() for thread in started)


def test_closing_stops_a_thread_that_searches_an_endless_pipe_in_vain():
    before = set(threading.enumerate())
    with iter(fl.items(range(5)).cycle().enumerate().filter(lambda pair: pair[0] == 0).prefetch(2)) as run:
        assert next(run) == (0, 0)
    assert set(threading.enumerate()) <= before


def test_a_keyboard_interrupt_as_any_function_begins_leaves_no_thread_and_an_exact_state():
    pipe, before = fl.items(range(6)).prefetch(2), set(threading.enumerate())
    for calls in range(1, 16):
        run, left = iter(pipe), [calls]
        seen = [next(run)]

        def interrupt(frame, event, argument, left=left):
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt

        tracer = sys.gettrace()
        gc.disable()  # A finalizer that the collector ran would get the interrupt, and Python would discard it.
        try:
            with pytest.raises(KeyboardInterrupt):
                sys.settrace(interrupt)
                seen.extend(run)
        finally:
            sys.settrace(tracer)
            gc.enable()
        run.close()
        assert seen + rest(pipe, run.state_dict()) == list(range(6))
        assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("ahead", [lambda pipe: pipe.prefetch(2), lambda pipe: pipe.threadpool_map(abs)])
def test_a_state_knows_that_the_source_has_ended_once_the_consumer_has_met_its_end(ahead):
    _, state = cut(ahead(fl.items(Counter(5))).batch(3), 2)
    assert state["position"]["mark"]["mark"]["ended"] is True
