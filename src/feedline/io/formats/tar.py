"""Tar archives, as files and as WebDataset samples."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

from feedline.core.errors import DataError
from feedline.core.terminal import log
from feedline.io.formats.format import Block, FilePosition, Format, arrive, check_end_is_boundary, in_blocks
from feedline.io.formats.member_names import is_side_file, member_path, with_side_files
from feedline.io.formats.tar_members import HEADER_BYTES, CutMember, Member, members, members_near
from feedline.io.source import Source

MAX_SAMPLE_MEMBERS = 100_000
_KEYS_REMEMBERED = 100_000
# Longer extensions can only come from extended headers, of which each may have 1 MiB.
_LONGEST_EXTENSION = 255
_SCATTERED = (
    "the members of sample {} do not stand together, so it comes in pieces (the second at byte {:,}), as others may. "
    "Pack the members sorted by name, as `tar --sort=name` does."
)


@dataclass(frozen=True, kw_only=True)
class Tar(Format):
    """Each regular file as `(path, bytes)`."""

    has_side_files = True

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        if start[0] and source.seekable and start[0] == source.size():
            return iter(())  # No member starts in this lane's part.
        records = self.records_from(source, start[0], stop)
        return (self.mark_side_files(source, block) for block in in_blocks(records))

    def records_from(self, source: Source, offset: int, stop: int | None) -> Iterator[tuple[int, int, Any]]:
        return self.group(source, members(source, offset, self.max_record_bytes), stop)

    def mark_side_files(self, source: Source, block: Block) -> Block:
        return with_side_files(source, block)

    def first_record(self, data: bytes, file: BinaryIO, name: str) -> Any:
        source = Source(io.BytesIO(data + bytes(2 * HEADER_BYTES)), name, seekable=True)
        return next(self.group(source, members(source, 0, self.max_record_bytes), None))[2]

    def group(self, source: Source, found: Iterator[Member], stop: int | None) -> Iterator[tuple[int, int, Any]]:
        """Make records of members, each with its offset and size."""
        for offset, size, name, data in found:
            if arrive(source, offset, stop):
                return
            record = data if type(data) is DataError else (member_path(source.name, name), data)
            yield offset, size + HEADER_BYTES, record
        check_end_is_boundary(source, stop)

    def boundary(self, source: Source, part: int, whole: int) -> int:
        size = source.size()
        return next((offset for offset, *_ in islice(members_near(source, size * part // whole), 1, None)), size)


@dataclass(frozen=True, kw_only=True)
class WebDataset(Tar):
    """Neighbouring members whose names agree up to the first dot of the base name, as one dict by extension."""

    def mark_side_files(self, source: Source, block: Block) -> Block:
        """Hidden files belong to no sample, but those of Windows have a key and an extension."""
        found = {
            index
            for index, sample in enumerate(block.items)
            if type(sample) is dict
            and len(sample) == 3
            and ("db" in sample or "ini" in sample)
            and is_side_file(f"{sample['__key__']}.{next(reversed(sample))}")
        }
        return block._replace(side_files=found) if found else block

    def records_from(self, source: Source, offset: int, stop: int | None) -> Iterator[tuple[int, int, Any]]:
        # Where all captions come before all images, a lane may get only one kind. The first member gives that away.
        opening = _first_extension(source) if offset and source.seekable else {}
        return self.group(source, members(source, offset, self.max_record_bytes), stop, opening)

    def group(
        self, source: Source, found: Iterator[Member], stop: int | None, opening: dict[int, str] | None = None
    ) -> Iterator[tuple[int, int, Any]]:
        url = source.name
        current = passed_over = None
        sample: dict[str, Any] | None = None
        first = total = 0
        limit = min(self.max_record_bytes, MAX_SAMPLE_MEMBERS * HEADER_BYTES)
        first_extensions: dict[int, str] | None = opening or {}
        try:
            for offset, size, name, data in found:
                key, _, extension = name.partition(".")
                if not (key and extension) or "/" in extension or key[0] == "_" or key[-1] == "/":
                    key, extension = split_name(name)
                    if not key:
                        passed_over = name
                        continue
                if key != current:
                    if sample is not None:
                        yield first, total, sample
                    if stop is not None and arrive(source, offset, stop):
                        return
                    current, first, total = key, offset, 0
                    sample = {"__key__": key, "__url__": url}
                    if first_extensions is not None:
                        # With the same extension again, it is another sample of that name, as in joined archives.
                        remember = dict.setdefault if len(first_extensions) < _KEYS_REMEMBERED else dict.get
                        if remember(first_extensions, hash(key), extension) != extension:
                            source.warn(_SCATTERED.format(key, offset))
                            first_extensions = None
                elif sample is None:
                    continue
                extension = extension.lower()
                if extension in sample:
                    data = source.fault(f"byte {offset:,}", f"sample {key} has a second member {name}")
                total += size + HEADER_BYTES + (len(extension) if len(extension) > _LONGEST_EXTENSION else 0)
                if total > limit and type(data) is not DataError:
                    data = self._excess(source, key, first, len(sample) - 1, total) or data
                if type(data) is DataError:
                    sample = None
                    yield first, total, data
                else:
                    sample[extension] = data
        except CutMember as cut:
            # After any other fault there is no telling whether the sample had more members, so it is held back.
            if sample is not None and split_name(cut.name)[0] not in (current, ""):
                yield first, total, sample
            raise DataError(*cut.args) from None
        if sample is not None:
            yield first, total, sample
        if current is None and passed_over:
            log.warning("%s has no sample, only members such as %s. read_tar gives every file.", url, passed_over)
        check_end_is_boundary(source, stop)

    def _excess(self, source: Source, key: str, offset: int, members: int, total: int) -> DataError | None:
        place = f"sample {key} at byte {offset:,}"
        if members > MAX_SAMPLE_MEMBERS:
            return source.fault(
                place, f"it has more than {MAX_SAMPLE_MEMBERS:,} members", "read_tar gives each by itself."
            )
        too_large = total - members * HEADER_BYTES > self.max_record_bytes
        return source.too_large(place, self.max_record_bytes) if too_large else None

    def boundary(self, source: Source, part: int, whole: int) -> int:
        size = source.size()
        current = ""
        for offset, _, name, _ in islice(members_near(source, size * part // whole), 1, None):
            key = split_name(name)[0]
            if current and key and key != current:
                return offset
            current = current or key
        return size


def _first_extension(source: Source) -> dict[int, str]:
    """The extension of the archive's first member that belongs to a sample, by the hash of its key."""
    with suppress(DataError):  # The lane that reads the start reports it.
        for _, _, name, _ in islice(members(source, 0, 1 << 63, with_data=False), 8):
            key, extension = split_name(name)
            if key:
                return {hash(key): extension}
    return {}


def split_name(name: str) -> tuple[str, str]:
    """Return a member's key and extension. The key is empty for members that belong to no sample.

    Those are names without an extension, `__metadata__`, and hidden files such as the `._x.jpg` that macOS adds.
    """
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    top = name.partition("/")[0]
    if not (stem and extension) or (len(top) >= 4 and top.startswith("__") and top.endswith("__")):
        return "", ""
    return folder + slash + stem, extension
