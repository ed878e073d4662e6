"""What a file format provides: its records in blocks, from a position, and where a file can be divided."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, NamedTuple

from feedline.core.errors import DataError, FeedlineError
from feedline.io.compression import MAGIC_BYTES, compression_of
from feedline.io.source import Source

MAX_TEXT_BYTES = 1 << 28
MAX_MEMBER_BYTES = 1 << 30
# A block's records should still be in the processor's cache when the consumer gets to them.
BLOCK_BYTES = 1 << 16

FilePosition = tuple[int, int]
"""An offset (in bytes, or in rows or members where the format has a table of them), and the line there (0: unknown)."""

BEGINNING: FilePosition = (0, 1)


class Block(NamedTuple):
    """Records that were parsed together.

    Parsing again from `start` gives the same items, if in other blocks, so a start and an index are an exact position.
    A bad record keeps its place in `items`, as a `DataError`, and sets `damaged`.
    The consumer may empty `items` before it asks for the next block.
    """

    start: FilePosition
    items: list[Any]
    unit: str
    locate: Callable[[int], int]
    """The line, byte, row or member (as `unit` says) of the item at an index."""
    damaged: bool = False

    def only(self, kept: list[int]) -> "Block":
        """The block without the items whose index is not in `kept`."""
        locate = self.locate
        return self._replace(items=[self.items[index] for index in kept], locate=lambda index: locate(kept[index]))


@dataclass(frozen=True, kw_only=True)
class Format:
    """How to parse one kind of file. The fields are the reader's options."""

    max_record_bytes: int = MAX_MEMBER_BYTES

    offsets_are_bytes: ClassVar[bool] = True

    def open(self, file: BinaryIO, name: str, *, seekable: bool) -> Source:
        source = Source(file, name, seekable=seekable)
        if compression := self.compression(source.head(MAGIC_BYTES)):
            source.unpack(compression)
        return source

    def compression(self, head: bytes) -> str | None:
        return compression_of(head)

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        """Parse from `start` up to the offset `stop`. Raise `DataError` where the rest of the file is lost."""
        raise NotImplementedError

    def boundary(self, source: Source, part: int, whole: int) -> int:
        """Return the offset of a record that starts about `part / whole` into a seekable source.

        It must never fall as `part` grows. It may be a well-founded guess: the lane before checks it by `arrive`.
        """
        raise NotImplementedError

    def can_divide(self, source: Source) -> bool:
        """Whether `boundary` works on this source."""
        return source.seekable

    def first_record(self, data: bytes, file: BinaryIO, name: str) -> Any:
        """Parse the record that starts `data`, a piece of `file`. Formats that can be indexed provide it."""
        raise NotImplementedError

    def shape(self) -> dict[str, Any]:
        """The options that decide which records there are, as plain JSON, for a checkpoint to hold."""
        return {}

    def records(self, file: BinaryIO, name: str = "<stream>") -> Iterator[Any]:
        """Yield the records of an open binary stream, from where it stands, and raise at the first bad one."""
        seekable = getattr(file, "seekable", bool)() and file.tell() == 0
        for block in self.blocks(self.open(file, name, seekable=seekable), BEGINNING, None):
            for item in block.items:
                if isinstance(item, DataError):
                    raise item
                yield item


def arrive(source: Source, offset: int, stop: int | None) -> bool:
    """Whether the record at `offset` belongs to the next lane. Passing `stop` shows that it was no boundary."""
    if stop is None or offset < stop:
        return False
    if offset > stop:
        raise false_boundary(source, stop)
    return True


def false_boundary(source: Source, offset: int) -> FeedlineError:
    return FeedlineError(
        f"{source.name} cannot be divided among lanes at byte {offset:,}: what looks like the start of a record "
        "there lies inside another.\nPut sharding_filter() after the reader, so that every lane reads all of it."
    )


def in_blocks(records: Iterator[tuple[int, int, Any]]) -> Iterator[Block]:
    """Gather `(offset, size, record)` into blocks. The records before a fault are handed on before it is raised."""
    while True:
        offsets: list[int] = []
        items: list[Any] = []
        room = BLOCK_BYTES
        try:
            for offset, size, item in records:
                offsets.append(offset)
                items.append(item)
                room -= size
                if room <= 0 or type(item) is DataError:
                    break
        except DataError:
            if items:
                yield _block(offsets, items)
            raise
        if not items:
            return
        yield _block(offsets, items)


def _block(offsets: list[int], items: list[Any]) -> Block:
    return Block((offsets[0], 0), items, "byte", offsets.__getitem__, type(items[-1]) is DataError)
