"""The image libraries: Pillow is needed, and simplejpeg and OpenCV make it faster where they are installed."""

import importlib
from functools import cache
from typing import Any

from feedline.core.extras import require


def pillow() -> Any:
    return require("PIL.Image", "images", "Decoding images")


@cache
def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None
