"""A pass over a datapipe: in a `for` loop, in a worker of torch's DataLoader, or as a native pipe."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from feedline.core import seeds
from feedline.core.stage import WHOLE, Share
from feedline.datapipes import pytorch
from feedline.datapipes.base import own_iter
from feedline.datapipes.custom import is_sharded_by_run, stand_in_for
from feedline.datapipes.graph import reachable, streams_read_by
from feedline.datapipes.iter.sharding import ShardingFilter
from feedline.datapipes.planning import Input, Planned, Planner, Random
from feedline.loader import Loader
from feedline.pipe import Pipe


def applied_share(datapipe: Input) -> Share:
    """The part that `apply_sharding` has asked for."""
    graph = reachable([datapipe], streams_read_by)
    shares = {each.share for each in graph if isinstance(each, ShardingFilter) and not is_sharded_by_run(each)} - {
        WHOLE
    }
    if len(shares) > 1:
        raise ValueError(
            "The sharding filters of this datapipe were given different shards.\n"
            "Call apply_sharding with the same arguments on each."
        )
    return shares.pop() if shares else WHOLE


def marks_rank_split(datapipe: Input) -> bool:
    """Whether TorchData would split the stream over ranks at this very datapipe."""
    return datapipe.splits_ranks if isinstance(datapipe, ShardingFilter) else hasattr(type(datapipe), "apply_sharding")


def sources_outside_rank_split(datapipe: Input) -> list[Input]:
    """The sources from which items reach `datapipe` without passing such a mark."""
    graph = reachable([datapipe], lambda each: [] if marks_rank_split(each) else streams_read_by(each))
    return [each for each in graph if not marks_rank_split(each) and not streams_read_by(each)]


def native_pipe(datapipe: Input) -> Pipe[Any]:
    if (share := applied_share(datapipe)) != WHOLE:
        raise ValueError(
            f"apply_sharding has set this datapipe to shard {share.lane} of {share.lanes}, and a feedline Loader "
            f"splits by itself.\nLeave the call out, and pass rank={share.lane}, world_size={share.lanes} to it."
        )
    return Planner(datapipe, "loader")(datapipe)


def traversal_step(datapipe: Input) -> Any:
    return pytorch.traversal_step(datapipe, streams_read_by)


def iterate(datapipe: Input) -> Iterator[Any]:
    if (stand_in := stand_in_for(datapipe)) is not None:
        return iter(stand_in)
    share, worker = applied_share(datapipe), pytorch.worker_serving(datapipe)
    if share == WHOLE and worker is not None and not _sharded_by_torch(datapipe, worker):
        share = Share(worker.id, worker.num_workers)
    if share != WHOLE:
        return _run_share(datapipe, share, worker)
    if (own := own_iter(datapipe)) is None:
        return run_plan(datapipe)
    datapipe.reset()
    return own(datapipe)


def _sharded_by_torch(datapipe: Input, worker: Any) -> bool:
    """Whether torch has called an `apply_sharding` of the user's own."""
    graph = reachable([datapipe], streams_read_by)
    return worker.dataset is not datapipe and any(hasattr(type(each), "apply_sharding") for each in graph)


def run_plan(datapipe: Input) -> Iterator[Any]:
    if not isinstance(datapipe, Planned):
        raise NotImplementedError(f"{type(datapipe).__name__} must define __iter__.")
    planner = Planner(datapipe, "loop")
    pipe = planner.reseeded(datapipe._plan(planner))
    _spend_seeds(planner)
    return iter(pipe)


def _run_share(datapipe: Input, share: Share, worker: Any) -> Iterator[Any]:
    planner = Planner(datapipe, "loader")
    pipe = planner(datapipe)
    seed = next((each._seed for each in planner.graph if isinstance(each, ShardingFilter)), None)
    if seed is None and worker is not None:
        passes = vars(datapipe)["_feedline_passes"] = vars(datapipe).get("_feedline_passes", 0) + 1
        seed = seeds.key(worker.seed - worker.id, passes)
    _spend_seeds(planner)
    loader = Loader(
        pipe, seed=planner.seed if seed is None else seed, rank=share.lane, world_size=share.lanes, uneven="keep"
    )
    run = iter(loader)
    run.driver.close_pools_at_end()
    return run


def _spend_seeds(planner: Planner) -> None:
    for each in planner.graph:
        if isinstance(each, Random | ShardingFilter):
            each._seed = None
