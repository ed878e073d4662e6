"""The fast way to decode a JPEG, through simplejpeg. What it declines goes to Pillow."""

from __future__ import annotations

import math
from typing import Any

from feedline.io.media import libraries
from feedline.io.media.geometry import Size, check_pixels

_SEQUENTIAL_FRAMES, _START_OF_SCAN, _RESTART_INTERVAL = (0xC0, 0xC1), 0xDA, 0xDD
_ROWS_LEFT_OVER = "extraneous bytes before marker 0xd9"


def size_of(data: bytes) -> Size | None:
    """The size of a JPEG that can be decoded here. CMYK cannot."""
    if data[:2] != b"\xff\xd8" or (simplejpeg := libraries.optional("simplejpeg")) is None:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    check_pixels(height, width)
    return None if colours in ("CMYK", "YCCK") else (height, width)


def decode_whole(data: bytes, at_least: Size | None) -> Any:
    """RGB pixels, or `None` for a file with a flaw: Pillow knows which flaws are harmless."""
    simplejpeg = libraries.optional("simplejpeg")
    try:
        if at_least is None:
            return simplejpeg.decode_jpeg(data)
        # Resizing smooths the colours anyway, so their cheap upsampling costs nothing that shows.
        return simplejpeg.decode_jpeg(data, fastupsample=True, min_height=at_least[0], min_width=at_least[1])
    except ValueError:
        return None


def decode_top(data: bytes, size: Size, rows: float, factor: int) -> Any:
    """At least the first `rows` rows, `factor` times smaller. Otherwise as `decode_whole`.

    simplejpeg cannot decode a region, but it stops at the height that the header gives, so that is made smaller. It
    then fills the array, looks for the end of the file, and complains of the bytes that it has passed over. A file
    that is cut below the crop still gives another complaint, so whether a file is cut does not depend on the crop.
    """
    import numpy as np

    height, width = size
    # A few rows more, because colours are interpolated and the crop is smoothed across its lower edge.
    enough = math.ceil((rows + 4 * factor) / 16) * 16
    at = _place_of_height(data) if enough < height else None
    if at is not None:
        height = enough
        data = b"".join([memoryview(data)[:at], height.to_bytes(2), memoryview(data)[at + 2 :]])
    pixels = np.empty((-(-height // factor), -(-width // factor), 3), np.uint8)
    scale = {} if factor == 1 else {"min_height": pixels.shape[0], "min_width": pixels.shape[1]}
    try:
        decoded = libraries.optional("simplejpeg").decode_jpeg(data, buffer=pixels, **scale)
    except ValueError as error:
        return pixels if at is not None and _ROWS_LEFT_OVER in str(error) else None
    return pixels if decoded.shape == pixels.shape else None


def _place_of_height(data: bytes) -> int | None:
    """Where the header holds the height, if the pixels are in one unbroken scan.

    With several scans, or restart markers, the complaint about rows that are left over could also mean damage.
    """
    at, height_at, components = 2, None, 0
    while at + 10 < len(data) and data[at] == 0xFF and (marker := data[at + 1]) not in (_RESTART_INTERVAL, 0xFF):
        if marker in _SEQUENTIAL_FRAMES:
            height_at, components = at + 5, data[at + 9]
        elif marker == _START_OF_SCAN:
            return height_at if data[at + 4] == components else None
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
