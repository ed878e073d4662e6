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


@pytest.mark.parametrize("world_size", [1, 3, 6])
def test_any_world_size_loads_without_being_told_the_lanes(tmp_path, world_size):
    loaders = ranks_of(PIPE, 4)
    in_turn(loaders, 3)
    save(loaders, tmp_path)
    assert in_turn(load(ranks_of(PIPE, world_size), tmp_path)) == WHOLE[12:]


def test_a_program_that_calls_state_dict_itself_loads_with_the_same_lanes_and_is_told_otherwise(tmp_path):
    def load_by_hand(loader):
        values = LoaderState(loader).state_dict()
        dcp.load({"data": values}, checkpoint_id=tmp_path)
        LoaderState(loader).load_state_dict(values)
        return loader

    loaders = ranks_of(PIPE, 4)
    in_turn(loaders, 3)
    save(loaders, tmp_path)
    assert in_turn([load_by_hand(loader) for loader in ranks_of(PIPE, 2, lanes=4)]) == WHOLE[12:]
    with pytest.raises(fl.StateError, match="lanes=4 on 4 ranks"):
        load_by_hand(fl.Loader(PIPE))


def test_two_loaders_and_a_change_of_weights(tmp_path):
    def loaders(weight):
        mixed = fl.mix({"a": fl.items("a" * 9), "b": fl.items("b" * 9)}, {"a": weight, "b": 1})
        return fl.Loader(mixed), fl.Loader(PIPE, **({"lanes": 4} if weight else {}))

    (mixed, plain), (changed, resumed) = loaders(1), loaders(0)
    taken, _ = list(islice(mixed, 4)), list(islice(plain, 5))
    dcp.save({"mixed": LoaderState(mixed), "plain": LoaderState(plain)}, checkpoint_id=tmp_path)
    dcp.load({"mixed": LoaderState(changed, allow_changes=True), "plain": LoaderState(resumed)}, checkpoint_id=tmp_path)
    assert (list(changed), list(resumed)) == (["b"] * (9 - taken.count("b")), WHOLE[5:])


@pytest.mark.parametrize("version", [1, 2])
def test_stored_values_still_load(samples, tmp_path, version):
    values = json.loads((samples / f"torch-loader-state-v{version}.json").read_text())
    dcp.save({"data": values}, checkpoint_id=tmp_path)
    assert in_turn(load(ranks_of(PIPE, 3), tmp_path)) == WHOLE[6:]
    loader = fl.Loader(PIPE, lanes=4)
    LoaderState(loader).load_state_dict(values)
    assert list(loader) == WHOLE[6:]


def across_world_sizes(rank, record, folder):
    import torch.distributed as dist

    pair = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    parts = []
    for number, (group, steps) in enumerate([(None, 1), (pair, 3), (pair, 1), (None, None)]):
        loader = fl.Loader(PIPE, group=group)
        if number:
            dcp.load({"data": LoaderState(loader)}, checkpoint_id=folder / str(number - 1))
        parts.append(list(islice(loader, steps)))
        dcp.save({"data": LoaderState(loader)}, checkpoint_id=folder / str(number))
    record("parts", parts)

    def round_trip(name, before, steps, after):
        list(islice(before, steps))
        dcp.save({"data": LoaderState(before)}, checkpoint_id=folder / name)
        dcp.load({"data": LoaderState(after)}, checkpoint_id=folder / name)
        record(name, next(iter(after)))
        return after

    # Two pipeline stages of two data-parallel ranks, of which one stage reads. The other may read after a resume.
    numbers = fl.items(range(100))
    for stage in (0, 1):
        before, after = (fl.Loader(numbers, group=pair) for _ in range(2))
        round_trip(f"stage {stage} reads", before, 5 * (rank % 2 == stage), after)
    own = fl.items(range(100 * rank, 100 * rank + 20 + rank))
    round_trip("own data", fl.Loader(own, world_size=1), rank + 1, fl.Loader(own, world_size=1))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    statuses, results = launch(__name__, "across_world_sizes", 4, tmp_path_factory.mktemp("job"))
    assert statuses == [0] * 4, results
    return results


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 1])
def test_a_pipeline_stage_that_does_not_read_rewinds_nobody(results, stage):
    assert results[f"stage {stage} reads"] == [10, 10, 11, 11]


@pytest.mark.slow
def test_processes_with_data_of_their_own_each_get_their_own_state(results):
    assert results["own data"] == [1, 102, 203, 304]


@pytest.mark.slow
def test_real_ranks_save_on_four_load_on_two_with_tensor_parallel_peers_and_load_on_four(results):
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
