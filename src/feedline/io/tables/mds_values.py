"""The columns of a Mosaic shard, and how a sample's bytes become their values."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from feedline.core.extras import require
from feedline.io.formats import json_values

Decode = Callable[[bytes], Any]

# An array that names its own type does so by the number of bits, plus 1 if it is signed, or 2 if it is a float.
_ARRAY_TYPES = {
    bits + kind: np.dtype(f"<{'uif'[kind]}{bits // 8}") for bits in (8, 16, 32, 64) for kind in range(2 + (bits > 8))
}
_NUMBER_TYPES = {dtype.name: dtype for dtype in _ARRAY_TYPES.values()}


class SampleLayout:
    """A sample is a 32-bit size for each column whose size varies, and then the values."""

    def __init__(self, header: Any, chosen: tuple[str, ...] | None, allow_pickle: bool) -> None:
        """A header that cannot be used raises `ValueError`, whose text is the rest of a sentence about the file."""
        try:
            names, encodings, sizes = (list(header[f"column_{part}"]) for part in ("names", "encodings", "sizes"))
            sound = len(names) == len(encodings) == len(sizes) and all(type(text) is str for text in names + encodings)
        except (LookupError, TypeError):
            sound = False
        if not sound or not all(size is None or (type(size) is int and size >= 0) for size in sizes):
            raise ValueError("has a damaged list of columns")
        for name in chosen or ():
            if name not in names:
                raise ValueError(f"has no column {name!r}, but {', '.join(map(repr, names))}")
        self._sizes: list[int | None] = sizes
        self._varying = struct.Struct(f"<{sizes.count(None)}I")
        places = {name: at for at, name in enumerate(names)}
        self._chosen = [
            (name, places[name], _decoder(name, encodings[places[name]], allow_pickle)) for name in chosen or names
        ]

    def decode(self, data: bytes) -> dict[str, Any]:
        """A bad sample raises `ValueError`."""
        varying = iter(self._varying.unpack_from(data) if len(data) >= self._varying.size else ())
        sizes = (next(varying, 0) if size is None else size for size in self._sizes)
        starts = list(accumulate(sizes, initial=self._varying.size))
        if starts[-1] != len(data):
            raise ValueError(f"the sample has {len(data):,} bytes, and its columns add up to {starts[-1]:,}")
        sample = {}
        for name, at, decode in self._chosen:
            try:
                sample[name] = decode(data[starts[at] : starts[at + 1]])
            except (ImportError, MemoryError):
                raise
            except Exception as error:
                raise ValueError(f"its column {name!r} cannot be decoded ({error!s:.200})") from error
        return sample


def _decoder(name: str, encoding: str, allow_pickle: bool) -> Decode:
    if encoding == "pkl" and not allow_pickle:
        raise ValueError(
            f"holds pickles in the column {name!r}, which can run any code: leave it out with columns=, or if you "
            "trust the files, pass allow_pickle=True"
        )
    if encoding in _PLAIN:
        return _PLAIN[encoding]
    if encoding in _NUMBER_TYPES:
        return partial(_number, _NUMBER_TYPES[encoding])
    kind, dtype, shape = [*encoding.split(":", 2), "", ""][:3]
    lengths = shape.split(",") if shape else []
    if kind == "ndarray" and dtype in ("", *_NUMBER_TYPES) and all(map(str.isdecimal, lengths)):
        return partial(_array, _NUMBER_TYPES.get(dtype), tuple(map(int, lengths)))
    raise ValueError(f"has the unknown encoding {encoding!r} in the column {name!r}: leave it out with columns=")


def _number(dtype: np.dtype[Any], data: bytes) -> Any:
    (value,) = np.frombuffer(data, dtype)
    return value


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...], data: bytes) -> Any:
    """What the encoding leaves open comes first: a byte for the type; a byte for the number of axes, and the shape."""
    at = 0
    if dtype is None:
        dtype, at = _ARRAY_TYPES[data[0]], 1
    if not shape:
        axes, width = divmod(data[at], 4)
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, at + 1)
        at += 1 + (axes << width)
    return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()


def _pixels(data: bytes) -> Any:
    width, height, mode_size = struct.unpack_from("<III", data)
    pixels = data[12 + mode_size :]
    if width * height > 8 * len(pixels):
        raise ValueError(f"{len(pixels):,} bytes are too few for {width:,} x {height:,} pixels")
    image = require("PIL.Image", "images", "A column of Pillow images")
    return image.frombytes(data[12 : 12 + mode_size].decode(), (width, height), pixels)


def _list(decode: Decode, at: int, data: bytes) -> list[Any]:
    """From `at` on come the number of values, the size of each, and the values."""
    (count,) = struct.unpack_from("<I", data, at)
    starts = list(accumulate(struct.unpack_from(f"<{count}I", data, at + 4), initial=at + 4 + 4 * count))
    if starts[-1] != len(data):
        raise ValueError("the sizes of its values do not add up")
    return [decode(data[start:stop]) for start, stop in pairwise(starts)]


_PLAIN: dict[str, Decode] = {
    **dict.fromkeys(("bytes", "jpeg", "png"), bytes),
    **dict.fromkeys(("list[jpeg]", "list[png]"), partial(_list, bytes, 4)),
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_list, bytes, 0)),
    "list[pil]": partial(_list, _pixels, 4),
    "pil": _pixels,
    "str": bytes.decode,
    "int": lambda data: struct.unpack("<q", data)[0],
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
    "json": lambda data: json_values.parse(data.decode()),
    "pkl": pickle.loads,
}
