import gc
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import feedline as fl
from tests.resuming import Spy

pytestmark = pytest.mark.filterwarnings("error")


def test_branches_iterated_apart_share_one_pass_through_later_stages():
    spy = Spy()
    a, b, c = fl.items(range(4)).map(spy).fork(3)
    assert list(a.map(str)) == ["0", "1", "2", "3"]
    assert list(b.batch(2).zip(c)) == [([0, 1], 0), ([2, 3], 1)]
    assert spy.seen == [0, 1, 2, 3]


def test_the_sixth_read_overflows_a_buffer_of_five_and_the_other_branch_loses_nothing():
    a, b = fl.items(range(9)).fork(2, 5)
    run = iter(a)
    assert list(islice(run, 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(BufferError, match="branch 0 is 5 items ahead of branch 1"):
        next(run)
    assert list(b) == list(range(9))


def test_iter_on_an_unread_branch_restarts_nothing():
    a, b = fl.items(range(4)).fork(2)
    first = iter(a)
    assert next(first) == 0
    iter(b)
    assert (next(iter(b)), next(first)) == (0, 1)


def test_iter_on_a_read_branch_restarts_all_with_one_warning_and_old_iterators_follow():
    a, b = fl.items(range(4)).fork(2)
    old_a, old_b = iter(a), iter(b)
    assert [next(old_a), next(old_a), next(old_b)] == [0, 1, 0]
    with pytest.warns(UserWarning, match="^Some child DataPipes are not exhausted") as caught:
        new_a = iter(a)
    assert [warning.filename for warning in caught] == [__file__]
    assert list(old_b) == list(new_a) == [0, 1, 2, 3]


def test_a_restart_after_all_branches_have_ended_gives_no_warning():
    spy = Spy()
    a, b = fl.items(range(3)).map(spy).demux(2, lambda x: x % 2)
    for _ in range(2):
        assert (list(a), list(b)) == ([0, 2], [1])
    assert spy.seen == [0, 1, 2] * 2


@pytest.mark.parametrize("chain", [lambda pipe: pipe, lambda pipe: pipe.prefetch(5)])
def test_branches_can_be_read_from_threads(chain):
    spy = Spy()
    branches = fl.items(range(3000)).map(spy).fork(4, None)
    start = threading.Barrier(4)

    def read(branch):
        start.wait()
        return list(chain(branch))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, branches)) == [list(range(3000))] * 4
    assert spy.seen == list(range(3000))


def test_reading_ahead_on_bare_branches_does_not_overflow():
    a, b = fl.items(range(300)).fork(2, 2)
    assert list(zip(a.threadpool_map(str), b.prefetch(9), strict=True)) == [(str(n), n) for n in range(300)]


def test_a_fork_of_a_branch_shares_the_first_forks_pass():
    spy = Spy()
    a, b = fl.items(range(3)).map(spy).fork(2)
    c, d = b.fork(2)
    assert (list(a.zip(c)), list(d)) == ([(0, 0), (1, 1), (2, 2)], [0, 1, 2])
    assert spy.seen == [0, 1, 2]


def test_a_bare_branch_gives_what_it_gives_in_a_loader():
    a, _ = fl.items(range(30)).shuffle().fork(2)
    for pipe in (a.shuffle(5), a.zip(a), a.cycle(2)):
        with warnings.catch_warnings(action="ignore"):
            assert list(pipe) == list(fl.Loader(pipe))


def test_a_shared_pass_has_no_state_but_joined_branches_do():
    a, b = fl.items(range(3)).fork(2)
    with pytest.raises(fl.StateError, match="no state to save"):
        iter(a).state_dict()
    assert iter(a.zip(b)).state_dict()["position"] is None


def test_a_copy_of_the_plan_has_a_pass_of_its_own():
    a, _b = fl.items(range(3)).fork(2)
    run = iter(a)
    next(run)
    assert list(pickle.loads(pickle.dumps(a))) == list(a.replace_buffer(fl.DEFAULT_BUFFER, 7)) == [0, 1, 2]
    assert list(run) == [1, 2]


def test_dropping_the_branches_ends_their_pass():
    closed = threading.Event()

    def source():
        try:
            yield from range(100)
        finally:
            closed.set()

    a, b = fl.items(source).prefetch(2).fork(2)
    next(iter(a))
    assert not closed.is_set()
    del a, b
    gc.collect()
    assert closed.is_set()
