"""`items`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, overload

from feedline.core import checks
from feedline.io.arrays import ZarrRows, is_zarr_array
from feedline.pipe.base import PipeBase, T_co, pipe_of, stage_of
from feedline.stages import sources

if TYPE_CHECKING:
    from feedline.pipe import Pipe

T = TypeVar("T")
Resume = Literal["state", "reread"] | None


class Dataset(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


@overload
def items(
    data: Iterable[T] | Callable[[], Iterable[T]],
    *,
    indexed: bool | None = None,
    resume: Resume = None,
    seed_globals: bool = False,
    by_shard: bool = False,
) -> Pipe[T]: ...
@overload
def items(
    data: Dataset[T], *, indexed: bool | None = None, resume: Resume = None, seed_globals: bool = False
) -> Pipe[T]: ...
def items(
    data: Any, *, indexed: bool | None = None, resume: Resume = None, seed_globals: bool = False, by_shard: bool = False
) -> Pipe[Any]:
    """A pipe over a sequence, a dataset, an iterable or a generator function.

    >>> list(fl.items(range(3)))
    [0, 1, 2]

    Args:
        indexed: Whether to read by index, which makes shuffling, splitting and resuming free. By default that is done
            for anything with `__len__` and `__getitem__`, except a mapping or a torch `IterableDataset`. Pass
            `True` for a Zarr array.
        resume: How a streamed source is restored: through its own `state_dict` and `load_state_dict` (`"state"`, the
            default where it has them), or by reading it again and skipping (`"reread"`).
        seed_globals: Seed `random`, NumPy and torch for each item, for a dataset that draws from them.
        by_shard: For a Hugging Face `IterableDataset`: give each lane shards of its own, so that none reads them all.
    """
    checks.one_of("resume", resume, (None, "state", "reread"))
    if isinstance(data, PipeBase) or hasattr(type(data), "__feedline_pipe__"):
        return pipe_of(stage_of("data", data))
    data = sources.checked_source(data)
    kind = type(data).__name__
    if by_shard:
        if indexed or seed_globals:
            raise ValueError("by_shard=True cannot be combined with indexed=True or seed_globals=True.")
        return pipe_of(sources.sharded(data, reread=resume == "reread"))
    if indexed and is_zarr_array(data):
        data = ZarrRows(data)
    if indexed and not sources.has_index(data):
        raise TypeError(f"indexed=True needs __len__ and __getitem__, which {kind} does not have.")
    if indexed and resume is not None:
        raise ValueError("resume is for streamed sources: an indexed one resumes at its index.\nLeave resume out.")
    if indexed or (indexed is None and resume is None and sources.looks_indexed(data)):
        return pipe_of(sources.Indexed(data, seed_globals))
    if resume == "state" and not sources.has_state(data):
        raise TypeError(f'resume="state" needs state_dict and load_state_dict, which {kind} does not have.')
    if resume is None:
        resume = "state" if sources.resumes_by_state(data) else "reread"
    return pipe_of(sources.Streamed(data, resume, seed_globals))
