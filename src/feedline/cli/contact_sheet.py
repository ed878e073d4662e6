"""The images in some records, side by side in one picture, each with a caption."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from feedline.cli.output import UsageError, as_text
from feedline.core.errors import DataError
from feedline.core.terminal import printable
from feedline.io.fields import IMAGE_FORMATS
from feedline.io.images import decode_image
from feedline.io.media import libraries

MOST_TILES = 400

_SIDE, _GAP, _LINE, _LINES = 192, 10, 15, 3
_PAPER, _BACKDROP, _INK, _FAINT, _ALARM = "#ffffff", "#ececec", "#111111", "#666666", "#b00020"
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|....ftypavif", re.DOTALL)
_DARKEST_PHOTOGRAPH = 32


class _Tile(NamedTuple):
    image: Any
    """`None` if the image cannot be decoded."""
    name: str
    facts: str
    label: str


def save_sheet(records: Sequence[Mapping[str, Any]], path: str) -> int:
    """Draw the records' images into the file `path`, and return how many there are."""
    tiles: list[_Tile] = []
    for number, record in enumerate(records):
        tiles += _tiles(number, record)
        if len(tiles) > MOST_TILES:
            raise UsageError(f"A contact sheet holds at most {MOST_TILES} images. Ask for fewer records with -n.")
    if not tiles:
        raise UsageError("These records hold no image, so there is no contact sheet to draw.")
    _draw(tiles).save(path)
    return len(tiles)


def check_name(path: str) -> None:
    if not path.lower().endswith((".png", ".jpg", ".jpeg", ".webp")):
        raise UsageError(f"--sheet takes the name of a .png, .jpg or .webp file to write, not {path}.")


def _tiles(number: int, record: Mapping[str, Any]) -> Iterator[_Tile]:
    path = record.get("path") if "data" in record else None  # A whole file, or a member of an archive.
    key = str(path or record.get("__key__", f"record {number}"))
    images = [(name, data) for name, value in record.items() for data in _images_in(str(path or name), value)]
    others = [value for name, value in record.items() if name[:2] != "__" and value is not path]
    label = "  ".join(filter(None, map(_short_text, others)))
    for name, data in images:
        title = os.sep.join(key.split(os.sep)[-2:]) + (f" {name}" if len(images) > 1 else "")
        try:
            image, facts = _thumbnail(data)
        except DataError as error:
            image, facts = None, str(error)
        yield _Tile(image, title, facts, label)


def _images_in(name: str, value: Any) -> Iterator[bytes]:
    """An image is known by its name or by its first bytes. Hugging Face nests those in a dict, or a list of dicts."""
    if isinstance(value, bytes):
        if name.lower().rpartition(".")[2] in IMAGE_FORMATS or _SIGNATURE.match(value):
            yield value
    elif isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _images_in("", part)


def _short_text(value: Any) -> str | None:
    if isinstance(value, bytes):
        value = as_text(value)
    return str(value).strip()[:100] if isinstance(value, str | int | float) else None


def _thumbnail(data: bytes) -> tuple[Any, str]:
    """A mask's classes or a depth map would be all but black, so such values are spread from black to white."""
    import numpy as np

    pillow, raw = libraries.pillow(), decode_image(data, mode="raw", exif=True)
    height, width = raw.shape[:2]
    shrink = _SIDE / max(height, width)
    size = max(1, round(width * shrink)), max(1, round(height * shrink))
    facts, finite = f"{width} x {height}", raw[np.isfinite(raw)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    if raw.dtype == np.uint8 and (raw.ndim == 3 or high >= _DARKEST_PHOTOGRAPH):
        image = pillow.fromarray(decode_image(data, mode="rgba", exif=True))
        return image.resize(size, pillow.Resampling.LANCZOS if shrink < 1 else pillow.Resampling.NEAREST), facts
    levels = (np.nan_to_num(raw.astype(np.float64)).clip(low, high) - low) * (255 / ((high - low) or 1))
    image = pillow.fromarray(levels.astype(np.uint8)).convert("RGBA").resize(size, pillow.Resampling.NEAREST)
    return image, f"{facts}, {raw.dtype}, {low:.5g} to {high:.5g}"


def _draw(tiles: Sequence[_Tile]) -> Any:
    pillow = libraries.pillow()
    from PIL import ImageDraw, ImageFont

    columns = min(len(tiles), max(6, math.isqrt(len(tiles))))
    across, down = _SIDE + _GAP, _SIDE + _LINES * _LINE + 2 * _GAP
    sheet = pillow.new("RGB", (columns * across + _GAP, -(-len(tiles) // columns) * down + _GAP), _PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)

    def write(left: int, top: int, text: str, colour: str, *, keep_end: bool = False) -> None:
        text = printable(text)[-100:] if keep_end else printable(text)[:100]
        while pen.textlength(text, font) > _SIDE:
            text = "..." + text[4:] if keep_end else text[:-4] + "..."
        pen.text((left, top), text, colour, font)

    for place, tile in enumerate(tiles):
        left, top = _GAP + place % columns * across, _GAP + place // columns * down
        pen.rectangle((left, top, left + _SIDE - 1, top + _SIDE - 1), _BACKDROP)
        if (image := tile.image) is None:
            pen.text((left + _SIDE / 2, top + _SIDE / 2), "cannot be decoded", _ALARM, font, "mm")
        else:
            sheet.paste(image, (left + (_SIDE - image.width) // 2, top + (_SIDE - image.height) // 2), image)
        top += _SIDE + 4
        write(left, top, tile.name, _INK, keep_end=True)
        write(left, top + _LINE, tile.facts, _FAINT if image else _ALARM)
        write(left, top + 2 * _LINE, tile.label, _INK)
    return sheet
