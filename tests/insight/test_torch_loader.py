import pytest
import torch

import feedline as fl
from feedline.torch import DataLoader
from tests.clock import work


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        work()
        return index


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(6))


class Stateful(Counting):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("workers", [0, 1])
def test_a_profile_names_the_dataset_and_leaves_the_order_alone(workers, simulated_time):
    def make():
        return DataLoader(Slow(), 4, shuffle=True, num_workers=workers, generator=torch.Generator().manual_seed(1))

    loader = make()
    report = fl.profile(loader, items=100)
    assert (report.items, report.bottleneck) == (3, "DataLoader(Slow)")
    assert torch.cat(list(loader)).tolist() == torch.cat(list(make())).tolist()


def test_an_iterable_dataset_is_profiled_unless_that_would_move_it():
    assert fl.profile(DataLoader(Counting(), 2)).items == 3
    with pytest.raises(ValueError, match="keeps its own position"):
        fl.profile(DataLoader(Stateful(), 2))
