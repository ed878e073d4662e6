"""A saved state of every stage that branches, merges or groups, which each later release has to go on from."""

import json

import feedline as fl
from tests.resuming import rest, streamed


def plans(weights):
    numbers = streamed(range(40))
    a, b = numbers.fork(2)
    even, odd = numbers.demux(2, lambda x: x % 2)
    sequences = numbers.map(lambda x: [x] * (x % 4 + 1))
    return {
        "fork, zip": a.shuffle(4).zip(b),
        "demux, mux": even.mux(odd, numbers),
        "concat": numbers.header(3).concat(numbers),
        "indexed concat": fl.items(range(9)).concat(fl.items(range(9, 20))).shuffle(),
        "zip_longest": numbers.header(3).zip_longest(numbers).map(str),
        "mux_longest": numbers.header(2).mux_longest(numbers, numbers),
        "zip_with_iter": numbers.zip_with_iter(numbers.shuffle(4), int),
        "mix": fl.mix({"a": numbers, "b": numbers.map(str)}, weights, stop="cycle_until_all_exhausted").shuffle(4),
        "random_split": numbers.random_split([1, 1])[0],
        "groupby": numbers.groupby(lambda x: x % 3, buffer_size=5),
        "bucketbatch": numbers.bucketbatch(2, batch_num=4),
        "max_token_bucketize": sequences.max_token_bucketize(5, buffer_size=9),
        "pack": sequences.pack(4).map(lambda row: row["tokens"].tolist()),
        "pack whole": sequences.pack(6, split=False, buffer_size=5).map(lambda row: row["tokens"].tolist()),
    }


def test_states_of_format_1_go_on_as_they_did_when_they_were_saved(samples):
    saved = json.loads((samples / "combining-states-1.json").read_text())
    found = {name: rest(pipe, saved[name]["state"])[:8] for name, pipe in plans({"a": 1, "b": 3}).items()}
    assert json.loads(json.dumps(found)) == {name: case["next"] for name, case in saved.items()}
