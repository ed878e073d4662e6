"""The fast way to decode a JPEG, through simplejpeg. What it declines goes to Pillow."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from feedline.io.media import libraries
from feedline.io.media.geometry import Size, check_pixels

_SEQUENTIAL_FRAMES, _START_OF_SCAN, _RESTART_INTERVAL = (0xC0, 0xC1), 0xDA, 0xDD
_RESTART, _END = 0xD0, b"\xff\xd9"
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


def decode_rows(data: bytes, size: Size, top: float, bottom: float, factor: int) -> tuple[Any, int]:
    """At least the rows from `top` to `bottom`, `factor` times smaller, and the number of the first at full size.

    The pixels are `None` for a file with a flaw. simplejpeg cannot decode a region, so it is given a smaller file:

    - Between restart markers, the parts of a file can be decoded alone. Only those with the rows are kept.
    - Otherwise only the height in the header is made smaller. The decoder fills the array, looks for the end of the
      file, and complains of the bytes that it has passed over. A cut file gives another complaint.

    Either way, whether a file is called cut does not depend on the rows.
    """
    import numpy as np

    (height, width), first, left_over = size, 0, False
    # A few rows more, because colours are interpolated and the crop is smoothed across its edges.
    top, bottom = max(0, top - 4 * factor), bottom + 4 * factor
    if (scan := _only_scan(data)) and scan.restart_interval:
        data, first, height = _between_restarts(data, size, scan, top, bottom)
    elif scan and (enough := math.ceil(bottom / 16) * 16) < height:
        data, height, left_over = scan.with_height(data, enough, memoryview(data)[scan.start :]), enough, True
    pixels = np.empty((-(-height // factor), -(-width // factor), 3), np.uint8)
    scale = {} if factor == 1 else {"min_height": pixels.shape[0], "min_width": pixels.shape[1]}
    try:
        whole = libraries.optional("simplejpeg").decode_jpeg(data, buffer=pixels, **scale).shape == pixels.shape
    except ValueError as error:
        whole = left_over and _ROWS_LEFT_OVER in str(error)
    return (pixels, first) if whole else (None, 0)


class _Scan(NamedTuple):
    """The coded pixels of a file. They are in units of 8 to 32 pixels a side, from left to right and then down."""

    start: int
    height_at: int
    """Where the header holds the image's height."""
    unit: Size
    restart_interval: int
    """The units between two restart markers, or 0 if there are none."""

    def with_height(self, data: bytes, height: int, *coded: Any) -> bytes:
        return b"".join([data[: self.height_at], height.to_bytes(2), data[self.height_at + 2 : self.start], *coded])


def _only_scan(data: bytes) -> _Scan | None:
    """`None` if the pixels are in several scans, as those of a progressive file are."""
    at, frame, interval = 2, 0, 0
    while at + 10 < len(data) and data[at] == 0xFF and (marker := data[at + 1]) != 0xFF:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if marker in _SEQUENTIAL_FRAMES:
            frame = at
        elif marker == _RESTART_INTERVAL:
            interval = int.from_bytes(data[at + 4 : at + 6])
        elif marker == _START_OF_SCAN:
            if not frame or (components := data[frame + 9]) != data[at + 4]:
                return None
            # Each component has a byte with its samples across and down a unit, in blocks of 8 pixels.
            samplings = data[frame + 11 : frame + 11 + 3 * components : 3] if components > 1 else b"\x11"
            unit = 8 * max(byte & 15 for byte in samplings), 8 * (max(samplings) >> 4)
            return _Scan(end, frame + 5, unit, interval)
        at = end
    return None


def _between_restarts(data: bytes, size: Size, scan: _Scan, top: float, bottom: float) -> tuple[bytes, int, int]:
    """A file of the parts that hold these rows, with its first row and its height. A flawed file stays as it is."""
    import numpy as np

    down, across = -(-size[0] // scan.unit[0]), -(-size[1] // scan.unit[1])
    parts = -(-down * across // scan.restart_interval)
    coded = np.frombuffer(data, np.uint8)
    markers = np.flatnonzero(coded[scan.start : -1] == 0xFF) + scan.start + 1
    markers = markers[coded[markers] & 0xF8 == _RESTART][: parts - 1]
    numbers = _RESTART + np.arange(parts - 1) % 8
    if parts < 2 or not np.array_equal(coded[markers], numbers) or (end := data.find(_END, markers[-1])) < 0:
        return data, 0, size[0]
    # A band is the fewest parts that make up whole rows.
    units = math.lcm(across, scan.restart_interval)
    band_rows, band_parts = units // across * scan.unit[0], units // scan.restart_interval
    first, last = int(top // band_rows), math.ceil(bottom / band_rows)
    start = markers[first * band_parts - 1] + 1 if first else scan.start
    kept = coded[start : markers[last * band_parts - 1] - 1 if last * band_parts < parts else end].copy()
    inside = markers[first * band_parts : last * band_parts - 1]
    kept[inside - start] = numbers[: len(inside)]
    height = min(size[0], last * band_rows) - first * band_rows
    return scan.with_height(data, height, kept, _END), first * band_rows, height
