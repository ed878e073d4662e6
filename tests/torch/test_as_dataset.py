import copy
import json
import pickle
from collections.abc import Sized
from itertools import islice

import pytest
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import feedline as fl
import feedline.torch
from feedline.torch import as_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


def read(dataset, workers, kind=DataLoader, **options):
    return kind(dataset, batch_size=None, num_workers=workers, collate_fn=lambda item: item, **options)


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "rows.txt").write_text("".join(f"{n:03}\n" for n in range(40)))
    return fl.read_lines(tmp_path / "rows.txt").map(int)


@pytest.fixture
def on_rank(monkeypatch):
    def become(rank, world_size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))

    return become


def test_fifty_rows_on_four_workers_are_the_seven_batches_that_len_promises():
    pipe = fl.items(range(50)).shuffle().random_map(lambda n, rng: (n, rng.random())).batch(8).map(tuple)
    loader = read(as_dataset(pipe), 4)
    assert (len(loader), list(loader)) == (7, list(pipe))


@pytest.mark.parametrize("batch", [5, 8])
def test_the_length_holds_behind_a_sliding_shuffle_too(batch):
    loader = read(as_dataset(fl.items(range(50)).shuffle(buffer_size=4).batch(batch)), 3)
    batches = list(loader)
    assert (len(batches), sorted(n for rows in batches for n in rows)) == (len(loader), list(range(50)))


def test_workers_share_one_file_without_duplicates(lines):
    dataset = as_dataset(lines.shuffle(buffer_size=5))
    assert not isinstance(dataset, Sized)
    assert sorted(read(dataset, 3)) == list(range(40))


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_source_that_would_split_itself_over_workers_is_not_split_twice(prefetch):
    def generate():
        info = get_worker_info()
        yield from range(12) if info is None else range(info.id, 12, info.num_workers)

    pipe = fl.items(generate).cycle(2)
    loader = read(as_dataset(pipe.prefetch(2) if prefetch else pipe), 2, persistent_workers=True)
    next(iter(loader))
    assert sorted(loader) == sorted([*range(12)] * 2)


def test_set_epoch_reaches_persistent_workers():
    pipe = fl.items(range(12)).shuffle()
    dataset, expected = copy.deepcopy(as_dataset(pipe, seed=3)), fl.Loader(pipe, seed=3)
    loader = read(dataset, 2, persistent_workers=True)
    for epoch in (0, 1, 1):
        dataset.set_epoch(epoch)
        expected.set_epoch(epoch)
        assert list(loader) == list(expected)


def test_ranks_are_split_only_on_request(on_rank):
    pipe = fl.items(range(7))
    on_rank(1, 2)
    assert list(as_dataset(pipe)) == list(range(7))
    for workers in (0, 2):
        split = read(as_dataset(pipe, split_ranks=True), workers)
        assert (len(split), list(split)) == (3, [1, 3, 5])
    on_rank(0, 2)
    assert list(as_dataset(pipe, split_ranks=True)) == [0, 2, 4]
    kept = as_dataset(pipe, split_ranks=True, uneven="keep")
    assert (len(kept), list(kept)) == (4, [0, 2, 4, 6])


def test_ranks_times_workers_give_every_line_once(lines, on_rank):
    rows = []
    for rank in range(2):
        on_rank(rank, 2)
        rows += read(as_dataset(lines, split_ranks=True, uneven="keep"), 2)
    assert sorted(rows) == list(range(40))


def test_ranks_that_could_fall_out_of_step_in_workers_are_refused(lines, on_rank):
    on_rank(0, 2)
    with pytest.raises(fl.FeedlineError, match="cannot from a DataLoader's workers"):
        list(read(as_dataset(lines, split_ranks=True), 1, feedline.torch.DataLoader))


def test_a_pickled_dataset_keeps_its_lambdas_and_its_rank(on_rank):
    on_rank(1, 2)
    pickled = pickle.dumps(as_dataset(fl.items(range(4)).map(lambda n: -n), split_ranks=True))
    on_rank(0, 1)
    assert list(pickle.loads(pickled)) == [-1, -3]


@pytest.mark.slow
def test_it_survives_spawn_with_lambdas():
    dataset = as_dataset(fl.items(range(4)).shuffle().map(lambda n: -n))
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="spawn", persistent_workers=True)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert list(loader) == list(dataset)


@pytest.mark.parametrize("kind", [StatefulDataLoader, feedline.torch.DataLoader])
@pytest.mark.parametrize(("workers", "cut"), [(0, 7), (2, 7), (2, 25)])
def test_a_stateful_loader_resumes_it(lines, kind, workers, cut):
    pipe = lines.filter(lambda n: n < 25 or n > 37).shuffle(buffer_size=4)
    whole = list(read(as_dataset(pipe), workers, kind))
    loader, resumed = (read(as_dataset(pipe), workers, kind) for _ in range(2))
    first = list(islice(loader, cut))
    state = loader.state_dict()
    resumed.load_state_dict(json.loads(json.dumps(state)) if kind is not StatefulDataLoader else state)
    assert first + list(resumed) == whole == list(resumed)


def test_a_memory_cache_lasts_from_pass_to_pass():
    seen = []
    dataset = as_dataset(fl.items(range(3)).map(seen.append).in_memory_cache())
    assert (len(list(dataset)), len(list(dataset)), seen) == (3, 3, [0, 1, 2])


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="must be a feedline pipe"):
        as_dataset([1, 2])
    with pytest.raises(ValueError, match="uneven must be one of"):
        as_dataset(fl.items([1]), uneven="pad")
