"""Results as JSON, and errors as one line."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from feedline.core.errors import FeedlineError
from feedline.core.terminal import printable

_MOST_TEXT_BYTES = 1 << 16


class UsageError(FeedlineError):
    """The command cannot do what it was asked to."""


def one_line(error: BaseException) -> str:
    """The message and its notes. The type is named where the message was not written to stand without it."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror and error.filename:
        text = f"{error.filename}: {error.strerror}."
    elif not isinstance(error, FeedlineError | OSError) and not text.endswith("."):
        text = f"{type(error).__name__}: {text}".rstrip(": ") + "."
    return printable(" ".join("\n".join([text, *getattr(error, "__notes__", ())]).splitlines()))


def as_text(data: bytes) -> str | None:
    """The text in some bytes, if they are a short text."""
    try:
        return data.decode() if len(data) <= _MOST_TEXT_BYTES and b"\0" not in data else None
    except UnicodeDecodeError:
        return None


def plain(value: Any) -> Any:
    """A value that strict JSON can hold.

    >>> plain({"txt": b"hi", "jpg": bytes(3), "loss": float("nan")})
    {'txt': {'bytes': 2, 'text': 'hi'}, 'jpg': {'bytes': 3}, 'loss': 'nan'}
    """
    if isinstance(value, Mapping):
        return {str(name): plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, bytes):
        return {"bytes": len(value)} | ({} if (text := as_text(value)) is None else {"text": text})
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def print_json(result: Any) -> None:
    print(json.dumps(plain(result), indent=2))
