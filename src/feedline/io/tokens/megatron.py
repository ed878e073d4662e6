"""Megatron's `.idx`, which gives the type of the tokens in the `.bin` beside it, and where its documents start.

After the header come the length of each sequence (int32), its byte offset in the `.bin` (int64), the sequence at which
each document starts and the last one ends (int64), and perhaps a mode for each sequence (int8). All are little-endian.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

from feedline.core.errors import DataError
from feedline.io.formats.file_index import RandomFile

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAGIC = b"MMIDIDX\0\0"
TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
MAX_SEQUENCE_TOKENS = 2**31 - 1
_HEADER = struct.Struct("<9sQBQQ")
_PIECE = 1 << 20


@dataclass(frozen=True)
class Idx:
    """The header of an `.idx`."""

    path: str
    size: int
    dtype: np.dtype[Any]
    sequences: int
    boundaries: int
    last_boundary: int
    """Sequences from this one on were never closed with `end_document`. Each of them counts as a document."""

    @classmethod
    def read(cls, data: RandomFile, path: str, size: int) -> Idx:
        """Read the header, and check it against the sizes of both files."""
        import numpy as np

        file = data.companion(path, size)
        header = file.read(0, min(size, _HEADER.size))
        if len(header) < _HEADER.size or not header.startswith(MAGIC):
            raise DataError(
                f"{file.name} does not start as Megatron's .idx files do.\n"
                f"If {data.name} holds bare tokens, move that file away and pass dtype=."
            )
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != 1 or code not in TYPES:
            raise _damaged(file, f"it has version {version} and type {code}, and only version 1 with 1 to 8 is known")
        needed = _HEADER.size + 12 * sequences + 8 * boundaries
        if size not in (needed, needed + sequences):
            raise _damaged(file, f"it has {size:,} bytes, where its {sequences:,} sequences need {needed:,}")
        last = _number(file, needed - 8, 8) if boundaries else 0
        if not 0 <= last <= sequences:
            raise _damaged(file, f"its last document ends at sequence {last:,} of {sequences:,}")
        idx = cls(path, size, np.dtype(TYPES[code]), sequences, max(boundaries - 1, 0), last)
        end = 0
        if sequences:
            length = _number(file, _HEADER.size + 4 * (sequences - 1), 4)
            end = _number(file, _HEADER.size + 12 * sequences - 8, 8) + length * idx.dtype.itemsize
        if end != data.size or end % idx.dtype.itemsize:
            raise DataError(
                f"{file.name} does not match {data.name}: it describes {end:,} bytes of {idx.dtype.name} tokens, and "
                f"that file has {data.size:,}.\nOne is cut, or they come from different runs. Copy or write both again."
            )
        if last and not idx.boundaries:
            raise _damaged(file, "its first document does not start at the first sequence")
        return idx

    @property
    def documents(self) -> int:
        return self.boundaries + self.sequences - self.last_boundary

    def offsets(self, data: RandomFile, start: int, stop: int) -> NDArray[np.int64]:
        """The byte at which each document from `start` up to `stop` starts, and the last of them ends."""
        import numpy as np

        file = data.companion(self.path, self.size)
        stored = max(0, min(stop + 1, self.boundaries) - start)
        place = _HEADER.size + 12 * self.sequences + 8 * min(start, self.boundaries)
        firsts = file.array(place, stored, np.dtype("<i8"))
        if stop >= self.boundaries:
            unclosed = np.arange(start + stored, stop + 1) + (self.last_boundary - self.boundaries)
            firsts = np.concatenate([firsts, unclosed])
        low, high = int(firsts[0]), int(firsts[-1])
        if low < 0 or (low and not start) or high > self.sequences or (firsts[1:] < firsts[:-1]).any():
            raise _damaged(file, f"the documents from number {start:,} on are out of order")
        if high - low <= _PIECE:
            return np.asarray(self._sequence_offsets(file, data.size, low, high).take(firsts - low))
        offsets = np.empty(len(firsts), np.int64)
        # A document may have any number of sequences, so those are read in pieces of bounded size.
        for first in range(low, high + 1, _PIECE):
            found = self._sequence_offsets(file, data.size, first, min(first + _PIECE, high))
            inside = (first <= firsts) & (firsts < first + len(found))
            offsets[inside] = found[firsts[inside] - first]
        return offsets

    def _sequence_offsets(self, file: RandomFile, end: int, start: int, stop: int) -> NDArray[np.int64]:
        import numpy as np

        place, count = _HEADER.size + 4 * self.sequences + 8 * start, min(stop + 1, self.sequences) - start
        offsets = file.array(place, count, np.dtype("<i8"))
        offsets = np.append(offsets, end) if stop == self.sequences else offsets
        lengths = file.array(_HEADER.size + 4 * start, stop - start, np.dtype("<i4")).astype(np.int64)
        first, width = int(offsets[0]), self.dtype.itemsize
        sound = first >= 0 and not first % width and (start or not first) and offsets[-1] <= end
        if not sound or (lengths < 0).any() or (offsets[1:] - offsets[:-1] != lengths * width).any():
            raise _damaged(file, f"the lengths and offsets of the sequences from number {start:,} on disagree")
        return offsets


def write_idx(file: BinaryIO, dtype: np.dtype[Any], lengths: NDArray[np.int32]) -> None:
    """Write the index of documents that are one sequence each."""
    import numpy as np

    code = next(code for code, name in TYPES.items() if dtype == name)
    file.write(_HEADER.pack(MAGIC, 1, code, len(lengths), len(lengths) + 1))
    file.write(lengths.astype("<i4").tobytes())
    file.write(((np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize).astype("<i8").tobytes())
    file.write(np.arange(len(lengths) + 1, dtype="<i8").tobytes())


def _number(file: RandomFile, offset: int, size: int) -> int:
    return int.from_bytes(file.read(offset, size), "little", signed=True)


def _damaged(file: RandomFile, how: str) -> DataError:
    return DataError(f"{file.name} is cut or damaged: {how}.\nCopy or write it again.")
