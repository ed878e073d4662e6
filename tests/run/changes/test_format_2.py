"""States of format 2 must go on loading. The pipes here and the sample file are never changed."""

import json

import pytest

import feedline as fl
from tests.resuming import rest, streamed


def write_files(folder, count):
    for number in range(count):
        (folder / f"{number}.jsonl").write_text("".join(f"{n}\n" for n in range(10 * number, 10 * number + 10)))


def filtered(folder, blocked=1, buffer=5):
    return streamed(range(50)).filter(lambda n: n % 4 != blocked).shuffle(buffer_size=buffer)


def packed(folder, length=4):
    rows = streamed(range(30)).shuffle(buffer_size=6).map(lambda n: [n] * 3).pack(length)
    return rows.map(lambda row: row["tokens"].tolist())


PIPES = {
    "a filter's log": filtered,
    "a changed filter": lambda folder: filtered(folder, 2, 8),
    "a removed filter": lambda folder: streamed(range(50)).shuffle(buffer_size=5),
    "a cut sequence": packed,
    "longer rows": lambda folder: packed(folder, 7),
    "larger batches": lambda folder: fl.items(range(50)).shuffle().batch(4),
    "added files": lambda folder: fl.read_jsonl(fl.files(folder / "*.jsonl").shuffle()).shuffle(buffer_size=3),
    "ranks out of step": lambda folder: fl.items(range(30)),
}


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("name", PIPES)
def test_a_version_2_state_gives_the_rest_that_it_gave_when_it_was_written(name, lanes, samples, tmp_path):
    write_files(tmp_path, 5)
    sample = json.loads((samples / "engine-states-2.json").read_text())[f"{name}, lanes={lanes}"]
    assert rest(PIPES[name](tmp_path), sample["state"], uneven=sample["uneven"]) == sample["rest"]


def mixed_by_size(folder):
    sources = {"files": fl.read_jsonl(folder / "*.jsonl").map(str), "list": fl.items([*"abcdefghijkl"]).shuffle()}
    weights = fl.schedule({0: {"files": 3, "list": 1}, 40: {"files": 1, "list": 1}})
    return fl.mix(sources, weights, by=len, stop="all_exhausted").batch(2)


def test_a_version_2_state_that_was_merged_from_ranks_goes_on_with_its_mix(samples, tmp_path):
    write_files(tmp_path, 5)
    sample = json.loads((samples / "merged-state-2.json").read_text())
    assert sample["state"]["layout"]["merged_from"] == 2
    assert rest(mixed_by_size(tmp_path), sample["state"], uneven="keep") == sample["rest"]


def shuffled_rows(split):
    rows = streamed(range(40)).map(lambda n: [n] * (1 + n % 7)).pack(8, split=split)
    return rows.map(lambda row: row["tokens"].tolist()).shuffle(buffer_size=3).shuffle(buffer_size=2)


@pytest.mark.parametrize("split", [True, False])
def test_the_checksums_of_rows_in_a_version_2_state_still_come_out_the_same(split, samples):
    sample = json.loads((samples / "packed-states-2.json").read_text())[f"split={split}"]
    assert all(sample["state"]["position"]["mark"]["backlog"]["sums"])
    assert rest(shuffled_rows(split), sample["state"]) == sample["rest"]
