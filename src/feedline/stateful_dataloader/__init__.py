"""`torchdata.stateful_dataloader`'s names, so that a program needs only the package changed in its imports."""

from feedline.nodes import Stateful
from feedline.torch import DataLoader as StatefulDataLoader

__all__ = ["Stateful", "StatefulDataLoader"]
