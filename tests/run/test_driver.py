import json
import signal
import threading

import pytest

import feedline as fl
from tests.resuming import rest, streamed


def test_after_an_error_a_run_never_reports_a_clean_end_and_its_state_holds():
    run = iter(fl.items([1, 2, 0, 4]).map(lambda x: 4 // x))
    assert [next(run), next(run)] == [4, 2]
    with pytest.raises(ZeroDivisionError):
        next(run)
    for _ in range(2):
        with pytest.raises(fl.FeedlineError, match="failed with ZeroDivisionError after 2 items"):
            next(run)
    assert rest(fl.items([1, 2, 0, 4]), run.state_dict()) == [0, 4]


def test_a_closed_run_keeps_its_state_and_does_not_pass_for_finished():
    run = iter(fl.items(range(4)))
    next(run)
    run.close()
    with pytest.raises(fl.FeedlineError, match="closed"):
        next(run)
    assert rest(fl.items(range(4)), run.state_dict()) == [1, 2, 3]


def test_a_finished_run_stays_finished():
    run = iter(fl.items("a"))
    assert (list(run), list(run), run.state_dict()["epoch"]) == (["a"], [], 1)


def test_a_signal_handler_in_the_middle_of_a_batch_sees_the_last_one_handed_over():
    def build(fn):
        return streamed(range(400)).shuffle(20).map(fn).batch(4)

    handed, saves = [], []
    run = iter(build(lambda x: x if x % 37 else signal.raise_signal(signal.SIGUSR1) or x))
    previous = signal.signal(signal.SIGUSR1, lambda *_: saves.append((len(handed), run.state_dict())))
    try:
        for batch in run:
            handed.append(batch)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(saves) == 11
    for count, state in saves:
        assert rest(build(abs), json.loads(json.dumps(state))) == handed[count:]


def test_closing_from_another_thread_wakes_a_waiting_consumer():
    entered, release = threading.Event(), threading.Event()
    run = iter(fl.items([1]).threadpool_map(lambda _: entered.set() or release.wait(60)))
    closer = threading.Thread(target=lambda: entered.wait(60) and run.close())
    closer.start()
    try:
        with pytest.raises(fl.FeedlineError, match="closed"):
            next(run)
    finally:
        release.set()
        closer.join()
