"""An image file of any format, read with Pillow: its size, its orientation, and its pixels as they are stored."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from feedline.core.errors import DataError
from feedline.core.extras import require
from feedline.io.media import libraries
from feedline.io.media.geometry import MAX_PIXELS, Orientation, Size, check_pixels

# Pillow's other readers include some that start programs, which no file from a data set should be able to do.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_PILLOW_MODES = {"rgb": "RGB", "rgba": "RGBA", "gray": "L"}

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_NOTES = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLES, _SAMPLE_FORMAT = 256, 257, 258, 262, 274, 277, 339
_NETPBM = re.compile(rb"P([56])" + rb"(?:\s|#[^\r\n]*+)++(\d{1,9})" * 3 + rb"\s")
_LOOKS_LIKE_LEVELS = 16


class ImageFile:
    """Opening reads only the header. All failures are `DataError`s."""

    def __init__(self, data: bytes) -> None:
        self._data = _without_large_notes(data) if data.startswith(_PNG) else data
        self._tags: Any = {}
        with _reporting_damage(data):
            if data.startswith(_TIFF):
                self._tags = _tiff_tags(data)
                self.size: Size = int(self._tags[_HEIGHT]), int(self._tags[_WIDTH])
                check_pixels(*self.size)
            # Pillow has no mode for a TIFF of doubles, or of several channels of floats. OpenCV reads those.
            wide_floats = self._tag(_SAMPLE_FORMAT) == 3 and (self._tag(_BITS) > 32 or self._tag(_SAMPLES) > 1)
            self._image: Any = None if wide_floats else self._open()
            if self._image is not None and not self._tags:
                self.size = self._image.height, self._image.width
                check_pixels(*self.size)
        # Both libraries stand a TIFF upright as they decode it, and no other format.
        self._turned_by_library = self.orientation() if self._tags else Orientation()

    def _open(self) -> Any:
        return libraries.pillow().open(io.BytesIO(self._data), formats=_known_formats())

    def _tag(self, number: int) -> int:
        value = self._tags.get(number, 1)
        return int(value[0] if isinstance(value, tuple) else value)

    def orientation(self) -> Orientation:
        """What the file's EXIF data asks for. Unreadable EXIF data asks for nothing, as in a browser."""
        try:
            tags = self._tags if self._image is None else self._image.getexif()
            return Orientation.of_exif(tags.get(_ORIENTATION))
        except Exception:
            if self._image is not None and self._image.format == "PNG":
                self._image = self._open()  # Looking for EXIF data decodes a PNG, and it may be that which failed.
            return Orientation()

    def reduce(self, at_least: Size) -> int:
        """Have a JPEG decoded at a half, a quarter or an eighth if that leaves `at_least`. Return the divisor."""
        draft = self._image and self._image.draft(None, at_least[::-1])
        return round(self.size[1] / draft[1][2]) if draft else 1

    def pixels(self, mode: str) -> Any:
        with _reporting_damage(self._data):
            return self._turned_by_library.stored(self._raw() if mode == "raw" else self._converted(mode))

    def _converted(self, mode: str) -> Any:
        import numpy as np

        image = self._image
        if image is None or image.mode.startswith(("I", "F")):
            image = libraries.pillow().fromarray(self._levels())
        if mode != "rgba":
            image.info.pop("transparency", None)
        return np.array(image if image.mode == _PILLOW_MODES[mode] else image.convert(_PILLOW_MODES[mode]))

    def _levels(self) -> Any:
        """Values of more than 8 bits as bytes. Pillow would clip them, to nearly all white or all black."""
        import numpy as np

        values = self._with_opencv() if self._image is None else np.asarray(self._image)
        floats = values.dtype.kind == "f"
        if not floats and not self._tags:
            return (values.clip(0, 0xFFFF) >> 8).astype(np.uint8)
        if not floats and self._tag(_BITS) <= 16 and self._tag(_SAMPLE_FORMAT) == 1:
            return (values >> (self._tag(_BITS) - 8)).astype(np.uint8)
        # Floats, and signed or 32-bit integers, do not say which value is white. Only the usual ranges are taken.
        low, high = values.min(), values.max()
        if low >= 0 and floats and high <= 1:
            return (values * 255 + 0.5).astype(np.uint8)
        if low >= 0 and high < 256 and (high >= _LOOKS_LIKE_LEVELS or not (values % 1).any()):
            return values.astype(np.uint8)
        if low >= 0 and not floats and high <= 0xFFFF:
            return (values >> 8).astype(np.uint8)
        raise DataError(
            f"The image holds {values.dtype} values from {low:g} to {high:g}, so it is not known which is white.\n"
            'Decode it with mode="raw", and scale it yourself.'
        )

    def _raw(self) -> Any:
        """The file's own values, in the cases too where Pillow would cut, stretch or widen them."""
        import numpy as np

        data, image = self._data, self._image
        if header := _NETPBM.match(data):
            shape = self.size if header[1] == b"5" else (*self.size, 3)
            kind = np.dtype("u1" if int(header[4]) < 256 else ">u2")
            values = np.frombuffer(data, kind, int(np.prod(shape)), header.end()).reshape(shape)
            return values.astype(kind.newbyteorder("="))
        png = data.startswith(_PNG)
        bits = data[24] if png else self._tag(_BITS) if self._tags else 8
        if image is None or (bits > 8 and len(image.getbands()) > 1):
            values = self._with_opencv()
            return values[..., [0, 3]] if png and data[25] == 4 else values  # Grey with alpha comes as four channels.
        if image.mode in ("1", "L"):
            values = np.array(image.convert("L"))
            values = 255 - values if self._tag(_PHOTOMETRIC) == 0 else values
            values = values // (255 // (2 ** (1 if image.mode == "1" else bits) - 1))
        else:
            values = np.array(image)
        if image.mode.startswith(("I", "L")) and (png or self._tags):
            return values.astype(f"{'i' if self._tag(_SAMPLE_FORMAT) == 2 else 'u'}{-(-bits // 8)}", copy=False)
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    def _with_opencv(self) -> Any:
        import numpy as np

        cv2 = require("cv2", "images", "Decoding colour images of more than 8 bits")
        values = cv2.imdecode(np.frombuffer(self._data, np.uint8), cv2.IMREAD_UNCHANGED)
        if values is None:
            raise DataError("The image is cut or damaged, or has more than four channels.")
        return values if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]


@contextmanager
def _reporting_damage(data: bytes) -> Iterator[None]:
    pillow = libraries.pillow()
    try:
        yield
    except pillow.UnidentifiedImageError:
        if data.startswith((_PNG, b"\xff\xd8", *_TIFF)):
            raise DataError("The image's header is cut or damaged, or names a layout that Pillow lacks.") from None
        raise DataError(f"The data is not an image of a known format: it starts with {data[:16]!r}.") from None
    except pillow.DecompressionBombError:
        limit = min(MAX_PIXELS, 2 * pillow.MAX_IMAGE_PIXELS)
        raise DataError(f"The image is over the limit of {limit:,} pixels.") from None
    except (DataError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise DataError(f"The image is cut or damaged ({error}).") from error


@cache
def _known_formats() -> list[str]:
    pillow = libraries.pillow()
    pillow.init()
    return [name for name in _FORMATS if name in pillow.OPEN]


def _tiff_tags(data: bytes) -> Any:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    tags = ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    return tags


def _without_large_notes(png: bytes) -> bytes:
    """Drop the text and colour profiles that could unpack beyond Pillow's limits. They do not change the pixels."""
    kept, start, at, unpacked = [], 0, len(_PNG), 0
    while at + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        end = at + 12 + length
        if kind in _PNG_NOTES and end <= len(png):
            # Deflate unpacks to at most 1,032 times its size. Pillow takes 1 MiB in a chunk, and 64 MiB in all.
            plain = kind == b"tEXt" or (kind == b"iTXt" and png[at + 8 : at + 90].partition(b"\0")[2][:1] == b"\0")
            most = length if plain else 1032 * length
            if most > 1 << 20 or unpacked + most > 32 << 20:
                kept.append(png[start:at])
                start = end
            else:
                unpacked += most
        at = end
    return b"".join([*kept, png[start:]])
