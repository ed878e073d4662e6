"""How a request fails."""

from feedline.core.errors import FeedlineError


class NetworkError(FeedlineError):
    """A URL could not be listed or read. `on_error="skip"` never skips this, since the data itself is not at fault.

    `status` is the server's HTTP status, if it gave one.
    """

    skippable = False
    status: int | None = None


class Fault(Exception):
    """One failed request. It stays inside this package, because its text and its causes may hold credentials."""

    def __init__(
        self, reason: str, *, lasting: bool = False, status: int | None = None, pause: float | None = None
    ) -> None:
        super().__init__(reason)
        self.status = status
        self.pause = pause
        """The seconds that the server asks us to wait."""
        passing = status is None or status in (408, 425, 429) or (status >= 500 and status != 501)
        over_quota = status == 403 and pause is not None  # GitHub and others say 403 where most say 429.
        self.lasting = lasting or not (passing or over_quota)

    @property
    def is_outage(self) -> bool:
        """Whether the server is out of reach or broken, as opposed to refusing this request."""
        return not self.lasting and (self.status is None or self.status >= 500)
