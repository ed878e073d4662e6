"""`write_shards`: its arguments, and how lanes, ranks and workers share the job."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from feedline.core import checks
from feedline.core.progress import progress_bar
from feedline.core.stage import ENDLESS, WHOLE, Stage, Trait, walk
from feedline.io.listing import Listing, Path, as_path
from feedline.loader.loader import Loader, plan_of, rebuilt
from feedline.pipe import Pipe
from feedline.pipe.base import stage_of
from feedline.pipe.reading import checked_storage_options
from feedline.pipe.sources import items
from feedline.run.compile import lower, name_nodes
from feedline.run.ranks.place import find_place

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from feedline.io.writing.shards import ShardSpec


def write_shards(
    pipe: Iterable[Any],
    pattern: Path,
    *,
    max_items: int | None = None,
    max_bytes: int | None = None,
    schema: Any = None,
    dtype: DTypeLike | None = None,
    resume: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> list[str]:
    """Write the items of a pipe, loader or other iterable as numbered files or URLs, and return their paths.

    The extension picks the format: `.tar` (WebDataset samples), `.jsonl`, either with `.gz`, `.bz2`, `.xz` or `.zst`
    after it, `.parquet`, or `.bin` (documents of tokens, with Megatron's `.idx`). A shard ends at `max_items`, or
    before it would pass `max_bytes`, counted before compression. Each file appears whole or not at all. A pattern that
    fits a file which the pipe reads is refused.

    With `{lane}` in the pattern, each lane of a loader writes shards of its own. The ranks share the lanes, and a
    rank's workers write them side by side. The result is then the paths of this rank.

    >>> fl.write_shards(fl.items(range(5)).map(lambda n: {"cls": n}), "out/part-{:02d}.tar", max_items=3)
    ['out/part-00.tar', 'out/part-01.tar']
    >>> fl.write_shards(fl.Loader(fl.items([[1, 2], [3], [4]]), lanes=2), "out/{lane}-{}.bin", resume=True)
    ['out/0-0.bin', 'out/1-0.bin']

    Args:
        schema: The column types of Parquet.
        dtype: The type of the tokens in a `.bin`. By default it is the first document's, or int32 for a list.
        resume: Keep a hidden note of the progress, and if there is one, go on after the last whole shard.
        storage_options: fsspec's options for a URL, and `timeout` and `retries`.
    """
    from feedline.io.writing.destination import destination_of
    from feedline.io.writing.shards import ShardSpec, refuse_to_replace

    if isinstance(pipe, str | bytes | Mapping) or not isinstance(pipe, Iterable):
        raise TypeError(f"write_shards takes the items first and then the pattern, not {type(pipe).__name__} first.")
    plan = plan_of(pipe) if isinstance(pipe, Loader) else stage_of("pipe", pipe) if isinstance(pipe, Pipe) else None
    if plan is not None and plan.length(WHOLE) == ENDLESS:
        raise ValueError("This pipe never ends, so it would fill the disk.\nLimit it with header(n).")
    spec = ShardSpec(
        destination_of(as_path(pattern), checked_storage_options(storage_options)),
        None if max_items is None else checks.positive("max_items", max_items),
        None if max_bytes is None else checks.positive("max_bytes", max_bytes),
        schema,
        dtype,
    )
    if plan is not None:
        refuse_to_replace(spec.destination, _listed_files(plan))
    if spec.destination.by_lane:
        if plan is None:
            raise TypeError(
                f"{{lane}} needs a pipe or a loader, which can be split, not {type(pipe).__name__}.\n"
                "Wrap the items in fl.items()."
            )
        return _write_lanes(pipe if isinstance(pipe, Loader) else Loader(Pipe(plan)), spec, resume, progress)
    if resume and isinstance(pipe, Pipe):
        with Loader(pipe, rank=0, world_size=1) as loader:
            return _write_stream(loader, spec, resume, progress)
    return _write_stream(pipe, spec, resume, progress)


def _write_stream(source: Iterable[Any], spec: ShardSpec, resume: bool, progress: bool) -> list[str]:
    from feedline.loader.writing_job import WritingJob

    layout = source.state_dict()["layout"] if isinstance(source, Loader) else {"world_size": 1}
    split = layout["world_size"] > 1
    rank, world_size = (layout["rank"], layout["world_size"]) if split else _launched_as()
    job = WritingJob(spec, resume, rank=rank if world_size > 1 else None, split=split)
    with progress_bar("Writing", _length(source), show=progress) as show:
        return job.run(source, show)


def _launched_as() -> tuple[int, int]:
    try:
        return find_place()
    except ValueError:  # The variables of some other launcher, which say nothing about this process.
        return 0, 1


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:
        return None


@dataclass(frozen=True)
class _LaneWriter:
    """Writes a lane as a job of its own, whose files and progress do not depend on the rank or worker that runs it."""

    plan: Stage
    spec: ShardSpec
    resume: bool
    lanes: int
    seed: int
    epoch: int

    __name__ = "write_shards"

    def options(self, lane: int) -> dict[str, Any]:
        """The arguments of a loader that gives one lane whole."""
        return {"seed": self.seed, "rank": lane, "world_size": self.lanes, "lanes": self.lanes, "uneven": "keep"}

    def __call__(self, lane: int) -> list[str]:
        return self.write(Loader(Pipe(self.plan), **self.options(lane)), lane, False)

    def write(self, loader: Loader[Any], lane: int, progress: bool) -> list[str]:
        from feedline.loader.writing_job import WritingJob

        with loader, progress_bar(f"Writing lane {lane}", _length(loader), show=progress) as show:
            loader.set_epoch(self.epoch)
            return WritingJob(self.spec, self.resume, lane, self.lanes).run(loader, show)


def _write_lanes(loader: Loader[Any], spec: ShardSpec, resume: bool, progress: bool) -> list[str]:
    state, plan = loader.state_dict(), plan_of(loader)
    if state["position"] is not None:
        raise ValueError("{lane} writes whole lanes, and this loader is in mid-epoch.\nPass resume=True to a new one.")
    lanes, rank, world_size = (state["layout"][name] for name in ("lanes", "rank", "world_size"))
    _refuse_like_names(spec, lanes)
    own = range(rank, lanes, world_size)
    writer = _LaneWriter(plan, spec, resume, lanes, state["seed"], state["epoch"])
    if len(own) == 1 or not all(Trait.PORTABLE in stage.traits for stage in walk(lower(name_nodes(plan)))):
        # The lanes are read here in turn, and the workers run their maps.
        loaders = ((rebuilt(loader, group=None, progress=False, **writer.options(lane)), lane) for lane in own)
        return [path for each, lane in loaders for path in writer.write(each, lane, progress)]
    alone = {"rank": 0, "world_size": 1, "lanes": 1, "group": None, "uneven": "keep", "timeout": None, "prefetch": 0}
    paths: list[str] = []
    with (
        rebuilt(loader, stage_of("lanes", items(own).map(writer)), progress=False, **alone) as jobs,
        progress_bar("Writing lanes", len(own), show=progress) as show,
    ):
        for done, written in enumerate(jobs, 1):
            paths += written
            show(done)
    return paths


def _refuse_like_names(spec: ShardSpec, lanes: int) -> None:
    destination = spec.destination
    shards = range(111 if destination.numbered else 1)
    names = [destination.path(number, lane) for lane in range(min(lanes, 111)) for number in shards]
    if len(set(names)) < len(names):
        raise ValueError(
            f"{destination} can give the shards of two lanes one name.\n"
            'Put a sign between the numbers, such as "part-{lane:03d}-{:05d}.tar".'
        )


def _listed_files(plan: Stage) -> Iterator[str]:
    for stage in walk(plan):
        if isinstance(listing := getattr(stage, "listing", None), Listing):
            yield from listing.paths
