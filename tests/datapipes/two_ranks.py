"""One of two ranks that read ported pipelines through torch's DataLoader and through DataLoader2."""

import sys
from datetime import timedelta
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

import feedline.torch
from feedline import dataloader2 as dl2
from tests.datapipes.support import EVERY_NUMBER_ONCE, numbers, sharded

meeting, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=60), world_size=2, rank=rank)
torch.manual_seed(rank)


def of_all_ranks(items):
    parts = [None, None]
    dist.all_gather_object(parts, list(items))
    return parts


def loader2(datapipe, workers):
    services = dl2.DistributedReadingService(60), dl2.MultiProcessingReadingService(workers)
    return dl2.DataLoader2(datapipe, reading_service=dl2.SequentialReadingService(*services))


for name in ("filter", "filter deep inside", "filter in one of a user's inputs"):
    build = EVERY_NUMBER_ONCE[name]
    for loader in (DataLoader(build(), None), DataLoader(build(), None, num_workers=2), loader2(build(), 1)):
        epochs = [of_all_ranks(loader) for _ in range(2)]
        assert [sorted(first + second) for first, second in epochs] == [list(range(24))] * 2, (name, loader, epochs)
        assert epochs[0] != epochs[1], (name, loader)

with loader2(sharded(25).filter(lambda x: x != 3).map(int), 0) as loader, loader2(None, 0) as resumed:
    first, second = of_all_ranks(loader)
    assert len(first) == len(second) >= 11
    items = iter(loader)
    list(islice(items, 4))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(items)

by_hand = numbers(9).filter(lambda x: x % 2 == rank)
for datapipe in (by_hand, by_hand.sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING)):
    with loader2(datapipe, 0) as loader, loader2(datapipe, 0) as resumed, pytest.warns(match="no sharding_filter"):
        assert of_all_ranks(loader) == [[0, 2, 4, 6], [1, 3, 5, 7]]
        next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        loader.shutdown()
        assert of_all_ranks(resumed) == [[2, 4, 6], [3, 5, 7]]

with loader2(sharded().concat(numbers(4)), 0) as loader, pytest.warns(match="IterableWrapper pass no sharding_filter"):
    assert len(list(loader)) == 14

with pytest.warns(match="every rank gets all the records"):
    assert sorted(feedline.torch.DataLoader(sharded(), None)) == list(range(24))

dist.destroy_process_group()
