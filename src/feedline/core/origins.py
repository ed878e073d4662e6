"""`Origin`, a source record that went into an item, and `MadeOf`, the cheaper form in which stages pass that on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from feedline.core.errors import FeedlineError


class Records(Protocol):
    """Some records of a source. It knows each by a key of its own choosing, and looks things up only when asked."""

    def path(self, key: int, /) -> str | None: ...

    def index(self, key: int, /) -> int | None: ...

    def read(self, key: int, /) -> Any: ...

    def place(self, key: int, /) -> str | None:
        """The file and the place in it, for a message. It must not read anything."""


PackedRow: TypeAlias = "tuple[list[MadeOf], Sequence[int], int]"
"""A packed row: its sequences, their lengths in it, and the token of the first at which the row begins."""

MadeOf: TypeAlias = "tuple[Records, int] | PackedRow | list[MadeOf] | Named | Inexact"
"""What an item was made of, as a tree that is never changed. A pair is one record, and a list is a batch.

The frequent kinds are built-in types, which take a third of the time to make and to pickle.
"""


class Named(NamedTuple):
    """An item of a source of a mix."""

    name: str
    item: MadeOf


class Inexact(NamedTuple):
    """An item that came through a stage which does not say what its outputs are made of."""

    item: MadeOf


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

    __slots__ = ("_record", "_segment", "exact", "source")

    def __init__(
        self, record: tuple[Records, int], source: str | None, segment: tuple[int, int, int] | None, exact: bool
    ) -> None:
        self._record, self.source, self.exact = record, source, exact
        self._segment = segment
        """The first token, the first column, and how many there are."""

    @property
    def path(self) -> str | None:
        """The record's file, or `None` for data that is not read from files."""
        records, key = self._record
        return records.path(key)

    @property
    def index(self) -> int | None:
        """The record's number in its file or sequence, from 0, or `None` if the record is not known.

        Where reading began inside a file, the records before that place are counted when this is first asked for.
        """
        records, key = self._record
        return records.index(key)

    @property
    def tokens(self) -> range | None:
        """After `pack`, which tokens of the record's sequence are in the row. An end token counts as the last."""
        return self._segment and range(self._segment[0], self._segment[0] + self._segment[2])

    @property
    def columns(self) -> range | None:
        """After `pack`, where in the row those tokens are."""
        return self._segment and range(self._segment[1], self._segment[1] + self._segment[2])

    @property
    def place(self) -> str | None:
        """The record's place as errors name it, such as `"a.jsonl, line 7"`."""
        records, key = self._record
        return records.place(key)

    def read(self) -> Any:
        """Read the record again, as its source gives it, before any map."""
        records, key = self._record
        return records.read(key)

    def _values(self) -> tuple[Any, ...]:
        return self.source, self.path, self.index, self._segment, self.exact

    def __eq__(self, other: object) -> bool:
        return self._values() == other._values() if isinstance(other, Origin) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        more = f", tokens={self.tokens}" * (self._segment is not None) + ", exact=False" * (not self.exact)
        return f"Origin(source={self.source!r}, path={self.path!r}, index={self.index!r}{more})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process, such as one gathered from all ranks, keeps the numbers and leaves the data."""
        why = "This origin was pickled, and has left its source behind.\nCall read() before pickling it."
        record = _Unreadable(why, self.path, self.index, self.place), 0
        return Origin, (record, self.source, self._segment, self.exact)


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


_NOT_KNOWN = "It is not known which record this was: the item came out of a checkpoint or a cache, not from its source."

UNKNOWN = Inexact((_Unreadable(_NOT_KNOWN), 0))
"""What an item that cannot be traced is made of."""


_NEW = object.__new__


def origins_in(item: MadeOf) -> list[Origin]:
    """The records of an item, in its own order."""
    found: list[Origin] = []
    _gather(item, None, None, True, found)
    return found


def _gather(
    item: Any, source: str | None, segment: tuple[int, int, int] | None, exact: bool, found: list[Origin]
) -> None:
    kind = type(item)
    if kind is list:
        for member in item:
            _gather(member, source, segment, exact, found)
    elif kind is tuple and len(item) == 2:
        found.append(Origin(item, source, segment, exact))
    elif kind is tuple:
        sequences, lengths, token = item
        column = 0
        for at, sequence in enumerate(sequences):
            own = segment or (token, column, lengths[at])
            if type(sequence) is tuple and len(sequence) == 2:  # The usual case. Each call spared halves its cost.
                found.append(origin := _NEW(Origin))
                origin._record = sequence
                origin._segment = own
                origin.source = source
                origin.exact = exact
            else:
                _gather(sequence, source, own, exact, found)
            token, column = 0, column + lengths[at]
    elif kind is Named:
        _gather(item.item, item.name if source is None else f"{source}/{item.name}", segment, exact, found)
    else:
        _gather(item.item, source, segment, False, found)


def members_of(batch: MadeOf, members: int | list[int]) -> MadeOf:
    """One member of a batch, or a batch of some of them. Where they cannot be told apart, the whole, as inexact."""
    if isinstance(batch, Named):
        return Named(batch.name, members_of(batch.item, members))
    if not isinstance(batch, list):
        return Inexact(batch)
    return batch[members] if isinstance(members, int) else [batch[member] for member in members]
