"""A filter or a tokenizer that has changed before a generator, or before a stage of the user's."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice

import pytest

import feedline as fl
from feedline.datapipes.iter import IterableWrapper, IterDataPipe
from feedline.extend import Cursor, Unary, attach
from tests.resuming import streamed
from tests.run.changes.test_changes import changed, job, rows_of, saved
from tests.run.lanes.test_order import in_turn, merged, ranks_of

pytestmark = pytest.mark.filterwarnings("ignore:uneven=", "ignore:A world size of")


def on_a_thread(items):
    with ThreadPoolExecutor(1) as thread:
        ahead = [thread.submit(next, items, None) for _ in range(300)]
        yield from filter(None, (item.result() for item in ahead))


def ahead_by_chance(items):
    held = []
    for item in items:
        held.append(item)
        while held and random.random() < 0.5:
            yield held.pop(0)
    yield from held


@pytest.mark.parametrize("generator", [on_a_thread, ahead_by_chance])
def test_a_generator_may_read_ahead_differently_in_a_replay_and_its_input_is_still_checked(generator):
    def pipe(length):
        return rows_of([length] * 60, range(60), split=True).apply(generator).shuffle(buffer_size=3)

    for steps in range(1, 20):
        seen, state = saved(pipe(30), steps)
        more, state = list(islice(loader := changed(pipe(30), state), 1)), loader.state_dict()
        assert seen + more + list(changed(pipe(30), state)) == list(pipe(30))
        with pytest.raises(fl.StateError, match="only between epochs"):
            list(changed(pipe(31), state))


@dataclass(frozen=True, eq=False)
class Markless(Unary):
    name = "markless"

    def open(self, ctx, mark):
        return Cursor(ctx.open(self.source).items)


def sums_of_forty(items):
    """How many items go into an output depends on what they are."""
    held = []
    for item in items:
        held.append(item)
        if sum(held) >= 40:
            yield held
            held = []
    yield held


READERS = {
    "apply": lambda pipe: pipe.apply(iter),
    "a generator that packs": lambda pipe: pipe.apply(sums_of_forty),
    "apply, apply": lambda pipe: pipe.apply(sums_of_forty).apply(iter),
    "apply, cache": lambda pipe: pipe.apply(iter).in_memory_cache(),
    "apply, cache, shuffle": lambda pipe: pipe.apply(iter).in_memory_cache().shuffle(buffer_size=4),
    "apply, cycle, apply": lambda pipe: pipe.header(4).apply(iter).cycle(9).apply(iter),
    "cache, apply": lambda pipe: pipe.in_memory_cache().apply(iter),
    "mix, apply": lambda pipe: fl.mix({"a": pipe, "b": fl.items(range(90))}).apply(iter),
    "no mark": lambda pipe: attach(pipe, Markless),
    "no mark, prefetch": lambda pipe: attach(pipe, Markless).prefetch(5),
}


def without(blocked, size=90):
    return streamed(range(size)).filter(lambda n: n not in blocked)


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"lanes": 2}], ids=str)
def test_another_filter_is_refused(name, options):
    before, after = READERS[name](without({1})), READERS[name](without({1, 2}))
    with fl.Loader(before, **options) as loader:
        seen, state, rest = list(islice(run := iter(loader), 20)), loader.state_dict(), list(run)
    assert len(seen) == 20
    assert list(changed(before, state)) == rest
    with pytest.raises(fl.StateError, match="only between epochs"):
        list(changed(after, state))


class Passing(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


def test_another_filter_before_a_users_datapipe_is_refused():
    def pipe(blocked):
        return Passing(IterableWrapper(range(50)).filter(lambda n: n not in blocked))

    seen, state = saved(pipe({1}), 10)
    assert seen + list(changed(pipe({1}), state)) == list(pipe({1}))
    with pytest.raises(fl.StateError, match="only between epochs"):
        list(changed(pipe({1, 2}), state))


def test_the_check_lasts_through_a_merge_and_a_second_save():
    def pipe(blocked):
        return without(blocked).apply(iter).apply(iter)

    loaders = ranks_of(pipe({1}), 2, uneven="keep")
    in_turn(loaders, 5)
    loaders = job(pipe({1}), 3, merged(loaders), uneven="keep")
    in_turn(loaders, 1)
    with pytest.raises(fl.StateError, match="only between epochs"):
        list(changed(pipe({1, 2}), merged(loaders), uneven="keep"))


def test_the_state_does_not_grow_with_the_passes_of_a_cycle():
    _, state = saved(without({1}, 4).apply(iter).cycle(), 3000)
    assert [len(entries) for entries in state["journals"]["0"].values()] == [3]


def test_an_input_that_cannot_repeat_itself_is_not_checked():
    draws = count()
    pipe = streamed(range(500)).filter(lambda _: next(draws) % 7).apply(iter).shuffle(4, checkpoint="items")
    _, state = saved(pipe, 10)
    assert len(list(changed(pipe, state))) > 400


@dataclass(frozen=True, eq=False)
class Peeking(Unary):
    name = "peeking"

    def open(self, ctx, mark):
        stream = ctx.open(self.source, mark)
        before_next = None

        def items():
            nonlocal before_next
            item = next(stream.items, None)
            while item is not None:
                before_next = stream.position()
                item, last = next(stream.items, None), item
                yield last

        return Cursor(items(), lambda: before_next or stream.position())


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("between", [lambda pipe: pipe, READERS["apply"]], ids=["alone", "after apply"])
def test_a_mix_may_get_new_weights_before_a_stage_that_has_looked_past_its_position(between, lanes):
    def pipe(weights):
        sources = {"a": fl.items(range(100)), "b": fl.items(range(100, 200))}
        return attach(between(fl.mix(sources, weights).filter(lambda n: n % 5)), Peeking)

    for steps in range(2, 30):
        seen, state = saved(pipe({"a": 9, "b": 1}), steps, lanes=lanes)
        rest = list(changed(pipe({"a": 1, "b": 9}), state))
        assert sorted(seen + rest) == [n for n in range(200) if n % 5]


def test_a_new_error_past_the_position_of_a_full_cache_is_skipped_with_a_warning(caplog):
    broken = set()
    pipe = streamed(range(50)).map(lambda n: n // (n not in broken), on_error="skip").filter(bool)
    pipe = pipe.apply(iter).in_memory_cache()
    with fl.Loader(pipe) as loader:
        list(loader)
        seen, state = list(islice(loader, 5)), loader.state_dict()
    broken.add(40)
    assert seen + list(changed(pipe, state)) == [n for n in range(1, 50) if n != 40]
    assert "ended before item 49. A newly skipped error" in caplog.text


def test_a_full_cache_serves_a_state_from_the_pass_that_filled_it():
    calls = []
    pipe = without({1}).map(lambda n: calls.append(n) or n).apply(iter).in_memory_cache()
    with fl.Loader(pipe) as loader:
        _, state, rest = next(run := iter(loader)), loader.state_dict(), list(run)
        calls.clear()
        loader.load_state_dict(state)
        assert list(loader) == rest
    assert not calls


def test_reading_ahead_holds_nothing_for_each_item_that_a_generator_reads():
    pipe = without({1}, 100_000).apply(lambda items: [sum(items)])
    tracemalloc.start()
    try:
        assert len(list(fl.Loader(pipe, prefetch=4))) == 1
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("before", [False, True])
def test_the_load_warns_that_a_function_before_a_generator_cannot_be_checked_in_full(before, caplog):
    numbers = streamed(range(50))
    pipe = numbers.map(abs).apply(sums_of_forty) if before else numbers.apply(sums_of_forty).map(list)
    changed(pipe, saved(pipe, 3)[1])
    assert ("What apply(sums_of_forty) has made of its input cannot be seen" in caplog.text) == before
