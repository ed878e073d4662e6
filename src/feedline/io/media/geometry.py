"""Sizes, crops and orientations of images. Everything is in NumPy's order: rows, then columns."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from feedline.core import checks
from feedline.core.errors import DataError

MAX_PIXELS = 1 << 27

Size = tuple[int, int]

#: How to stand an image upright, by its EXIF orientation: reverse its rows, reverse its columns, then swap the axes.
_TO_UPRIGHT = {
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}
_CROP_TRIES = 10


class Box(NamedTuple):
    """A part of an image. Its edges can fall within pixels."""

    top: float
    left: float
    height: float
    width: float

    def reduced(self, factor: int) -> Box:
        """The same part of the image when that is decoded `factor` times smaller."""
        return Box(self.top / factor, self.left / factor, self.height / factor, self.width / factor)


class Orientation(NamedTuple):
    """The way from the pixels as they are stored to the upright image."""

    reverses_rows: bool = False
    reverses_columns: bool = False
    swaps_axes: bool = False

    @staticmethod
    def of_exif(tag: Any) -> Orientation:
        return Orientation(*_TO_UPRIGHT.get(tag, ()))

    def size(self, size: Size) -> Size:
        """The upright size for a stored one, and the other way round."""
        return (size[1], size[0]) if self.swaps_axes else size

    def stored_box(self, box: Box, stored_size: Size) -> Box:
        """Where a part of the upright image is stored."""
        top, left, height, width = (box.left, box.top, box.width, box.height) if self.swaps_axes else box
        top = stored_size[0] - top - height if self.reverses_rows else top
        left = stored_size[1] - left - width if self.reverses_columns else left
        return Box(top, left, height, width)

    def upright(self, stored: Any) -> Any:
        pixels = self._reversed(stored)
        return pixels.swapaxes(0, 1) if self.swaps_axes else pixels

    def stored(self, upright: Any) -> Any:
        return self._reversed(upright.swapaxes(0, 1) if self.swaps_axes else upright)

    def _reversed(self, pixels: Any) -> Any:
        return pixels[:: -1 if self.reverses_rows else 1, :: -1 if self.reverses_columns else 1]


def check_size(size: Any, name: str = "size") -> Size:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"{name} must be (height, width) or one number, not {size!r}.")
    height, width = checks.positive(name, sides[0]), checks.positive(name, sides[1])
    if height * width > MAX_PIXELS:
        raise ValueError(f"{name}={size!r} is over the limit of {MAX_PIXELS:,} pixels.")
    return height, width


def check_crop(crop: Any) -> Box:
    if not hasattr(crop, "__len__") or len(crop) != 4:
        raise ValueError(f"crop must be (top, left, height, width), not {crop!r}.")
    top, left = checks.non_negative("crop's top", crop[0]), checks.non_negative("crop's left", crop[1])
    return Box(top, left, checks.positive("crop's height", crop[2]), checks.positive("crop's width", crop[3]))


def check_pixels(height: int, width: int, limit: int = MAX_PIXELS) -> None:
    if height * width > limit:
        raise DataError(f"The image has {width:,} x {height:,} pixels, which is over the limit of {limit:,}.")


def random_box(size: Size, rng: Any, scale: tuple[float, float], ratio: tuple[float, float]) -> Box:
    """The crop that Inception was trained with, distributed as in torchvision's `RandomResizedCrop`.

    A resumed run has to repeat these crops, so they rest on a fixed number of plain uniform draws.
    """
    height, width = size
    down, across, *draws = rng.random(2 + 2 * _CROP_TRIES).tolist()
    for area_draw, ratio_draw in zip(draws[::2], draws[1::2], strict=True):
        area = height * width * (scale[0] + area_draw * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** ratio_draw
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return Box(int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns)
    # No try has fitted, as happens with a panorama. Take the largest central part that has an allowed aspect ratio.
    rows, columns = min(height, round(width / ratio[0]) or 1), min(width, round(height * ratio[1]) or 1)
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def central_box(size: Size, target: Size, shorter_side: int) -> Box:
    """The part that a central crop of `target` keeps, after the image has been resized to that shorter side."""
    rows, columns = (shorter_side * side // min(size) for side in size)
    down, across = size[0] / rows, size[1] / columns
    top, left = round((rows - target[0]) / 2), round((columns - target[1]) / 2)
    return Box(top * down, left * across, target[0] * down, target[1] * across)


def reduction(box: Box, target: Size) -> int:
    """How many times smaller a JPEG can be decoded and still have a pixel for each of the target's.

    libjpeg also offers 5/8, 6/8 and 7/8, but those take twice as long as the full size.
    """
    shrink = min(box.height / target[0], box.width / target[1])
    return 8 if shrink >= 8 else 4 if shrink >= 4 else 2 if shrink >= 2 else 1
