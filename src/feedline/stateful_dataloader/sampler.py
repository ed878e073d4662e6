"""`torchdata.stateful_dataloader.sampler`'s names."""

from feedline.torch import BatchSampler, RandomSampler, StatefulDistributedSampler

__all__ = ["BatchSampler", "RandomSampler", "StatefulDistributedSampler"]
