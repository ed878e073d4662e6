"""Datapipes as they are in torch's DataLoader."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from feedline.datapipes.map import SequenceWrapper
from tests.datapipes.support import EVERY_NUMBER_ONCE, numbers, sharded, with_pid

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def load(datapipe, **options):
    return DataLoader(datapipe, batch_size=None, num_workers=2, multiprocessing_context="fork", **options)


@pytest.mark.parametrize("build", EVERY_NUMBER_ONCE.values(), ids=EVERY_NUMBER_ONCE)
def test_workers_give_each_record_once(build):
    assert sorted(load(build())) == list(range(24))


@pytest.mark.parametrize("name", ["no filter", "filter", "hidden filter"])
def test_persistent_workers_share_a_new_order_in_each_epoch(name):
    loader = load(EVERY_NUMBER_ONCE[name](), persistent_workers=True)
    first, second = list(loader), list(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(24))


def test_both_workers_get_work():
    assert len({pid for _, pid in load(numbers(8).map(with_pid))}) == 2


def test_the_loaders_shuffle_argument_switches_the_datapipes_shuffles():
    assert list(DataLoader(sharded(), batch_size=None, shuffle=False)) == list(range(24))
    assert list(DataLoader(numbers(24).shuffle().set_shuffle(False), batch_size=None, shuffle=True)) != list(range(24))


def test_manual_seed_repeats_an_unseeded_pass():
    def orders():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return list(sharded()), list(DataLoader(sharded(), batch_size=None))

    assert orders() == orders()


def test_lengths_and_map_style_datapipes_reach_the_loader():
    batches = DataLoader(SequenceWrapper(range(5)).map(float), batch_size=2)
    assert ([batch.tolist() for batch in batches], len(DataLoader(numbers(5), 2))) == ([[0, 1], [2, 3], [4]], 3)


def test_a_datapipe_that_a_dataset_uses_within_a_worker_is_not_split():
    class Sums(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return sum(numbers(5).sharding_filter())

    assert list(load(Sums())) == [10, 10]


def test_the_graph_of_torchs_own_datapipe_reaches_into_ours():
    class Foreign(torch.utils.data.IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            yield from self.source

    assert sorted(load(Foreign(sharded()))) == list(range(24))


@pytest.mark.slow
def test_other_loaders_take_a_datapipe_too():
    from torchdata.stateful_dataloader import StatefulDataLoader

    import feedline.torch

    for kind in (StatefulDataLoader, feedline.torch.DataLoader):
        assert sorted(kind(EVERY_NUMBER_ONCE["filter inside"](), batch_size=None, num_workers=2)) == list(range(24))


@pytest.mark.slow
def test_torch_may_be_imported_last_and_spawn_its_workers():
    program = """if True:
        from feedline.datapipes.iter import IterableWrapper
        datapipe = IterableWrapper(range(9)).shuffle().sharding_filter().map(lambda x: x + 1)
        from torch.utils.data import DataLoader
        assert sorted(DataLoader(datapipe, None, num_workers=2, multiprocessing_context="spawn")) == list(range(1, 10))
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_two_ranks_with_workers_give_each_record_once(tmp_path):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path / "meeting"]
    ranks = [subprocess.Popen([*command, str(rank)], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for rank in "01"]
    try:
        assert [rank.wait(100) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
