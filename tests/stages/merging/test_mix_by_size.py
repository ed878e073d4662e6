import json
import pickle
import random
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline.stages.merging import samplers
from feedline.stages.merging.draw_log import DrawLog
from feedline.testing import check_pipe
from tests.resuming import cut, rest, streamed

STOPS = ["first_exhausted", "all_exhausted", "cycle_until_all_exhausted", "never"]


def documents(letter, n, longest, shortest=1):
    rng = random.Random(letter)
    return [letter * rng.randint(shortest, longest) for _ in range(n)]


def two(weights, n=40, **options):
    sources = {"a": fl.items(documents("a", n, 30)).shuffle(), "b": streamed(documents("b", 3 * n, 5)).shuffle(4)}
    return fl.mix(sources, weights, **{"by": len, "stop": "never"} | options)


@pytest.mark.parametrize("count", [2, 5, 40])
def test_every_prefix_is_within_about_a_document_of_the_shares(count):
    weights = {chr(65 + n): 1 + n**2 for n in range(count)}
    sources = {name: fl.items(documents(name, 50, 3 + 97 * (n % 2), 0)) for n, name in enumerate(weights)}
    sizes, shares = np.zeros(count), np.array(list(weights.values())) / sum(weights.values())
    for name, document in islice(fl.mix(sources, weights, by=len, stop="never", tag=True), 4000):
        sizes[ord(name) - 65] += len(document)
        ahead = sizes - shares * sizes.sum()
        assert ahead.max() <= 100 and ahead.min() >= -150


@pytest.mark.slow
def test_a_small_source_gets_its_tokens_on_512_lanes_in_rows_without_padding():
    sources = {"big": fl.items([[1] * 50] * 5000), "small": fl.items([[2] * 7] * 600)}
    rows = fl.mix(sources, {"big": 9, "small": 1}, by=len, stop="never").pack(256)
    tokens = np.concatenate([row["tokens"] for row in islice(fl.Loader(rows, lanes=512), 2048)])
    assert tokens.min() == 1 and (tokens == 2).mean() == pytest.approx(0.1, abs=0.004)


def test_the_order_never_changes_and_is_the_same_in_lists_and_in_numpy(monkeypatch):
    pipe = two({"a": 2, "b": 1}).map(len).header(300)
    in_lists = list(pipe)
    monkeypatch.setattr(samplers, "_FEW_SOURCES", 0)
    assert list(pipe) == in_lists
    fixed = fl.mix(
        {"a": fl.items(["aaa"]), "b": fl.items(["b"]), "c": fl.items(["cc"])},
        {"a": 3, "b": 1, "c": 2},
        by=len,
        stop="never",
    )
    assert " ".join(fixed.header(7)) == "aaa cc b aaa cc b aaa"


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("by", [len, None])
def test_a_scheduled_mix_keeps_the_promises(stop, by):
    weights = fl.schedule({0: {"a": 1}, 9: {"a": 1, "b": 1}, 300: {"a": 1, "b": 4}}, ramp=stop != "all_exhausted")
    check_pipe(two(weights, 8, stop=stop, by=by).shuffle(3), limit=60, workers=0, lanes=2, cuts=6)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize(("ramp", "expected"), [(False, [0.9, 0.9, 0.5]), (True, [0.8, 0.6, 0.5])])
def test_a_schedule_counts_the_tokens_of_all_lanes(lanes, ramp, expected):
    weights = fl.schedule({0: {"a": 9, "b": 1}, 20_000: {"a": 1, "b": 1}}, ramp)
    rows = two(weights, 400).map(str.encode).pack(100)
    tokens = np.concatenate([row["tokens"] for row in islice(fl.Loader(rows, lanes=lanes), 300)])
    assert (tokens == ord("a")).reshape(3, -1).mean(axis=1) == pytest.approx(expected, abs=0.012)


def test_a_schedule_of_items_steps_at_its_count_and_loses_no_source_that_comes_later():
    weights = fl.schedule({0: {"a": 1}, 700: {"b": 1}})
    endless = fl.mix({"a": fl.items("a"), "b": fl.items("b")}, weights, stop="never")
    assert "".join(endless.header(1000)) == "a" * 700 + "b" * 300
    assert "".join(fl.mix({"a": fl.items("aaa"), "b": fl.items("bb")}, weights)) == "aaabb"


def test_a_schedule_resumes_on_other_ranks_and_its_future_can_change():
    def pipe(last):
        return two(fl.schedule({0: {"a": 1, "b": 1}, 2000: last}), 400).shuffle(5)

    first = [cut(pipe({"a": 1}), 50, rank=rank, world_size=2, lanes=4) for rank in range(2)]
    state = fl.merge_states(state for _, state in first)
    with pytest.raises(fl.StateError, match="allow_changes"):
        rest(pipe({"b": 1}), state)
    for last, letter in [({"a": 1}, "a"), ({"b": 1}, "b")]:
        loader = fl.Loader(pipe(last))
        loader.load_state_dict(state, allow_changes=True)
        after = list(islice(loader, 700))
        assert after == list(islice(fl.Loader(pipe(last), lanes=4), 100, 800))
        assert set("".join(after[-100:])) == {letter}


def test_a_source_can_join_a_mix_by_size():
    _, state = cut(two({"a": 1, "b": 1}), 50)
    sources = {"a": fl.items(documents("a", 40, 30)).shuffle(), "b": streamed(documents("b", 120, 5)).shuffle(4)}
    loader = fl.Loader(fl.mix(sources | {"c": fl.items(["cc"])}, {"a": 1, "b": 0, "c": 3}, by=len, stop="never"))
    loader.load_state_dict(state, allow_changes=True)
    letters = Counter("".join(islice(loader, 1000)))
    assert letters["b"] == 0 and abs(letters["c"] - 3 * letters["a"]) < 4 * 30


def test_sizes_may_be_floats_or_the_tokens_of_a_dict():
    seconds = fl.mix({"a": fl.items([np.float32(0.5)]), "b": fl.items([2.0])}, by=lambda x: x, stop="never")
    assert Counter(seconds.header(50)) == {0.5: 40, 2.0: 10}
    chats = {"a": fl.items([{"input_ids": [1] * 4, "labels": [1] * 4}]), "b": fl.items([{"tokens": [2]}])}
    assert Counter(name for name, _ in fl.mix(chats, by=len, stop="never", tag=True).header(50)) == {"a": 10, "b": 40}


@pytest.mark.parametrize(
    ("item", "by", "text"),
    [(-1, int, "0 or more"), ("nan", float, "0 or more"), ("x", str, "finite number"), ({"text": "x"}, len, "fields")],
)
def test_a_bad_size_is_an_error_that_names_its_source(item, by, text):
    with pytest.raises((TypeError, ValueError), match=f"(?s){text}.*item 0 of 'a'"):
        list(fl.mix({"a": fl.items([item])}, by=by))


def test_a_source_of_only_empty_items_is_an_error_and_not_a_hang(monkeypatch):
    monkeypatch.setattr(samplers, "MAX_EMPTY_RUN", 50)
    with pytest.raises(fl.DataError, match="size 0 in a row"):
        next(iter(fl.mix({"a": fl.items([[]]), "b": fl.items([[1]])}, by=len, stop="never").pack(8)))


@pytest.mark.parametrize(
    ("points", "text"),
    [
        ({5: {"a": 1}}, "point at 0"),
        ({0: {"a": 1}, -1: {"a": 1}}, "0 or more"),
        ({"0": {"a": 1}}, "must be numbers"),
        ({0: {"a": 0}}, "above 0"),
        ({"a": 1}, "dict of weights by count"),
        ({0: {"a": 1}, 5: {"typo": 1}}, "weights names"),
    ],
)
def test_a_bad_schedule_is_refused(points, text):
    with pytest.raises((TypeError, ValueError), match=text):
        fl.mix({"a": fl.items("a")}, fl.schedule(points))


@pytest.mark.parametrize("by", [None, len])
def test_many_sources_resume_from_positions_that_were_taken_a_while_ago(by):
    sources = {f"s{n}": streamed([f"{n}-{k}" for k in range(7 + n % 5)]).shuffle(3) for n in range(60)}
    pipe = fl.mix(sources, by=by, stop="never").header(2500)
    whole = list(pipe)
    for at in (1, 700, 1999):
        before, state = cut(pipe, at)
        assert before + rest(pipe, state) == whole


def test_a_log_keeps_its_totals_through_pickling_however_many_stretches_follow():
    log = last = DrawLog(np.zeros(2, np.int64), np.zeros(2))
    for _ in range(2000):
        last.sources += [0, 1, 1]
        last = last.turn_over()
    assert pickle.loads(pickle.dumps(log)).totals(5999)[0].tolist() == log.totals(5999)[0].tolist() == [2000, 3999]


def packed_then_mixed(small):
    rows = {"big": fl.items([[1] * 50] * 4000).pack(64), "small": fl.items([[2] * 9] * small).pack(64)}
    return fl.Loader(fl.mix(rows, {"big": 9, "small": 1}, stop="never"), lanes=16)


def test_packing_before_mixing_warns_once_if_padding_distorts_the_shares():
    with pytest.warns(UserWarning, match=r"'small' are 44% padding.*by=len") as caught:
        list(islice(packed_then_mixed(64), 600))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        list(islice(packed_then_mixed(6400), 600))


MERGES = {
    "mix": lambda parts, **options: fl.mix({f"{n:02}": part for n, part in enumerate(parts)}, **options),
    "concat": lambda parts, **options: parts[0].concat(*parts[1:], **options),
    "mux_longest": lambda parts, **options: parts[0].mux_longest(*parts[1:], **options),
}


@pytest.mark.parametrize("merge", MERGES)
@pytest.mark.parametrize("source", [streamed, lambda values: fl.items(lambda: iter(values))])
def test_staggered_small_inputs_leave_the_lanes_level(merge, source):
    parts = [source(range(10 * n, 10 * n + 3)) for n in range(40)]

    def lanes(**options):
        pipe = MERGES[merge](parts, **options)
        return [list(fl.Loader(pipe, rank=rank, world_size=8, uneven="keep")) for rank in range(8)]

    level = lanes(stagger=True)
    assert [len(lane) for lane in lanes()] == [40] * 3 + [0] * 5
    assert [len(lane) for lane in level] == [15] * 8
    assert sorted(item for lane in level for item in lane) == [10 * n + k for n in range(40) for k in range(3)]
    check_pipe(MERGES[merge](parts[:5], stagger=True), workers=0, lanes=4, cuts=4)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_streamed_source_with_fewer_records_than_lanes_keeps_its_share(tmp_path, shuffled):
    small = fl.read_jsonl(fl.write_shards([[n] * 10 for n in range(3)], tmp_path / "small.jsonl"))
    empty = small.filter(lambda document: False)
    sources = {"large": fl.items([[9] * 10] * 800), "small": small.shuffle(4) if shuffled else small, "none": empty}
    pipe = fl.mix(sources, {"large": 3, "small": 1, "none": 1}, by=len, stop="never").map(min).batch(4)
    whole = list(islice(fl.Loader(pipe, lanes=8), 80))
    assert {batch.count(9) for batch in whole} == {3}
    assert {token for batch in whole for token in batch} == {0, 1, 2, 9}
    for at in 0, 3, 8, 21:
        loader, resumed = fl.Loader(pipe, lanes=8), fl.Loader(pipe, lanes=8)
        before = list(islice(loader, at))
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert before + list(islice(resumed, 80 - at)) == whole
