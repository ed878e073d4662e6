import json
from collections import Counter, defaultdict
from itertools import islice

import pytest

import feedline as fl
from feedline.run.state_format import sealed
from feedline.testing import check_pipe
from tests.resuming import cut, rest, streamed

STOPS = ["first_exhausted", "all_exhausted", "cycle_until_all_exhausted", "never"]
ROWS = {"a": [0, 1, 2], "b": [10, 11, 12, 13], "c": [20, 21, 22]}


def by_source(pairs):
    found = defaultdict(list)
    for name, item in pairs:
        found[name].append(item)
    return found


def small(stop, **options):
    return fl.mix({name: fl.items(rows).shuffle().map(abs) for name, rows in ROWS.items()}, stop=stop, **options)


@pytest.mark.parametrize("stop", STOPS)
def test_one_stop_rule_holds_for_the_whole_stream_shuffled_on_workers_and_in_lanes(stop):
    workers = 2 * (stop == "cycle_until_all_exhausted")
    found = by_source(check_pipe(small(stop, tag=True), limit=40, workers=workers, lanes=2, cuts=4))
    passes = {name: len(found[name]) / len(rows) for name, rows in ROWS.items()}
    for name, rows in ROWS.items():
        for start in range(0, len(found[name]), len(rows)):
            one_pass = found[name][start : start + len(rows)]
            assert len(set(one_pass) & set(rows)) == len(one_pass)
    assert {
        "first_exhausted": min(passes.values()) < max(passes.values()) == 1,
        "all_exhausted": min(passes.values()) == max(passes.values()) == 1,
        "cycle_until_all_exhausted": min(passes.values()) >= 1 and 1 in passes.values(),
        "never": sum(map(len, found.values())) == 40,
    }[stop]


@pytest.mark.parametrize("stop", ["cycle_until_all_exhausted", "never"])
def test_a_source_that_starts_again_is_shuffled_again(stop):
    pipe = fl.mix({"short": fl.items(range(8)).shuffle(), "long": fl.items(range(60))}, stop=stop, tag=True)
    short = by_source(islice(pipe, 80))["short"]
    assert short[:8] != short[8:16]


def test_weights_are_shares_of_the_items_also_among_the_sources_that_are_left():
    sources = {"a": fl.items("a").cycle(), "b": fl.items("b" * 100), "c": fl.items("c").cycle(), "d": fl.items("d")}
    counts = Counter(islice(fl.mix(sources, {"a": 3, "b": 50, "c": 1, "d": 0}), 20_100))
    assert counts == pytest.approx({"a": 15_000, "b": 100, "c": 5_000}, rel=0.04)


def test_a_seeds_mixture_never_changes_and_ignores_the_order_of_the_dict():
    sources = {"b": fl.items("bbbbbb"), "a": fl.items("aaaaaa")}
    assert "".join(fl.mix(sources)) == "".join(fl.mix(dict(reversed(sources.items())))) == "aaaaababbbbb"
    assert "".join(fl.Loader(fl.mix(sources, seed=1), seed=5)) == "".join(fl.mix(sources, seed=1)) == "babbbbabaaaa"


@pytest.mark.parametrize("stop", STOPS)
def test_empty_sources_end_a_mix(stop):
    assert list(fl.mix({"a": fl.items([]), "b": fl.items("x").filter(str.isdigit)}, stop=stop)) == []


def test_only_a_mix_of_each_record_once_has_a_length():
    assert len(small("all_exhausted")) == 10
    retired = small("all_exhausted", weights={"a": 1, "b": 2, "c": 0})
    for pipe in [retired, *(small(stop) for stop in STOPS if stop != "all_exhausted")]:
        with pytest.raises(TypeError):
            len(pipe)


@pytest.mark.parametrize(
    ("weights", "text"),
    [
        ({"a": 1}, r"weights names \['a'\], and the sources are \['a', 'b'\]"),
        ({"a": 1, "b": 1, "c": 1}, "weights names"),
        ({"a": 1, "b": -1}, r"weights\['b'\] must be finite and 0 or more"),
        ({"a": 1, "b": float("nan")}, "must be finite"),
        ({"a": 1, "b": float("inf")}, "must be finite"),
        ({"a": 1, "b": "1"}, "must be a number"),
        ({"a": 1, "b": True}, "must be a number"),
        ({"a": 0, "b": 0}, "above 0"),
        ([1, 1], "must be a dict"),
    ],
)
def test_bad_weights_are_refused(weights, text):
    with pytest.raises((TypeError, ValueError), match=text):
        fl.mix({"a": fl.items("a"), "b": fl.items("b")}, weights)


def mixture(weights, after=lambda pipe: pipe, n=150, **options):
    sources = {name: streamed(range(n)).shuffle(5) for name in weights}
    return after(fl.mix(sources, weights, tag=True, **options))


def go_on(pipe, state, n=None, **options):
    with fl.Loader(pipe, **options) as loader:
        loader.load_state_dict(state, allow_changes=True)
        return list(islice(loader, n)), json.loads(json.dumps(loader.state_dict()))


def test_a_changed_mixture_needs_allow_changes_and_keeps_its_sources_and_stop_rule():
    _, state = cut(mixture({"a": 1, "b": 1}), 5)
    with pytest.raises(fl.StateError, match="allow_changes=True"):
        rest(mixture({"a": 1, "b": 2}), state)
    for pipe in (mixture({"a": 1}), mixture({"a": 1, "b": 1}, stop="first_exhausted")):
        with pytest.raises(fl.StateError):
            go_on(pipe, state)


def test_after_a_change_old_sources_go_on_where_they_were_and_a_retired_one_can_come_back():
    before, state = cut(mixture({"m": 1, "z": 1}), 60)
    during, state = go_on(mixture({"a": 3, "m": 1, "z": 0}), state, 80)
    after, _ = go_on(mixture({"a": 1, "m": 1, "z": 1}), state)
    assert Counter(name for name, _ in during) == pytest.approx({"a": 60, "m": 20}, abs=8)
    assert by_source(before + during + after) == by_source(mixture({"a": 1, "m": 1, "z": 1}))


def zipped_again(pipe):
    a, b = pipe.fork(2)
    return a.shuffle(20).zip(b).map(lambda pair: pair[0])


LATER = {
    "nothing": lambda pipe: pipe,
    "a shuffle": lambda pipe: pipe.shuffle(30),
    "reading ahead": lambda pipe: pipe.threadpool_map(tuple).shuffle(20).prefetch(30).shuffle(10),
    "buckets": lambda pipe: pipe.bucketbatch(1, batch_num=30).unbatch(),
    "a generator": lambda pipe: pipe.apply(iter),
    "a fork": zipped_again,
}
CHANGES = [{"b": 5, "c": 1}, {"a": 2, "b": 0, "c": 1}, {"a": 1, "b": 1, "c": 0}, {"a": 1, "b": 2, "c": 3}]


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("later", LATER)
def test_through_changes_in_a_row_every_record_comes_once_and_each_state_resumes_exactly(later, lanes):
    options = {"lanes": lanes, "uneven": "keep"}
    items, state = cut(mixture({"b": 1, "c": 1}, LATER[later]), 70, **options)
    for weights, n in zip(CHANGES, [3, 40, 0, 25], strict=True):
        pipe = mixture(weights, LATER[later])
        unbroken, _ = go_on(pipe, state, **options)
        some, state = go_on(pipe, state, n, **options)
        assert some + rest(pipe, state, **options) == unbroken
        items += some
    assert sorted(items + unbroken[n:]) == [(name, n) for name in "abc" for n in range(150)]


def test_a_change_holds_from_the_pass_of_a_cycle_that_it_was_made_in():
    def pipe(weights):
        return mixture(weights, lambda mixed: mixed.cycle(3).shuffle(10), n=20)

    before, state = cut(pipe({"a": 1, "b": 1}), 35)
    some, later = go_on(pipe({"a": 9, "b": 1}), state, 4)
    after, _ = go_on(pipe({"a": 9, "b": 1}), state)
    assert some + rest(pipe({"a": 9, "b": 1}), later) == after
    assert Counter(before + after) == {(name, n): 3 for name in "ab" for n in range(20)}
    assert before + after != list(pipe({"a": 1, "b": 1}))


def test_ranks_change_a_mixture_and_their_number_at_once():
    def pipe(weights):
        return mixture(weights, LATER["a shuffle"])

    first = [cut(pipe({"a": 1, "b": 1}), 30, rank=rank, world_size=2, lanes=4, uneven="keep") for rank in range(2)]
    state = fl.merge_states(state for _, state in first)
    second = [go_on(pipe(CHANGES[-1]), state, rank=rank, world_size=4, uneven="keep") for rank in range(4)]
    items = [item for items, _ in first + second for item in items]
    assert sorted(items) == [(name, n) for name in "abc" for n in range(150)]


def test_a_state_that_lacks_a_source_is_an_error_and_not_a_fresh_start():
    pipe = mixture({"a": 1, "b": 1})
    _, state = cut(pipe, 5)
    del state["position"]["mark"]["sources"]["b"]
    state = sealed(state)
    with pytest.raises(fl.StateError, match="lacks the key 'b'"):
        go_on(pipe, state)


@pytest.mark.parametrize("stop", ["all_exhausted", "cycle_until_all_exhausted"])
def test_a_mix_that_had_ended_into_a_buffer_stays_ended_after_a_change(stop):
    def pipe(weights):
        return mixture(weights, lambda mixed: mixed.shuffle(50), n=10, stop=stop)

    before, state = cut(pipe({"a": 1}), 3)
    some, state = go_on(pipe({"a": 1, "b": 1}), state, 2)
    after = rest(pipe({"a": 1, "b": 1}), state)
    assert before + some + after == list(pipe({"a": 1}))


@pytest.mark.parametrize("passed_over", [2, 511, 512, 3000])
def test_advancing_an_endless_mix_arrives_where_reading_does(passed_over):
    sources = {
        name: fl.items([f"{name}{n}" for n in range(size)]).shuffle() for name, size in {"a": 7, "b": 900}.items()
    }
    pipe = fl.mix(sources, fl.schedule({0: {"a": 1}, 100: {"a": 1, "b": 2}}), stop="never")
    read, advanced = fl.Loader(pipe, lanes=2), fl.Loader(pipe, lanes=2)
    expected = list(islice(read, passed_over + 50))[passed_over:]
    advanced.advance(passed_over)
    assert list(islice(advanced, 50)) == expected
    assert advanced.stats()["sources"] == read.stats()["sources"]
