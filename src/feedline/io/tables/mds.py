"""Mosaic's MDS shards: the number of samples, where each starts and the last ends, a JSON header, and the samples.

The numbers have 32 bits. A compressed shard is that whole file, compressed.
"""

from __future__ import annotations

import io
import json
import struct
import zlib
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Self

from feedline.core.errors import DataError
from feedline.core.extras import require
from feedline.io.compression import BrokenStream
from feedline.io.formats.file_index import FileIndex, RandomFile
from feedline.io.formats.file_list import FileList
from feedline.io.formats.format import MAX_MEMBER_BYTES, Format
from feedline.io.source import CHUNK_BYTES, Source
from feedline.io.tables.manifests import mds_shards
from feedline.io.tables.row_block import block_too_large

if TYPE_CHECKING:
    from feedline.io.tables.mds_values import SampleLayout

MAX_SAMPLES = 1 << 26
MAX_HEADER_BYTES = 1 << 24
_PAGE_SAMPLES = 1024


class ListedShard(NamedTuple):
    samples: int
    columns: int
    """A checksum of their names, encodings and sizes."""

    @classmethod
    def of(cls, samples: int, header: Any) -> ListedShard:
        columns = [header[f"column_{part}"] for part in ("names", "encodings", "sizes")]
        return cls(samples, zlib.crc32(json.dumps(columns).encode()))


@dataclass(frozen=True, kw_only=True)
class Mds(Format):
    """Samples as dicts. An offset is the number of a sample."""

    columns: tuple[str, ...] | None = None
    allow_pickle: bool = False
    listed: Mapping[str, ListedShard] = field(default_factory=dict, repr=False)
    """What `index.json` says of each shard, by its name. It saves unpacking a shard only to count its samples."""

    unit = "sample"

    def select(self, files: FileList) -> tuple[list[str], Self]:
        paths, listed = mds_shards(files, ListedShard.of)
        return paths, replace(self, listed=listed)

    def open(self, file: BinaryIO, name: str, *, seekable: bool) -> Source:
        """The name decides, as two of the compressions have no magic number, and a count can look like one."""
        if name.endswith(".mds"):
            return Source(file, name, seekable=seekable)
        if name.endswith((".br", ".snappy")):
            source = Source(file, name, seekable=seekable)
            source.convert(_unpack_brotli if name.endswith(".br") else _unpack_snappy)
            return source
        return super().open(file, name, seekable=seekable)

    def parse(self, source: Source, offset: int) -> Iterator[tuple[int, Any]]:
        starts, columns = self.read_head(source)
        for number in range(offset, len(starts) - 1):
            if (size := starts[number + 1] - starts[number]) > self.max_record_bytes:
                yield number, source.too_large(f"sample {number:,}", self.max_record_bytes)
            else:
                source.move_to(starts[number])
                yield number, _sample(source, columns, number, source.read_exactly(size))
        source.move_to(starts[-1])
        _expect_end(source, starts[-1])

    def boundary(self, source: Source, part: int, whole: int) -> int:
        return _count(source) * part // whole

    def index(self, file: RandomFile) -> FileIndex:
        source = self.open(file.stream(), file.name, seekable=True) if file.name not in self.listed else None
        if file.name.endswith(".mds") or (source is not None and source.seekable):
            return _Samples(self, file)
        return _PackedShard(self, self.listed[file.name].samples if source is None else _count(source))

    def read_head(self, source: Source) -> tuple[array[int], SampleLayout]:
        """Read up to the first sample."""
        import numpy as np

        count = _count(source)
        starts = np.frombuffer(source.read_exactly(4 * (count + 1)), "<u4")
        if (starts[1:] < starts[:-1]).any():
            raise source.broken("is damaged, or not an MDS shard: the offsets of its samples are out of order")
        return array("I", starts.astype(np.uintc).tobytes()), self.read_columns(source, count, int(starts[0]))

    def read_columns(self, source: Source, count: int, first_sample: int) -> SampleLayout:
        from feedline.io.tables.mds_values import SampleLayout

        if not 0 < (size := first_sample - 4 * (count + 2)) <= MAX_HEADER_BYTES:
            raise source.broken("is damaged, or not an MDS shard: it has no header before its first sample")
        source.move_to(first_sample - size)
        try:
            header = json.loads(source.read_exactly(size))
        except (ValueError, RecursionError):
            raise source.broken("is damaged, or not an MDS shard: its header is not JSON") from None
        try:
            columns = SampleLayout(header, self.columns, self.allow_pickle)
        except ValueError as error:
            raise source.broken(str(error), "Check the files and the reader's arguments.") from None
        if (listed := self.listed.get(source.name)) and listed != ListedShard.of(count, header):
            samples = f"{count:,} samples, where index.json says {listed.samples:,}"
            what = "other columns than index.json says" if listed.samples == count else samples
            raise source.broken(f"has {what}", "Copy or write both again.")
        return columns


def _count(source: Source) -> int:
    source.move_to(0)
    count = int.from_bytes(source.read_exactly(4), "little")
    if count > MAX_SAMPLES:
        raise source.broken(f"is not an MDS shard, or has more than {MAX_SAMPLES:,} samples")
    return count


def _expect_end(source: Source, at: int) -> None:
    """A compression's own checksum comes after the content, so it is reached only if nothing is left."""
    if source.stream.read(1):
        raise source.broken(f"is damaged: it goes on after its last sample, at byte {at:,}")


def _sample(source: Source, columns: SampleLayout, number: int, data: bytes) -> dict[str, Any] | DataError:
    try:
        return columns.decode(data)
    except ValueError as error:
        return source.fault(f"sample {number:,}", str(error))


def _raised(sample: dict[str, Any] | DataError) -> dict[str, Any]:
    if isinstance(sample, DataError):
        raise sample
    return sample


class _Samples(FileIndex):
    """An uncompressed shard, whose offsets are read a page at a time."""

    def __init__(self, format: Mds, file: RandomFile) -> None:
        self._format = format
        source = _source(file)
        self.records = _count(source)
        if (end := self._starts(file, self.records, 1)[0]) != file.size:
            raise source.broken(f"is cut or damaged: it has {file.size:,} bytes, and its samples end at {end:,}")
        self._columns(file)

    def _starts(self, file: RandomFile, first: int, most: int) -> tuple[int, ...]:
        count = min(most, self.records + 1 - first)
        return struct.unpack(f"<{count}I", file.read(4 + 4 * first, 4 * count))

    def _columns(self, file: RandomFile) -> SampleLayout:
        return self._format.read_columns(_source(file), self.records, self._starts(file, 0, 1)[0])

    def record(self, file: RandomFile, number: int) -> Any:
        page, at = divmod(number, _PAGE_SAMPLES)
        first, most = page * _PAGE_SAMPLES, _PAGE_SAMPLES + 1
        starts = file.remembered(page, lambda: array("I", self._starts(file, first, most)), 4 * most)
        columns = file.remembered((self, "columns"), lambda: self._columns(file), 4096)
        if (size := starts[at + 1] - starts[at]) > self._format.max_record_bytes:
            raise _source(file).too_large(f"sample {number:,}", self._format.max_record_bytes)
        data = file.read(starts[at], size)
        try:
            return columns.decode(data)
        except ValueError as error:
            raise _source(file).fault(f"sample {number:,}", str(error)) from None


def _source(file: RandomFile) -> Source:
    return Source(file.stream(), file.name, seekable=True)


class _PackedShard(FileIndex):
    """A compressed shard, which is one block."""

    def __init__(self, format: Mds, samples: int) -> None:
        self._format, self.records, self.blocks = format, samples, [samples]

    def block(self, file: RandomFile, number: int) -> _UnpackedShard:
        source = self._format.open(io.BytesIO(file.read(0, file.size)), file.name, seekable=True)
        return _UnpackedShard(self._format, source)


class _UnpackedShard:
    def __init__(self, format: Mds, source: Source) -> None:
        self._starts, self._columns = format.read_head(source)
        self._source, self._limit = Source(io.BytesIO(), source.name, seekable=True), format.max_record_bytes
        self.nbytes = self._starts[-1] - self._starts[0]
        if self.nbytes > (limit := max(self._limit, MAX_MEMBER_BYTES)):
            raise block_too_large(source.name, "all samples", limit)
        self._data = source.read_exactly(self.nbytes)
        _expect_end(source, self._starts[-1])
        source.check_end()

    def __getitem__(self, number: int, /) -> Any:
        start, stop = (self._starts[at] - self._starts[0] for at in (number, number + 1))
        if stop - start > self._limit:
            raise self._source.too_large(f"sample {number:,}", self._limit)
        return _raised(_sample(self._source, self._columns, number, self._data[start:stop]))


def _unpack_brotli(chunks: Iterator[bytes]) -> Iterator[bytes]:
    arrow = require("pyarrow", "parquet", "A shard compressed with Brotli")
    packed = arrow.py_buffer(b"".join(chunks))
    try:
        with arrow.CompressedInputStream(arrow.BufferReader(packed), "brotli") as stream:
            yield from iter(partial(stream.read, CHUNK_BYTES), b"")
    except (OSError, arrow.ArrowInvalid) as error:
        raise BrokenStream(f"holds cut or damaged Brotli data ({error})") from None


def _unpack_snappy(chunks: Iterator[bytes]) -> Iterator[bytes]:
    arrow = require("pyarrow", "parquet", "A shard compressed with Snappy")
    packed = b"".join(chunks)
    # The data starts with its unpacked size, 7 bits to a byte. Snappy packs nothing to less than a 22nd of that.
    digits = next((at + 1 for at, byte in enumerate(packed[:5]) if byte < 128), 0)
    size = sum((byte & 127) << 7 * at for at, byte in enumerate(packed[:digits]))
    try:
        if not 0 < size <= 22 * len(packed):
            raise OSError("its size is impossible")
        yield arrow.decompress(packed, size, "snappy", asbytes=True)
    except (OSError, arrow.ArrowInvalid) as error:
        raise BrokenStream(f"holds cut or damaged Snappy data ({error})") from None
