"""The exceptions that feedline raises itself. A user function's exception keeps its own type."""

from feedline.core.terminal import printable_lines


class FeedlineError(Exception):
    """The base of feedline's own errors. They quote names from data files, so they escape control characters."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())

    def add_note(self, note: str) -> None:
        super().add_note(printable_lines(note))


class StateError(FeedlineError):
    """A checkpoint does not fit this pipeline, or cannot be restored exactly."""


class DataError(FeedlineError):
    """A file or record is cut, damaged or not what it should be."""


class WorkerError(FeedlineError):
    """A worker could not start, timed out, kept dying, or could not be sent its work."""
