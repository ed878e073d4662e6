"""States that a release wrote must go on loading. The pipes here and the sample file are never changed."""

import json

import pytest

import feedline as fl
from tests.resuming import Counter, rest, streamed


def fail_on_fives(x):
    return x + 0 // (x % 5)


PIPES = {
    "indexed": lambda: fl.items(range(40)).shuffle().skip(3).header(30).enumerate().map(list).batch(2, drop_last=True),
    "stateful source": lambda: fl.items(Counter(30)).skip(2).filter(lambda x: x % 3).header(15),
    "sliding shuffles": lambda: streamed(range(60)).shuffle(9).shuffle(fl.BufferSpec(6, max_bytes=32), seed=2),
    "stored items": lambda: streamed(range(30)).map(lambda x: (x, b"\xff")).shuffle(5, checkpoint="items").map(repr),
    "skipped errors": lambda: streamed(range(12)).map(fail_on_fives, on_error="skip").cycle(3).shuffle(7),
    "flattened": lambda: fl.items(range(9)).flatmap(range).batch(4).unbatch().sharding_filter(),
    "generator": lambda: streamed(range(20)).apply(lambda items: (-x for x in items)),
    "random": lambda: streamed(range(20)).random_map(lambda _, rng: rng.bit_generator.random_raw() % 1000),
}


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("name", PIPES)
def test_a_version_1_state_gives_the_rest_that_it_gave_when_it_was_written(name, lanes, samples):
    sample = json.loads((samples / "engine-states-1.json").read_text())[f"{name}, lanes={lanes}"]
    assert rest(PIPES[name](), sample["state"], uneven="keep") == sample["rest"]


def rows():
    return fl.items(range(20)).map(lambda n: [n + 1] * (1 + n % 5)).pack(4).map(lambda row: row["tokens"].tolist())


BEHIND_ROWS = {
    "generator": lambda: rows().apply(iter).shuffle(3),
    "cache": lambda: rows().in_memory_cache().shuffle(3),
    "join": lambda: fl.items(range(12)).zip_with_iter(rows().enumerate(), int, lambda row: row[0]).map(repr).shuffle(3),
}


@pytest.mark.parametrize("name", BEHIND_ROWS)
def test_a_version_2_state_with_checks_of_packed_rows_gives_its_rest(name, samples):
    sample = json.loads((samples / "behind-rows-states-2.json").read_text())[name]
    assert rest(BEHIND_ROWS[name](), sample["state"]) == sample["rest"]


def test_a_version_1_state_that_holds_an_item_which_was_never_read_is_refused(samples):
    """That format has no checksum."""
    states = json.loads((samples / "engine-states-1.json").read_text())
    name = next(name for name in states if name.endswith("lanes=2") and '"items": [{' in json.dumps(states[name]))
    state = states[name]["state"]
    state["position"]["mark"]["lanes"]["0"]["mark"]["backlog"]["oldest"] += 1
    with pytest.raises(fl.StateError, match=r"is damaged \(it holds items 1 to 8, and has read 8"):
        fl.Loader(PIPES[name.split(",")[0]](), uneven="keep").load_state_dict(state)
