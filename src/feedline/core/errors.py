"""The exceptions that feedline raises itself. A user function's exception keeps its own type."""


class FeedlineError(Exception):
    """The base of feedline's own errors."""


class StateError(FeedlineError):
    """A checkpoint does not fit this pipeline, or cannot be restored exactly."""


class DataError(FeedlineError):
    """A file or record is cut, damaged or not what it should be."""


class WorkerError(FeedlineError):
    """A worker could not start, timed out, kept dying, or could not be sent its work."""
