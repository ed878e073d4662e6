"""feedline with PyTorch: a drop-in DataLoader, pipes as datasets, and adapters for checkpoints."""

from feedline.core.extras import require as _require

_require("torch", "torch", "feedline.torch")

from feedline.torch.checkpoint import LoaderState  # noqa: E402
from feedline.torch.dataloader import DataLoader  # noqa: E402
from feedline.torch.dataset import as_dataset  # noqa: E402
from feedline.torch.lightning import LightningLoader  # noqa: E402
from feedline.torch.samplers import BatchSampler, RandomSampler, StatefulDistributedSampler  # noqa: E402

__all__ = [
    "BatchSampler",
    "DataLoader",
    "LightningLoader",
    "LoaderState",
    "RandomSampler",
    "StatefulDistributedSampler",
    "as_dataset",
]
