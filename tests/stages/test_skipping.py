import json
from itertools import islice

import pytest

import feedline as fl
from tests.resuming import cut, rest, streamed


def failing(*bad):
    def parse(x):
        if x in bad:
            raise ValueError(f"bad {x}")
        return x

    return parse


@pytest.mark.parametrize("workers", [0, 2])
def test_a_skip_is_counted_and_logged_with_its_place(workers, caplog):
    with fl.Loader(fl.items(range(10)).map(failing(3), on_error="skip"), workers) as loader:
        assert list(loader) == [0, 1, 2, 4, 5, 6, 7, 8, 9]
        assert loader.stats()["skips"] == 1
    assert caplog.messages == ["map(parse) skipped an error. ValueError: bad 3 In map(parse), on item 3."]


def test_too_many_skips_raise_the_error():
    run = iter(fl.items(range(10)).map(failing(1, 2, 4), on_error="skip", max_skips=2))
    assert [next(run), next(run)] == [0, 3]
    with pytest.raises(ValueError, match="bad 4") as caught:
        next(run)
    assert "max_skips=2" in caught.value.__notes__[-1]


def test_the_limit_and_the_count_survive_a_resume():
    pipe = fl.items(range(10)).map(failing(1, 2, 7), on_error="skip", max_skips=2)
    loader = fl.Loader(pipe)
    loader.load_state_dict(cut(pipe, 3)[1])
    assert loader.stats()["skips"] == 2
    with pytest.raises(ValueError, match="bad 7"):
        list(loader)


def test_a_callable_sees_each_error_and_decides():
    seen = []
    assert list(fl.items(range(4)).map(failing(1, 2), on_error=lambda error: seen.append(str(error)))) == [0, 3]
    assert seen == ["bad 1", "bad 2"]
    with pytest.raises(ValueError, match="bad 1"):
        list(fl.items(range(4)).map(failing(1), on_error=lambda error: False))


def test_a_skip_takes_effect_when_the_consumer_reaches_it(caplog):
    pipe = fl.items(range(10)).map(failing(5), on_error="skip").threadpool_map(abs).prefetch(100)
    with fl.Loader(pipe) as loader:
        run = iter(loader)
        assert list(islice(run, 5)) == [0, 1, 2, 3, 4]
        assert (loader.stats()["skips"], caplog.messages) == (0, [])
        assert (next(run), loader.stats()["skips"]) == (6, 1)


def shuffled(*bad, cycles=1):
    return streamed(range(60)).map(failing(*bad), on_error="skip").cycle(cycles).shuffle(buffer_size=10)


@pytest.mark.parametrize(("after", "cycles"), [(25, 1), (55, 2)])
def test_a_replay_obeys_a_skip_whose_fault_has_passed(after, cycles, caplog):
    bad = (2, 30) if cycles == 1 else (2,)
    unbroken = list(shuffled(*bad, cycles=cycles))
    head, state = cut(shuffled(*bad, cycles=cycles), after)
    caplog.clear()
    loader = fl.Loader(shuffled(cycles=cycles))
    loader.load_state_dict(state)
    assert head + list(loader) == unbroken
    assert (loader.stats()["skips"], caplog.messages) == (2, [])


def test_a_new_fault_in_the_replayed_span_is_an_error():
    _, state = cut(shuffled(), 25)
    with pytest.raises(fl.StateError, match="bad 33"):
        rest(shuffled(33), state)


def test_the_state_keeps_only_the_skips_that_a_replay_can_meet():
    pipe = fl.items(range(20_000)).map(failing(*range(0, 20_000, 40)), on_error="skip").shuffle(buffer_size=50)
    _, state = cut(pipe, 19_000)
    assert len(json.dumps(state)) < 1000


@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_map_that_asked_for_it_has_its_errors_skipped(workers):
    before = fl.items(range(5)).map(failing(2)).map(abs, on_error="skip")
    after = fl.items(range(5)).map(abs, on_error="skip").map(failing(2))
    for pipe in before, after:
        with fl.Loader(pipe, workers) as loader, pytest.raises(ValueError, match="bad 2"):
            list(loader)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_pipe_that_is_used_twice_resumes_and_counts_the_skips_of_both_readings(prefetch):
    base = streamed(range(100)).map(failing(*range(0, 100, 7)), on_error="skip")
    pipe = base.concat(base).shuffle(20)
    unbroken = list(pipe)
    for after in range(0, 170, 5):
        head, state = cut(pipe, after, prefetch=prefetch)
        loader = fl.Loader(pipe)
        loader.load_state_dict(state)
        assert (head + list(loader), loader.stats()["skips"]) == (unbroken, 30)


def test_a_passing_fault_in_one_reading_costs_the_other_reading_no_record():
    faults = [ValueError("once")]

    def flaky(x):
        if x == 1 and faults:
            raise faults.pop()
        return x

    base = streamed(range(4)).map(flaky, on_error="skip")
    pipe = base.concat(base)
    head, state = cut(pipe.apply(iter), 2)
    assert head + rest(pipe.apply(iter), state) == [0, 2, 3, 0, 1, 2, 3]
