import json
import threading
from itertools import islice

import pytest

import feedline as fl
from feedline.testing import check_pipe


def counting(calls, source):
    return source.map(lambda item: calls.append(item) or item)


def test_later_epochs_come_from_memory_in_the_order_of_epoch_0():
    calls = []
    source = fl.items(range(20)).shuffle().random_map(lambda n, rng: (n, int(rng.integers(1000))))
    with fl.Loader(counting(calls, source).in_memory_cache()) as loader:
        assert len(loader) == 20
        assert [list(loader) for _ in range(3)] == [list(source)] * 3
    assert len(calls) == 20
    with fl.Loader(source.in_memory_cache()) as cold:
        cold.set_epoch(2)
        assert list(cold) == list(source)


def test_it_serves_the_passes_of_a_cycle():
    calls = []
    assert list(counting(calls, fl.items("ab")).in_memory_cache().cycle(3)) == list("ababab")
    assert calls == ["a", "b"]


def test_a_pass_that_was_stopped_or_resumed_never_counts_as_the_whole():
    calls = []
    with fl.Loader(counting(calls, fl.items(range(5))).in_memory_cache()) as loader:
        assert list(islice(loader, 2)) == [0, 1]
        loader.load_state_dict(loader.state_dict())
        assert list(loader) == [2, 3, 4]
        calls.clear()
        assert list(loader) == list(loader) == calls == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("epoch", [0, 2])
def test_a_state_resumes_cold_and_warm_with_its_skips(epoch):
    source = fl.items(range(30)).map(lambda n: n // (n % 7 != 3), on_error="skip").shuffle(buffer_size=4)
    pipe = source.in_memory_cache().shuffle(buffer_size=3)
    with fl.Loader(pipe) as loader:
        for _ in range(epoch):
            list(loader)
        pairs = [(item, json.dumps(loader.state_dict())) for item in loader]
        assert sorted(item for item, _ in pairs) == [n for n in range(30) if n % 7 != 3]
        for cut, (_, state) in enumerate(pairs, 1):
            with fl.Loader(pipe) as cold:
                for resumed in (cold, loader):
                    resumed.load_state_dict(json.loads(state))
                    assert list(resumed) == [item for item, _ in pairs[cut:]]


def test_an_error_that_was_skipped_once_stays_skipped_after_a_resume():
    failing = {2}
    pipe = fl.items(range(8)).map(lambda n: n // (n not in failing), on_error="skip").in_memory_cache()
    with fl.Loader(pipe) as loader:
        assert list(loader) == [0, 1, 3, 4, 5, 6, 7]
        assert list(islice(loader, 4)) == [0, 1, 3, 4]
        state = json.dumps(loader.state_dict())
    failing.clear()
    with fl.Loader(pipe) as loader:
        loader.load_state_dict(json.loads(state))
        assert list(loader) == [5, 6, 7]


@pytest.mark.parametrize("now_dropped", [{0, 1}, {2, 3, 4, 5, 6, 7}])
def test_an_input_that_does_not_repeat_itself_is_refused(now_dropped):
    dropped = {1}
    pipe = fl.items(range(8)).filter(lambda n: n not in dropped).in_memory_cache()
    with fl.Loader(pipe) as loader, fl.Loader(pipe) as cold:
        list(loader)
        assert list(islice(loader, 3)) == [0, 2, 3]
        dropped |= now_dropped
        cold.load_state_dict(loader.state_dict())
        with pytest.raises(fl.StateError, match="did not repeat its first 3 items"):
            list(cold)


def test_reading_ahead_to_the_end_does_not_hide_a_skip_from_later_states():
    ended = threading.Event()

    def numbers():
        yield from range(6)
        ended.set()

    pipe = fl.items(numbers).map(lambda n: n // (n != 3), on_error="skip").in_memory_cache().prefetch(100)
    with fl.Loader(pipe) as loader, fl.Loader(pipe) as cold:
        run = iter(loader)
        assert next(run) == 0 and ended.wait(30)
        assert list(islice(loader, 4)) == [0, 1, 2, 4]
        cold.load_state_dict(loader.state_dict())
        assert list(cold) == [5]


@pytest.mark.parametrize("limit", [3, fl.BufferSpec(None, max_bytes=30)])
def test_a_full_cache_raises(limit):
    assert len(list(fl.items([bytes(10)] * 3).in_memory_cache(limit))) == 3
    with pytest.raises(BufferError, match=r"in_memory_cache\(.*\) is full after 3 items"):
        list(fl.items([bytes(10)] * 4).in_memory_cache(limit))


def test_a_cached_branch_of_a_fork_does_not_hold_the_other_back():
    left, right = fl.items(range(20)).fork(2, buffer_size=2)
    with fl.Loader(left.in_memory_cache().zip(right)) as loader:
        assert list(loader) == list(loader) == [(n, n) for n in range(20)]


def test_it_keeps_every_promise():
    pipe = fl.items(range(9)).shuffle().map(str).in_memory_cache().shuffle(buffer_size=3)
    assert sorted(check_pipe(pipe, lanes=2, cuts=4)) == list("012345678")


@pytest.mark.parametrize("later", [lambda pipe: pipe, lambda pipe: pipe.apply(iter)])
def test_a_cached_mix_changes_its_weights_only_between_epochs(later):
    def loader(weight):
        sources = {"a": fl.items(range(20)), "b": fl.items(range(20, 40))}
        return fl.Loader(later(fl.mix(sources, {"a": 1, "b": weight}).in_memory_cache()))

    first, changed = loader(1), loader(5)
    first.advance(9)
    with pytest.raises(fl.StateError, match="only between epochs"):
        changed.load_state_dict(first.state_dict(), allow_changes=True)
    list(first)
    changed.load_state_dict(first.state_dict(), allow_changes=True)
    assert sorted(changed) == list(range(40))
