import json
from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp

import feedline as fl
from feedline.torch import LoaderState
from tests.run.lanes.job import launch
from tests.run.lanes.test_order import in_turn, ranks_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

PIPE = fl.items(range(48)).shuffle().shuffle(buffer_size=3).batch(2)
WHOLE = list(fl.Loader(PIPE, lanes=4))


def save(loaders, folder):
    """Write what the ranks would write together."""
    values = {}
    for loader in loaders:
        values |= LoaderState(loader).state_dict()
    dcp.save({"data": values}, checkpoint_id=folder)


def load(loaders, folder):
    for loader in loaders:
        dcp.load({"data": LoaderState(loader)}, checkpoint_id=folder)
    return loaders


def test_each_lane_has_one_opaque_value():
    loader = fl.Loader(PIPE, rank=1, world_size=2, lanes=4)
    next(iter(loader))
    assert {key: type(value) for key, value in LoaderState(loader).state_dict().items()} == {
        "lane_1": str,
        "lane_3": str,
    }


def test_a_job_changes_its_size_at_every_checkpoint(tmp_path):
    given, loaders = [], ranks_of(PIPE, 2, lanes=4)
    for number, (steps, world_size) in enumerate([(0, 1), (1, 2), (1, 4), (2, 2), (0, 1), (1, 4)]):
        given += in_turn(loaders, steps) if steps else []
        save(loaders, tmp_path / str(number))
        loaders = load(ranks_of(PIPE, world_size, lanes=4), tmp_path / str(number))
    assert given + in_turn(loaders) == WHOLE


def test_a_loader_in_use_rolls_back(tmp_path):
    loaders = ranks_of(PIPE, 2, lanes=4)
    in_turn(loaders, 3)
    save(loaders, tmp_path)
    in_turn(loaders)
    assert in_turn(load(loaders, tmp_path)) == WHOLE[6:]


def test_ranks_that_keep_everything_save_when_one_has_finished(tmp_path):
    loaders = ranks_of(PIPE, 2, lanes=4, uneven="keep")
    list(loaders[0]), list(islice(loaders[1], 10))
    save(loaders, tmp_path)
    assert in_turn(load(ranks_of(PIPE, 1, lanes=4, uneven="keep"), tmp_path)) == WHOLE[21::2]


def test_a_loader_with_too_few_lanes_is_told_the_number(tmp_path):
    save(ranks_of(PIPE, 4), tmp_path)
    with pytest.raises(BaseException, match=r"Loader\(lanes=4\)"):
        load(ranks_of(PIPE, 2), tmp_path)


def test_stored_values_still_load(samples):
    loader = fl.Loader(PIPE, lanes=4)
    LoaderState(loader).load_state_dict(json.loads((samples / "torch-loader-state-v1.json").read_text()))
    assert list(loader) == WHOLE[6:]


def across_world_sizes(rank, record, folder):
    import torch.distributed as dist

    pair = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    parts = []
    for number, (group, steps) in enumerate([(None, 1), (pair, 3), (pair, 1), (None, None)]):
        loader = fl.Loader(PIPE, lanes=4, group=group)
        if number:
            dcp.load({"data": LoaderState(loader)}, checkpoint_id=folder / str(number - 1))
        parts.append(list(islice(loader, steps)))
        dcp.save({"data": LoaderState(loader)}, checkpoint_id=folder / str(number))
    record("parts", parts)


@pytest.mark.slow
def test_real_ranks_save_on_four_load_on_two_with_tensor_parallel_peers_and_load_on_four(tmp_path):
    statuses, results = launch(__name__, "across_world_sizes", 4, tmp_path)
    assert statuses == [0] * 4, results
    jobs = list(zip(*results["parts"], strict=True))
    assert all(job[::2] == job[1::2] for job in jobs[1:3])
    ranks = [jobs[0], jobs[1][::2], jobs[2][::2], jobs[3]]
    assert [batch for job in ranks for step in zip(*job, strict=True) for batch in step] == WHOLE


def test_ranks_with_data_of_their_own_are_refused_since_only_one_state_would_be_kept(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(LoaderState(fl.Loader(PIPE.fullsync())).state_dict()) == ["lane_0", "lane_1"]
    with pytest.raises(ValueError, match="one rank's position for all"):
        LoaderState(fl.Loader(PIPE.fullsync(), world_size=1))
