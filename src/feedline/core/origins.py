"""`Origin`: a source record that went into an item."""

from __future__ import annotations

from typing import Any, Protocol

from feedline.core.errors import FeedlineError


class Records(Protocol):
    """Some records of a source. It knows each by a key of its own choosing, and looks things up only when asked."""

    def path(self, key: int, /) -> str | None: ...

    def index(self, key: int, /) -> int | None: ...

    def read(self, key: int, /) -> Any: ...

    def place(self, key: int, /) -> str | None:
        """The file and the place in it, for a message. It must not read anything."""


class Origin:
    """A record that went into an item, as `Loader.origins()` lists them.

    >>> loader = fl.Loader(fl.items([[1, 2], [3, 4, 5]]).pack(4))
    >>> row = next(iter(loader))
    >>> origin = loader.origins()[1]
    >>> origin.index, origin.read(), origin.tokens, origin.columns
    (1, [3, 4, 5], range(0, 2), range(2, 4))

    Attributes:
        source: The name of its source in a `mix`, or `None`. Nested mixes give `"outer/inner"`.
        exact: `False` if the item came through a stage that does not say what its outputs are made of, such as `apply`.
            The record is then one that the stage had just read.
    """

    __slots__ = ("_key", "_records", "exact", "segment", "source")

    def __init__(self, records: Records, key: int) -> None:
        self._records, self._key = records, key
        self.source: str | None = None
        self.exact = True
        self.segment: tuple[int, int, int] | None = None
        """What `tokens` and `columns` are made from: the first token, the first column, and how many there are."""

    @property
    def path(self) -> str | None:
        """The record's file, or `None` for data that is not read from files."""
        return self._records.path(self._key)

    @property
    def index(self) -> int | None:
        """The record's number in its file or sequence, from 0, or `None` if the record is not known.

        Where reading began inside a file, the records before that place are counted when this is first asked for.
        """
        return self._records.index(self._key)

    @property
    def tokens(self) -> range | None:
        """After `pack`, which tokens of the record's sequence are in the row. An end token counts as the last."""
        return self.segment and range(self.segment[0], self.segment[0] + self.segment[2])

    @property
    def columns(self) -> range | None:
        """After `pack`, where in the row those tokens are."""
        return self.segment and range(self.segment[1], self.segment[1] + self.segment[2])

    @property
    def place(self) -> str | None:
        """The record's place as errors name it, such as `"a.jsonl, line 7"`."""
        return self._records.place(self._key)

    def read(self) -> Any:
        """Read the record again, as its source gives it, before any map."""
        return self._records.read(self._key)

    def copy(self) -> Origin:
        twin = Origin(self._records, self._key)
        twin.source, twin.exact, twin.segment = self.source, self.exact, self.segment
        return twin

    def _values(self) -> tuple[Any, ...]:
        return self.source, self.path, self.index, self.segment, self.exact

    def __eq__(self, other: object) -> bool:
        return self._values() == other._values() if isinstance(other, Origin) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        more = f", tokens={self.tokens}" * (self.segment is not None) + ", exact=False" * (not self.exact)
        return f"Origin(source={self.source!r}, path={self.path!r}, index={self.index!r}{more})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process, such as one gathered from all ranks, keeps the numbers and leaves the data."""
        why = "This origin was pickled, and has left its source behind.\nCall read() before pickling it."
        state = {"source": self.source, "exact": self.exact, "segment": self.segment}
        return Origin, (_Unreadable(why, self.path, self.index, self.place), 0), (None, state)


class _Unreadable:
    def __init__(self, why: str, path: str | None = None, index: int | None = None, place: str | None = None) -> None:
        self._why, self._path, self._index, self._place = why, path, index, place

    def path(self, key: int) -> str | None:
        return self._path

    def index(self, key: int) -> int | None:
        return self._index

    def place(self, key: int) -> str | None:
        return self._place

    def read(self, key: int) -> Any:
        raise FeedlineError(self._why)


_NOT_KNOWN = _Unreadable(
    "It is not known which record this was: the item came out of a checkpoint or a cache, and not from its source."
)


def unknown() -> list[Origin]:
    """The origins of an item that cannot be traced."""
    origin = Origin(_NOT_KNOWN, 0)
    origin.exact = False
    return [origin]
