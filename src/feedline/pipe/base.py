"""What all the parts of `Pipe` stand on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from feedline.core.stage import ENDLESS, WHOLE, Length, Stage, walk
from feedline.run.alone import run_alone
from feedline.run.driver import Run

if TYPE_CHECKING:
    from feedline.pipe import Pipe

T_co = TypeVar("T_co", covariant=True)


class PipeBase(Generic[T_co]):
    _whole: ClassVar[type[Pipe[Any]]]
    """`Pipe`, which puts all the parts together and then sets this."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def __iter__(self) -> Run[T_co]:
        return run_alone(self._stage)

    def _of(self, stage: Stage) -> Pipe[Any]:
        return pipe_of(stage)


def pipe_of(stage: Stage) -> Pipe[Any]:
    return PipeBase._whole(stage)


def stage_of(name: str, pipe: object) -> Stage:
    """The plan of an argument that must be a pipe. Other kinds of pipeline convert through `__feedline_pipe__()`."""
    if hasattr(type(pipe), "__feedline_pipe__"):
        pipe = pipe.__feedline_pipe__()  # type: ignore[attr-defined]
    if not isinstance(pipe, PipeBase):
        raise TypeError(f"{name} must be a feedline pipe, not a {type(pipe).__name__}.\nWrap it in feedline.items().")
    return pipe._stage


def exact_length(length: Length, plan: Stage) -> int:
    if length == ENDLESS:
        raise TypeError("This pipe is endless, so it has no len().\nEnd it with header(n).")
    if length is None:
        culprit = next((stage for stage in walk(plan) if stage.length(WHOLE) is None), plan)
        raise TypeError(f"This pipe has no len(): only reading would tell how many items {culprit.label} gives.")
    return int(length)
