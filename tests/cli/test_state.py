import json
import pickle
from pathlib import Path

import pytest

import feedline as fl


def state(rank=0):
    loader = fl.Loader(fl.items(range(600)).shuffle(buffer_size=8).batch(5), seed=7, rank=rank, world_size=2, lanes=6)
    loader.set_epoch(2)
    loader.advance(11)
    return loader.state_dict()


def test_it_says_where_a_checkpoint_stands_and_what_it_fits(cli):
    Path("c.json").write_text(json.dumps(state(1)))
    lines = cli("state", "c.json").out.splitlines()
    assert lines[1:4] == [
        "Epoch 2, after 11 items. Seed 7. 0 errors skipped so far.",
        "Saved by rank 1 of 2, with 6 lanes.",
        "With the states of all ranks merged, it resumes on any world size; on 1, 2, 3, 6 with no extra reading.",
    ]
    assert lines[-3:] == ["items#0    length=600", "shuffle#0  buffer_size=8", "batch#0    n=5, drop_last=False"]


def test_it_finds_each_state_inside_a_larger_checkpoint(cli):
    Path("c.json").write_text(json.dumps({"step": 3, "data": [state(0), state(1)]}))
    found = cli("state", "c.json", "--json").json["states"]
    assert [(each["at"], each["rank"], each["items"]) for each in found] == [
        ("['data'][0]", 0, 11),
        ("['data'][1]", 1, 11),
    ]


def test_it_reads_a_torch_checkpoint(cli):
    import torch

    torch.save({"model": torch.zeros(3), "data": state()}, "c.pt")
    assert cli("state", "c.pt", "--json").json["states"][0]["epoch"] == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"feedline": 1, "seed"', "neither JSON nor"),
        (b'{"step": 3}', "holds no feedline state"),
        (b'{"feedline": 1, "seed": 0}', "lacks the key 'epoch'"),
        (b'{"feedline": 99}', "format version 99"),
        (pickle.dumps({}), "is a pickle"),
    ],
)
def test_what_is_no_state_is_refused(cli, content, message):
    Path("c").write_bytes(content)
    assert message in cli("state", "c").error
