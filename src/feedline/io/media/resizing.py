"""Cutting a box out of an array of pixels, at another size."""

from __future__ import annotations

import math
from typing import Any

from feedline.io.media import libraries
from feedline.io.media.geometry import Box, Size

_SMOOTH_FROM = 1.4
"""Linear interpolation reads two pixels each way. When an image shrinks more than this, fine detail would alias."""
_AVERAGE_FROM = 4
_MOST_WARPED_SIDE = 32_000  # OpenCV's warps hold coordinates in 16 bits.


def resize(pixels: Any, target: Size) -> Any:
    """The whole image at another size."""
    if (cv2 := libraries.optional("cv2")) is None:
        return _with_pillow(pixels, Box(0, 0, *pixels.shape[:2]), target)
    # Linear interpolation reads two pixels each way, so it misses some once the image shrinks to less than half.
    shrinks_much = pixels.shape[0] > 2 * target[0] or pixels.shape[1] > 2 * target[1]
    return cv2.resize(pixels, target[::-1], interpolation=cv2.INTER_AREA if shrinks_much else cv2.INTER_LINEAR)


def resample(pixels: Any, box: Box, target: Size) -> Any:
    """A box of 8-bit pixels at another size, close to what Pillow's bilinear filter gives."""
    top, left = max(0, math.floor(box.top)), max(0, math.floor(box.left))
    part = pixels[top : math.ceil(box.top + box.height), left : math.ceil(box.left + box.width)]
    if part.shape[:2] == target == (box.height, box.width):
        return part
    box = Box(max(0, box.top - top), max(0, box.left - left), box.height, box.width)
    if (cv2 := libraries.optional("cv2")) is None:
        return _with_pillow(part, box, target)
    down, across = box.height / target[0], box.width / target[1]
    if min(down, across) >= _AVERAGE_FROM:
        return cv2.resize(part, target[::-1], interpolation=cv2.INTER_AREA)
    if max(down, across) >= 2 * _AVERAGE_FROM or max(*part.shape, *target) > _MOST_WARPED_SIDE:
        return _with_pillow(part, box, target)
    if max(down, across) > _SMOOTH_FROM:
        (columns, sigma_across), (rows, sigma_down) = _smoothing(across), _smoothing(down)
        part = cv2.GaussianBlur(part, (columns, rows), sigma_across, sigmaY=sigma_down, borderType=cv2.BORDER_REPLICATE)
    if box == (0, 0, *part.shape[:2]):
        return cv2.resize(part, target[::-1], interpolation=cv2.INTER_LINEAR)
    import numpy as np

    # From the centre of each new pixel to its place in `part`.
    matrix = np.array([[across, 0, box.left + (across - 1) / 2], [0, down, box.top + (down - 1) / 2]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(part, matrix, target[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def nearest(pixels: Any, box: Box, target: Size) -> Any:
    """A box at another size, from the pixel under each new pixel's centre. It makes up no value, in any type."""
    import numpy as np

    rows = (box.top + (np.arange(target[0]) + 0.5) * (box.height / target[0])).astype(np.intp)
    columns = (box.left + (np.arange(target[1]) + 0.5) * (box.width / target[1])).astype(np.intp)
    return pixels.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")


def mirror(pixels: Any) -> Any:
    """Left for right. NumPy is slow to copy three bytes at a time."""
    cv2 = libraries.optional("cv2")
    return cv2.flip(pixels, 1) if cv2 is not None and pixels.dtype == "uint8" else pixels[:, ::-1]


def _smoothing(shrink: float) -> tuple[int, float]:
    """The size and sigma of a Gaussian that widens linear interpolation to the triangle that Pillow shrinks with."""
    sigma = math.sqrt(max(shrink * shrink - 1, 0.01) / 6)
    return 2 * round(2 * sigma) + 1, sigma


def _with_pillow(pixels: Any, box: Box, target: Size) -> Any:
    import numpy as np

    pillow, (height, width) = libraries.pillow(), pixels.shape[:2]
    edges = box.left, box.top, min(width, box.left + box.width), min(height, box.top + box.height)
    return np.array(pillow.fromarray(pixels).resize(target[::-1], pillow.Resampling.BILINEAR, edges))
