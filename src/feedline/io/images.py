"""Decoding images: whole, or only the crop that training or evaluation takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.io.media import geometry, jpeg, resizing
from feedline.io.media.files import Media, opened
from feedline.io.media.geometry import Box, Orientation, Size
from feedline.io.media.image_file import ImageFile

if TYPE_CHECKING:
    from numpy.random import Generator
    from numpy.typing import NDArray

Mode: TypeAlias = Literal["rgb", "rgba", "gray", "raw"]
Crop: TypeAlias = tuple[int, int, int, int] | Callable[[int, int], tuple[int, int, int, int]]

MODES = ("rgb", "rgba", "gray", "raw")


def decode_image(
    data: Media, size: int | Size | None = None, *, crop: Crop | None = None, mode: Mode = "rgb", exif: bool = False
) -> NDArray[Any]:
    """Decode an image, from its bytes or its path, into a `(height, width, 3)` array of RGB bytes.

    It does not hold the GIL. A bad image raises `DataError`.

    >>> grey = b"P5 2 1 255 " + bytes([0, 200])
    >>> fl.decode_image(grey).tolist()
    [[[0, 0, 0], [200, 200, 200]]]
    >>> fl.decode_image(grey, size=(4, 6)).shape
    (4, 6, 3)
    >>> fl.decode_image(grey, (1, 3), crop=(0, 1, 1, 1), mode="raw").tolist()
    [[200, 200, 200]]

    Args:
        size: `(height, width)`, or one number for both. The image or its crop is resized to it, and a JPEG is scaled
            down while it is decoded.
        crop: `(top, left, height, width)`, or a function that gives it from the image's height and width.
        mode: `"rgb"` converts grey, palette, CMYK and 16-bit images, and drops alpha. `"rgba"` keeps alpha, and
            `"gray"` has no axis of channels. `"raw"` is for masks and depth: it keeps the file's own values, type and
            channels, and resizes by the nearest pixel.
        exif: Stand the image upright as its EXIF orientation says. `crop` and `size` then refer to the upright image.
    """
    target = None if size is None else geometry.check_size(size)
    if crop is None:
        return _decode(data, "decode_image", None, target, mode, exif)
    if not callable(crop):
        geometry.check_crop(crop)

    def choose(size: Size) -> Box:
        box = geometry.check_crop(crop(*size) if callable(crop) else crop)
        if box.top + box.height > size[0] or box.left + box.width > size[1]:
            raise DataError(f"crop={tuple(box)} reaches outside the image, which is {size[0]} high and {size[1]} wide.")
        return box

    return _decode(data, "decode_image", choose, target, mode, exif)


def random_resized_crop(
    data: Media,
    rng: Generator,
    size: int | Size = 224,
    *,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: bool = True,
    mode: Mode = "rgb",
    exif: bool = False,
) -> NDArray[Any]:
    """Decode a random part of an image at `size`, as torchvision's `RandomResizedCrop` chooses it.

    >>> image = b"P5 8 8 255 " + bytes(range(64))
    >>> crops = fl.items([image]).random_map(lambda data, rng: fl.random_resized_crop(data, rng, 4))
    >>> [crop.shape for crop in crops]
    [(4, 4, 3)]

    Args:
        rng: The generator that `random_map` gives. A copy of it gives the same crop of a mask of the same size.
        scale: The least and the most of the image's area to take.
        ratio: The least and the most of the crop's width over its height.
        flip: Mirror half of the crops.
        mode: As in `decode_image`, and so is `exif`.
    """
    if not hasattr(rng, "bit_generator"):
        raise TypeError(f"rng must be a NumPy Generator, not {type(rng).__name__}.\nCall this from random_map.")
    target, scale, ratio = geometry.check_size(size), _check_range("scale", scale), _check_range("ratio", ratio)
    checks.one_of("flip", flip, (True, False))

    def choose(size: Size) -> Box:
        return geometry.random_box(size, rng, scale, ratio)

    mirrored = rng.random() < 0.5 and flip
    return _decode(data, "random_resized_crop", choose, target, mode, exif, mirrored)


def center_crop(
    data: Media, size: int | Size = 224, *, resize: int | None = None, mode: Mode = "rgb", exif: bool = False
) -> NDArray[Any]:
    """Decode the crop that models are evaluated on: resize the shorter side to `resize`, and keep `size` in the middle.

    `resize` defaults to `size / 0.875`, which is 256 for 224. `mode` and `exif` are as in `decode_image`.

    >>> fl.center_crop(b"P5 4 2 255 " + bytes(range(8)), 2, resize=2, mode="raw").tolist()
    [[1, 2], [5, 6]]
    """
    target = geometry.check_size(size)
    shorter_side = max(target) * 8 // 7 if resize is None else checks.positive("resize", resize)
    if shorter_side < max(target):
        raise ValueError(f"resize={resize} is less than size={size!r}, so the crop would reach outside the image.")
    return _decode(
        data, "center_crop", lambda size: geometry.central_box(size, target, shorter_side), target, mode, exif
    )


def _check_range(name: str, bounds: Any) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        least, most = bounds
        if 0 < least <= most < math.inf:
            return least, most
    raise ValueError(f"{name} must be (least, most), both above 0, not {bounds!r}.")


def _decode(
    media: Media,
    caller: str,
    choose: Callable[[Size], Box] | None,
    target: Size | None,
    mode: Mode,
    exif: bool,
    mirrored: bool = False,
) -> NDArray[Any]:
    """`choose` picks a box from the upright image's size. Only the result is turned, since that is the smaller."""
    import numpy as np

    checks.one_of("mode", mode, MODES)
    checks.one_of("exif", exif, (False, True))
    with opened(media, caller) as file:
        image = _Image(file.read(), mode)
        orientation = image.file().orientation() if exif else Orientation()
        target = target and orientation.size(target)
        if choose is None:
            pixels = image.whole(target)
        else:
            box = orientation.stored_box(choose(orientation.size(image.size)), image.size)
            pixels = image.part(box, target or (int(box.height), int(box.width)))
    pixels = orientation.upright(pixels)
    return np.ascontiguousarray(resizing.mirror(pixels) if mirrored else pixels)


class _Image:
    """Decodes with simplejpeg where it can, and else with Pillow."""

    def __init__(self, data: bytes, mode: Mode) -> None:
        self._data, self._mode = data, mode
        self._file: ImageFile | None = None
        self._jpeg_size = jpeg.size_of(data) if mode == "rgb" else None
        self.size = self._jpeg_size or self.file().size

    def file(self) -> ImageFile:
        self._file = self._file or ImageFile(self._data)
        return self._file

    def whole(self, target: Size | None) -> Any:
        if self._mode == "raw":
            pixels = self.file().pixels("raw")
            return pixels if target is None else resizing.nearest(pixels, Box(0, 0, *self.size), target)
        pixels = jpeg.decode_whole(self._data, target) if self._jpeg_size else None
        if pixels is None:
            if target is not None:
                self.file().reduce(target)
            pixels = self.file().pixels(self._mode)
        return pixels if target in (None, pixels.shape[:2]) else resizing.resize(pixels, target)

    def part(self, box: Box, target: Size) -> Any:
        if self._mode == "raw":
            return resizing.nearest(self.file().pixels("raw"), box, target)
        factor, pixels = geometry.reduction(box, target), None
        if self._jpeg_size:
            pixels, first_row = jpeg.decode_rows(self._data, self.size, box.top, box.top + box.height, factor)
            box = Box(box.top - first_row, *box[1:])
        if pixels is None:
            factor = self.file().reduce((self.size[0] // factor, self.size[1] // factor))
            pixels = self.file().pixels(self._mode)
        return resizing.resample(pixels, box.reduced(factor), target)
