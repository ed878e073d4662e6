import json
from itertools import islice
from pathlib import Path

import pytest

import feedline as fl

JOB = """
import feedline as fl

def pipe():
    print("building")
    return fl.read_jsonl("data-*.jsonl").shuffle(8).batch(2)

def loader():
    return fl.Loader(pipe(), workers=2)
"""


def lines(outcome):
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def records(outcome):
    return {
        (line["step"], line["rank"]): [[origin["path"], origin["index"]] for origin in line["origins"]]
        for line in lines(outcome)
    }


def save_job(world_size=2, lanes=4, uneven="drop"):
    """Save each rank's state after 3 steps, and return what the ranks get in each step."""
    Path("origins_job.py").write_text(JOB)
    for file in range(3):
        name = f"data-{file}.jsonl"
        Path(name).write_text("".join(json.dumps([name, index]) + "\n" for index in range(32)))
    got = {}
    for rank in range(world_size):
        pipe = fl.read_jsonl("data-*.jsonl").shuffle(8).batch(2)
        # The lanes are equally long, so `keep` gives what `drop` would, and needs no process group.
        loader = fl.Loader(pipe, seed=5, rank=rank, world_size=world_size, lanes=lanes, uneven="keep")
        got |= {(step, rank): batch for step, batch in enumerate(loader)}
    whole = fl.Loader(pipe, seed=5, lanes=lanes, uneven=uneven)
    list(islice(whole, 3 * world_size))
    Path("merged.json").write_text(json.dumps({"data": whole.state_dict()}))
    return got


@pytest.mark.parametrize("uneven", ["drop", "pad", "keep"])
@pytest.mark.parametrize(("steps", "wanted"), [("5:8", range(5, 8)), ("1:4", range(1, 4)), ("22:", range(22, 24))])
def test_it_lists_what_each_rank_gets(cli, uneven, steps, wanted):
    got = save_job(uneven=uneven)
    found = records(cli("origins", "origins_job:pipe", "--state", "merged.json", "--world-size", 2, "--steps", steps))
    assert found == {key: batch for key, batch in got.items() if key[0] in wanted}


def test_the_states_of_all_ranks_give_the_world_size(cli):
    got = save_job()
    for rank in range(2):
        pipe = fl.read_jsonl("data-*.jsonl").shuffle(8).batch(2)
        loader = fl.Loader(pipe, seed=5, rank=rank, world_size=2, lanes=4, uneven="keep")
        loader.advance(20)
        Path(f"{rank}.json").write_text(json.dumps(loader.state_dict()))
    found = records(cli("origins", "origins_job:loader", "--state", "0.json", "1.json", "--rank", 1))
    assert found == {(step, 1): got[step, 1] for step in range(20, 24)}
    Path("both.json").write_text(json.dumps(fl.merge_states(json.loads(Path(f"{n}.json").read_text()) for n in (0, 1))))
    assert records(cli("origins", "origins_job:pipe", "--state", "both.json", "--rank", 1)) == found
    assert "rank 1 of 2 is missing" in cli("origins", "origins_job:pipe", "--state", "0.json").error


def test_it_finds_the_step_of_a_record_and_shows_it(cli):
    got = save_job()
    [(step, rank)] = [key for key, batch in got.items() if ["data-1.jsonl", 17] in batch]
    options = ["--state", "merged.json", "--world-size", 2, "--steps", "0:"]
    options += ["--path", "*-1.jsonl", "--index", 17, "--records"]
    origin = {"source": None, "path": "data-1.jsonl", "index": 17, "record": ["data-1.jsonl", 17]}
    assert lines(cli("origins", "origins_job:pipe", *options)) == [
        {"epoch": 0, "step": step, "rank": rank, "origins": [origin]}
    ]


def test_steps_past_the_epoch_give_nothing(cli):
    save_job()
    assert lines(cli("origins", "origins_job:pipe", "--state", "merged.json", "--steps", "40:50")) == []


@pytest.mark.parametrize(("option", "value", "message"), [("--steps", "a:b", "like 30:50"), ("--rank", 4, "no rank 4")])
def test_bad_arguments(cli, option, value, message):
    save_job()
    assert message in cli("origins", "origins_job:pipe", "--state", "merged.json", option, value).error
