"""Images as RGB arrays."""

from __future__ import annotations

import importlib
import io
from functools import cache
from typing import TYPE_CHECKING, Any

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.core.extras import require

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_PIXELS = 1 << 27
# Pillow's other readers include some that start programs, which no file from a data set should be able to do.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")

Size = tuple[int, int]


def decode_image(data: bytes | bytearray | memoryview, size: int | Size | None = None) -> NDArray[np.uint8]:
    """Decode an image into a `(height, width, 3)` array of RGB bytes, without holding the GIL.

    Grey, palette, CMYK and 16-bit images are converted, and alpha is dropped. EXIF rotation is not applied.
    `size` is `(height, width)`, or one number for both. The whole image is resized to it, and a JPEG is scaled down
    while it is decoded, which saves most of the work. A bad image raises `DataError`.

    >>> grey = b"P5 2 1 255 " + bytes([0, 200])
    >>> fl.decode_image(grey).tolist()
    [[[0, 0, 0], [200, 200, 200]]]
    >>> fl.decode_image(grey, size=(4, 6)).shape
    (4, 6, 3)
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"decode_image takes the bytes of an image file, not {type(data).__name__}.")
    target = check_size(size)
    pixels = _decode_jpeg(data, target) if data[:2] == b"\xff\xd8" else None
    if pixels is None:
        pixels = _decode_with_pillow(data, target)
    return pixels if target is None or pixels.shape[:2] == target else _resize(pixels, target)  # type: ignore[no-any-return]


def check_size(size: Any) -> Size | None:
    if size is None:
        return None
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be (height, width) or one number, not {size!r}.")
    return checks.positive("size", sides[0]), checks.positive("size", sides[1])


@cache
def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def _decode_jpeg(data: Any, target: Size | None) -> Any:
    """Return None for what is left to Pillow: CMYK, and files with a flaw, of which it knows the harmless ones."""
    if (simplejpeg := _optional("simplejpeg")) is None:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        _check_pixels(height, width)
        if colours in ("CMYK", "YCCK"):
            return None
        if target is None:
            return simplejpeg.decode_jpeg(data)
        # Resizing smooths the colours anyway, so their cheap upsampling costs nothing that shows.
        return simplejpeg.decode_jpeg(data, fastupsample=True, min_height=target[0], min_width=target[1])
    except (ValueError, KeyError):
        return None


def _decode_with_pillow(data: Any, target: Size | None) -> Any:
    import numpy as np

    pillow = require("PIL.Image", "images", "Decoding images")
    try:
        with pillow.open(io.BytesIO(data), formats=_known_formats()) as image:
            _check_pixels(image.height, image.width)
            if target is not None:
                image.draft(None, target[::-1])
            if image.mode.startswith("I"):
                # Pillow's own conversion would clip 16-bit values, and turn nearly all of them white.
                grey = (np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8)
                return np.stack([grey] * 3, axis=-1)
            image.info.pop("transparency", None)
            return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    except pillow.UnidentifiedImageError:
        raise DataError(f"The data is not an image of a known format: it starts with {bytes(data[:16])!r}.") from None
    except (DataError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"The image is cut or damaged ({error}).") from error


@cache
def _known_formats() -> list[str]:
    pillow = require("PIL.Image", "images", "Decoding images")
    pillow.init()
    return [name for name in _FORMATS if name in pillow.OPEN]


def _check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise DataError(f"The image has {width:,} x {height:,} pixels, which is over the limit of {MAX_PIXELS:,}.")


def _resize(pixels: Any, target: Size) -> Any:
    if (cv2 := _optional("cv2")) is None:
        import numpy as np

        pillow = require("PIL.Image", "images", "Resizing images")
        return np.array(pillow.fromarray(pixels).resize(target[::-1], pillow.Resampling.BILINEAR))
    # Linear interpolation reads two pixels each way, so it misses some once the image shrinks to less than half.
    shrinks_much = pixels.shape[0] > 2 * target[0] or pixels.shape[1] > 2 * target[1]
    return cv2.resize(pixels, target[::-1], interpolation=cv2.INTER_AREA if shrinks_much else cv2.INTER_LINEAR)
