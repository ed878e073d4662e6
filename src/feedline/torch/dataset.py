"""`as_dataset`: a pipe as a torch `IterableDataset`."""

from __future__ import annotations

import json
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from feedline import FeedlineError, Loader, Pipe
from feedline.core import checks
from feedline.core.stage import ENDLESS, WHOLE, Share, Stage, Trait, anywhere, pinned, transparent, walk
from feedline.loader import plan_of
from feedline.pipe.base import stage_of
from feedline.run.compile import name_nodes
from feedline.run.lanes.split import Split
from feedline.run.ranks.fullsync import FullSync
from feedline.run.ranks.place import check_group, find_place
from feedline.stages.sharding import ShardingFilter
from feedline.stages.slicing import Header
from feedline.torch.worker import swap_worker_info

T = TypeVar("T")

_hidden: list[Any] = []
"""The worker's info, while a pass keeps it from the sources."""


def _this_worker() -> Any:
    return _hidden[0] if _hidden else get_worker_info()


def as_dataset(
    pipe: Pipe[T],
    *,
    seed: int = 0,
    split_ranks: bool = False,
    group: Any = None,
    uneven: Literal["drop", "keep"] = "drop",
) -> PipeDataset[T]:
    """Hand a pipe to torch's DataLoader or StatefulDataLoader. Their workers share it out.

    The dataset has `set_epoch`, and a `len()` where the pipe has one. For Hugging Face's Trainer and Accelerate,
    prefer `feedline.huggingface`.

    >>> import torch
    >>> from feedline.torch import as_dataset
    >>> list(torch.utils.data.DataLoader(as_dataset(fl.items(range(4))), batch_size=2))
    [tensor([0, 1]), tensor([2, 3])]

    Args:
        split_ranks: Give each rank its own part. Leave it off under Accelerate and the Trainer, which split for you.
        group: With `split_ranks`, the data-parallel process group, if it is not the default one.
        uneven: With `split_ranks`, whether ranks stop after equally many items (`"drop"`) or yield all (`"keep"`).
    """
    plan = stage_of("pipe", pipe)
    checks.one_of("uneven", uneven, ("drop", "keep"))
    if check_group(group) is not None and not split_ranks:
        raise ValueError("group says how to split over ranks.\nPass split_ranks=True with it.")
    kind = PipeDataset if plan.length(WHOLE) in (None, ENDLESS) else _SizedPipeDataset
    return kind(Pipe(plan), checks.integer("seed", seed), bool(split_ranks), group, uneven)


class PipeDataset(IterableDataset[T]):
    """What `as_dataset` returns."""

    def __init__(self, pipe: Pipe[T], seed: int, split_ranks: bool, group: Any, uneven: str) -> None:
        self._pipe, self._seed, self._group, self._uneven = pipe, seed, group, uneven
        self._place: tuple[int, int] | None = None if split_ranks else (0, 1)
        # In shared memory, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()  # type: ignore[no-untyped-call]
        self._idle: dict[tuple[int, ...], Loader[T]] = {}
        """The loader of the last finished pass, which keeps its memory caches and pools for the next."""

    @property
    def pipe(self) -> Pipe[T]:
        return self._pipe

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the random numbers of the passes to come. Without it, every pass is epoch 0."""
        self._epoch.fill_(checks.non_negative("epoch", epoch))
        # Accelerate's loaders call this before each pass, and nothing else shows that the dataset is in one.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("accelerate."):
            _warn_of_accelerate(self.pipe)

    def _rank(self) -> tuple[int, int]:
        return self._place or find_place(group=self._group)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return vars(self) | {"_place": self._rank(), "_group": None, "_idle": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()

    def __iter__(self) -> Iterator[T]:
        info = _this_worker()
        key = (*self._rank(), *((0, 0) if info is None else (info.id, info.num_workers)))
        loader = self._idle.pop(key, None) or self._loader(*key)
        loader.set_epoch(int(self._epoch))
        return _Pass(loader, self._idle, key)

    def _loader(self, rank: int, world_size: int, worker: int, workers: int) -> Loader[T]:
        plan = stage_of("pipe", self.pipe)
        length, level = plan.length(WHOLE), world_size > 1 and self._uneven == "drop"
        synced = any(isinstance(stage, FullSync) for stage in walk(plan)) and find_place()[1] > 1
        if workers and (synced or (level and length is None)):
            raise FeedlineError(
                "The ranks have to agree on where this pipe ends, as it has no length or a fullsync(), and cannot from "
                "a DataLoader's workers.\nUse feedline.Loader(pipe, workers=...), or num_workers=0, or give the pipe a "
                'length or cycle(). Ranks that need not stay in step can pass uneven="keep".'
            )
        if level and not workers and length is None:
            return Loader(self.pipe, seed=self._seed, rank=rank, world_size=world_size, group=self._group)
        lanes = world_size * max(workers, 1)
        # Anywhere else the plan itself ends all ranks together.
        uneven: Any = "drop" if level and (length == ENDLESS or pinned(plan)) else "keep"
        if length is not None and length != ENDLESS and lanes > 1:
            plan = _keeping_length(plan, int(length) - (int(length) % world_size if level else 0), world_size, lanes)
        return Loader(Pipe(plan), seed=self._seed, rank=worker * world_size + rank, world_size=lanes, uneven=uneven)


def _warn_of_accelerate(pipe: Pipe[Any]) -> None:
    if sys.modules["accelerate"].PartialState().num_processes > 1:
        problem = (
            "On several processes Accelerate and the Trainer do not split as_dataset(pipe) well: one process may do "
            "all the reading, batches of different lengths may fail to join, and an evaluation may count examples twice"
        )
    elif stage_of("pipe", pipe).length(WHOLE) is None:
        problem = (
            "Accelerate and the Trainer keep no position of as_dataset(pipe), and cannot work one out without a "
            "length, so a resume after the first epoch repeats or misses steps"
        )
    else:
        return
    warnings.warn(
        f"{problem}. Give a Loader to feedline.huggingface.attach(trainer, loader) or "
        "feedline.huggingface.register(accelerator, loader) instead.",
        stacklevel=3,
    )


class _SizedPipeDataset(PipeDataset[T]):
    def __len__(self) -> int:
        rank, world_size = self._rank()
        length = len(self.pipe)
        return length // world_size if self._uneven == "drop" else len(range(rank, length, world_size))


def _keeping_length(plan: Stage, length: int, world_size: int, lanes: int) -> Stage:
    """A plan whose lanes add up to the `len()` of each rank, which was given before the workers were known."""
    if not _skips_for_free(plan):
        early = Header(plan, length)
        split = Split(lanes)(name_nodes(early))
        whole = Split(lanes)(name_nodes(plan))
        lengths = [split.length(Share(lane, lanes)) for lane in range(lanes)]
        unsplit = sum(whole.length(Share(lane, lanes)) or 0 for lane in range(lanes)) == plan.length(WHOLE)
        if pinned(plan) or (unsplit and lengths == [Share(lane, lanes).of(length) for lane in range(lanes)]):
            return early if world_size > 1 else plan
    return ShardingFilter(Header(plan, length))


def _skips_for_free(plan: Stage) -> bool:
    """Whether a worker can pass over the others' items by index, so that workers leave even the batches unchanged."""
    while not plan.indexed and len(plan.inputs) == 1:
        if not (Trait.SKIPS_BY_INDEX in plan.traits or (transparent(plan) and not plan.draws)):
            return False
        (plan,) = plan.inputs
    return plan.indexed


class _Pass(Iterator[T]):
    """One worker's pass. StatefulDataLoader saves and loads the state of such an iterator."""

    def __init__(self, loader: Loader[T], idle: dict[tuple[int, ...], Loader[T]], key: tuple[int, ...]) -> None:
        self._loader: Loader[T] | None = loader
        self._idle, self._key = idle, key
        self._run: Iterator[T] | None = None
        plan = plan_of(loader)
        # A streamed source that saw the worker would take its own part of the data, and we a part of that.
        self._hidden = _this_worker() if anywhere(Trait.USER_SOURCE, plan) else None
        self._read_between_items = anywhere(Trait.BACKGROUND, plan)

    def __next__(self) -> T:
        if self._loader is None:
            raise StopIteration
        if self._hidden is not None:
            _hidden[:] = [self._hidden]
            swap_worker_info(None)
        try:
            if self._run is None:
                self._run = iter(self._loader)
            return next(self._run)
        except StopIteration:
            self._idle[self._key], self._loader = self._loader, None
            raise
        finally:
            if self._hidden is not None and not (self._read_between_items and self._loader):
                swap_worker_info(_hidden.pop() if _hidden else self._hidden)

    def state_dict(self) -> dict[str, Any]:
        # As text, since StatefulDataLoader flattens nested dicts and loses the empty ones.
        return {"feedline": json.dumps(self._loader.state_dict()) if self._loader else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["feedline"] is None:
            self._loader = None
        elif self._loader is not None:
            self._loader.load_state_dict(json.loads(state["feedline"]))
            self._run = None
