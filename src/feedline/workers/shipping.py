"""Sending a job to another process, with errors that name the stage at fault."""

from __future__ import annotations

from typing import Any

from feedline.core.errors import WorkerError
from feedline.workers.pickling import dumps_definition, loads_definition
from feedline.workers.pool import Job

_ADVICE = (
    "Build what cannot be pickled inside the worker with per_worker(), keep the stage in this process with "
    'inline=True, or let workers inherit it with start_method="fork".'
)


def _error(label: str, problem: str, cause: BaseException) -> WorkerError:
    error = WorkerError(f"{label} {problem}: {type(cause).__name__}: {cause}\n{_ADVICE}")
    error.__cause__ = cause
    vars(error)["in_transit"] = True
    return error


class _Part:
    """Announces a stage while the job is being loaded, so that a failure can be put down to it."""

    def __init__(self, label: str) -> None:
        self._label = label

    def __reduce__(self) -> tuple[Any, ...]:
        return _loading, (self._label,)


_announced: list[str] = []


def _loading(label: str) -> None:
    _announced[:] = [label]


def pack_job(job: Job, *, same_machine: bool = False) -> bytes:
    """Pickle the parts in turn, and then the function, which only refers back to them."""
    try:
        return dumps_definition(
            [*((_Part(label), part) for label, part in job.parts), _Part(job.label), job.fn], same_machine=same_machine
        )
    except Exception as error:
        for label, part in job.parts:
            try:
                dumps_definition(part, same_machine=same_machine)
            except Exception as cause:
                raise _error(label, "cannot be sent to a worker", cause) from cause
        raise _error(job.label, "cannot be sent to a worker", error) from error


def unpack_job(data: bytes | bytearray | memoryview) -> Any:
    """Return the job's function."""
    _loading("A stage")
    try:
        return loads_definition(data)[-1]
    except Exception as error:
        raise _error(_announced[0], "cannot be loaded in a worker", error) from error
