"""The interface between a file format and the reader stage.

A format turns one open file into records, each with the offset from which it can be parsed again. The reader stage does
the rest for every format: listing, URLs, unpacking, dividing files among lanes, skipping errors and resuming.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, NamedTuple, Self

from feedline.core.buffers import size_of
from feedline.core.errors import DataError, FeedlineError
from feedline.io.compression import MAGIC_BYTES, compression_of
from feedline.io.formats.file_index import FileIndex, RandomFile
from feedline.io.formats.file_list import FileList
from feedline.io.listing import Listing
from feedline.io.source import Source

MAX_TEXT_BYTES = 1 << 28
MAX_MEMBER_BYTES = 1 << 30
# A block's records should still be in the processor's cache when the consumer gets to them.
BLOCK_BYTES = 1 << 16
_RECORD_OVERHEAD_BYTES = 128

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
    side_files: Collection[int] = ()
    """The indices of items that are no data, such as `.DS_Store`. They stay, since saved states count them."""
    numbers: list[int] | None = None
    """Set by the reader stage where a lane keeps only some of a block's records: their numbers in the file."""

    def only(self, kept: list[int]) -> "Block":
        """The block without the items whose index is not in `kept`."""
        locate, side_files = self.locate, self.side_files
        return self._replace(
            items=[self.items[index] for index in kept],
            locate=lambda index: locate(kept[index]),
            side_files=side_files and {new for new, old in enumerate(kept) if old in side_files},
        )


@dataclass(frozen=True, kw_only=True)
class Format:
    """How to parse one kind of file. The fields of a subclass are its reader's options.

    A new format needs `parse`. It adds `boundary` so that lanes can share a file without each reading all of it, and
    `blocks` in place of `parse` if a library parses many records in one call.
    """

    # An index is stored under the `repr` of its format, so a new field here or in a subclass needs `repr=False`.
    max_record_bytes: int = MAX_MEMBER_BYTES

    unit: ClassVar[str] = "byte"
    """What an offset counts: bytes of the unpacked file, or else something like "row" or "member"."""
    one_record_per_file: ClassVar[bool] = False
    """If so, the reader keeps the length and the index of its paths, and deals whole files to the lanes."""
    has_side_files: ClassVar[bool] = False
    """Whether its blocks may name `side_files`."""

    def parse(self, source: Source, offset: int) -> Iterator[tuple[int, Any]]:
        """Yield `(offset, record)` from `offset` on, which is 0, one that was yielded before, or a `boundary`.

        Offsets must not fall. Records that can only be parsed together may share one. Yield `source.fault(...)` in
        place of a bad record, and raise `source.broken(...)` where the rest of the file is lost.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method parse(source, offset).")

    def boundary(self, source: Source, part: int, whole: int) -> int:
        """Return the offset of a record that starts about `part / whole` into a seekable source, or else its end.

        It must never fall as `part` grows. It may be a well-founded guess, since the lane that reads up to there
        checks that it arrives at the same offset.
        """
        raise NotImplementedError

    def shape(self) -> dict[str, Any]:
        """The options that decide which records there are, as plain JSON, for a checkpoint to hold."""
        return {}

    def compression(self, head: bytes) -> str | None:
        """Name the compression of a file that starts with `head`, or None to take the file as it is."""
        return compression_of(head)

    def select(self, files: FileList) -> tuple[Sequence[str], Self]:
        """Return the paths to read in place of those that were matched, and the format with what it learned of them.

        It is for a folder with a manifest, or for files that come in pairs.
        """
        return files.paths, self

    def index(self, file: RandomFile) -> FileIndex | None:
        """The file's own table of records, for `indexed=True`. With None, it is scanned once for `first_record`."""
        return None

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        """Parse from `start` up to the offset `stop`. Raise `DataError` where the rest of the file is lost."""
        offsets: list[int] = []
        items: list[Any] = []
        room = BLOCK_BYTES
        try:
            for offset, item in self._parse_between(source, start[0], stop):
                # A restore parses from a block's first offset, so records that share one stay in one block.
                if room <= 0 and offset != offsets[-1]:
                    yield _block(offsets, items, self.unit, DataError in map(type, items))
                    offsets, items, room = [], [], BLOCK_BYTES
                offsets.append(offset)
                items.append(item)
                room -= size_of(item) + _RECORD_OVERHEAD_BYTES
        except DataError:
            if items:
                yield _block(offsets, items, self.unit, DataError in map(type, items))
            raise
        if items:
            yield _block(offsets, items, self.unit, DataError in map(type, items))

    def _parse_between(self, source: Source, start: int, stop: int | None) -> Iterator[tuple[int, Any]]:
        last = 0
        for offset, item in self.parse(source, start):
            if offset < last:
                raise FeedlineError(
                    f"{type(self).__name__}.parse gave the offset {offset:,} after {last:,} in {source.name}.\n"
                    "Give offsets that never fall, counted from the start of the file."
                )
            if arrive(source, offset, stop):
                return
            if (last := offset) >= start:
                yield offset, item
        source.check_end()
        if self.offsets_are_bytes:
            check_end_is_boundary(source, stop)

    # The rest is what the reader stage calls.

    @property
    def offsets_are_bytes(self) -> bool:
        return self.unit == "byte"

    @property
    def can_stream(self) -> bool:
        return type(self).parse is not Format.parse or type(self).blocks is not Format.blocks

    def for_listings(self, listings: Sequence[Listing]) -> Self:
        """The format for the files of these listings, where their folders' names hold data."""
        return self

    def open(self, file: BinaryIO, name: str, *, seekable: bool) -> Source:
        source = Source(file, name, seekable=seekable)
        if compression := self.compression(source.head(MAGIC_BYTES)):
            source.unpack(compression)
        return source

    def can_divide(self, source: Source) -> bool:
        """Whether `boundary` works on this source."""
        return source.seekable and type(self).boundary is not Format.boundary

    def first_record(self, data: bytes, file: BinaryIO, name: str) -> Any:
        """Parse the record that starts `data`, a piece of `file`. Formats that can be indexed provide it."""
        raise NotImplementedError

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


def check_end_is_boundary(source: Source, stop: int | None) -> None:
    """Call this at the end of the records: the next lane must not have found one more to start from."""
    if stop is not None and stop < source.size():
        raise false_boundary(source, stop)


def false_boundary(source: Source, offset: int) -> FeedlineError:
    return FeedlineError(
        f"{source.name} cannot be divided among lanes at byte {offset:,}: what looks like the start of a record "
        "there lies inside another.\nPut sharding_filter() after the reader, so that every lane reads all of it."
    )


def in_blocks(records: Iterator[tuple[int, int, Any]], unit: str = "byte") -> Iterator[Block]:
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
                yield _block(offsets, items, unit, False)
            raise
        if not items:
            return
        yield _block(offsets, items, unit, type(items[-1]) is DataError)


def _block(offsets: list[int], items: list[Any], unit: str, damaged: bool) -> Block:
    return Block((offsets[0], 0), items, unit, offsets.__getitem__, damaged)
