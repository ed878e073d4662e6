"""The fields of a sample, from bytes to values and back, by their extensions."""

from __future__ import annotations

import io
import json
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline.core.errors import DataError
from feedline.core.extras import require
from feedline.io.formats import json_values
from feedline.io.formats.format import MAX_MEMBER_BYTES
from feedline.io.formats.whole import Whole
from feedline.io.images import Size, decode_image

_IMAGES = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP", "gif": "GIF", "bmp": "BMP", "avif": "AVIF"}
_IMAGES |= {"tif": "TIFF", "tiff": "TIFF", "ppm": "PPM", "pgm": "PPM", "pbm": "PPM", "jp2": "JPEG2000"}
_TEXTS = ("txt", "text", "transcript")
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_PICKLES = ("pkl", "pickle", "pyd")
_PACKED = ("gz", "bz2", "xz", "zst")


@dataclass(frozen=True)
class FieldDecoder:
    """Decodes the bytes in a sample, or in a `(path, bytes)` pair. Those of an unknown extension stay as they are."""

    size: Size | None = None
    allow_pickle: bool = False
    decoders: Mapping[str, Callable[[bytes], Any] | None] = field(default_factory=dict)

    __name__ = "by extension"

    def __call__(self, item: Any) -> Any:
        if isinstance(item, Mapping):
            return {
                name: self._decode(name, name, value) if isinstance(value, bytes) and name[:2] != "__" else value
                for name, value in item.items()
            }
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], bytes):
            return item[0], self._decode(item[0], item[0].rpartition("/")[2].partition(".")[2], item[1])
        raise TypeError(f"decode() takes dicts of bytes by extension, or (path, bytes), not {type(item).__name__}.")

    def _decode(self, name: str, extensions: str, data: bytes) -> Any:
        inner, _, last = extensions.lower().rpartition(".")
        for key in (extensions.lower(), last):
            if key in self.decoders:
                decoder = self.decoders[key]
                return decoder(data) if decoder else data
        if last in _PACKED and inner:
            return self._decode(name, inner, next(Whole().records(io.BytesIO(data), name))[1])
        try:
            return self._decode_known(last, data)
        except ImportError:
            raise
        except Exception as error:
            raise DataError(f"The field {name} cannot be decoded: {str(error) or type(error).__name__}") from error

    def _decode_known(self, extension: str, data: bytes) -> Any:
        if extension in _IMAGES:
            return decode_image(data, self.size)
        if extension in _INTEGERS:
            return int(_text(data))
        if extension in _TEXTS:
            return _text(data)
        if extension == "json":
            return json_values.parse(_text(data))
        if extension in ("npy", "npz"):
            return _arrays(data, self.allow_pickle)
        if self.allow_pickle and extension in _PICKLES:
            import pickle

            return pickle.loads(data)
        if self.allow_pickle and extension in ("pt", "pth"):
            return require("torch", "torch", "Decoding .pt fields").load(io.BytesIO(data), "cpu", weights_only=False)
        return data


def _text(data: bytes) -> str:
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _arrays(data: bytes, allow_pickle: bool) -> Any:
    import numpy as np

    loaded = np.load(io.BytesIO(data), allow_pickle=allow_pickle)
    if not isinstance(loaded, np.lib.npyio.NpzFile):
        return loaded
    with loaded:
        archive: Any = loaded.zip
        if sum(entry.file_size for entry in archive.infolist()) > MAX_MEMBER_BYTES:
            raise ValueError(f"its arrays unpack to more than {MAX_MEMBER_BYTES:,} bytes")
        return dict(loaded)


def encode_field(name: str, value: Any) -> bytes:
    """Turn a value into what its extension stands for. Bytes are kept, and strings are written as UTF-8."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return value.encode()
    extension = name.lower().rpartition(".")[2]
    if extension == "json":
        return to_json(value)
    if extension in _INTEGERS and hasattr(value, "__index__"):
        return b"%d" % operator.index(value)

    import numpy as np

    file = io.BytesIO()
    if extension == "npy":
        np.save(file, np.asarray(value), allow_pickle=False)
    elif extension == "npz" and isinstance(value, Mapping):
        _save_arrays(file, value)
    elif extension in _IMAGES:
        image = (
            value
            if hasattr(value, "save")
            else require("PIL.Image", "images", "Encoding images").fromarray(np.asarray(value))
        )
        image.save(file, _IMAGES[extension], quality=95)
    else:
        raise TypeError(
            f"The field {name!r} holds {type(value).__name__}, and its extension does not say how to store that.\n"
            f"Make it bytes, or name it {name}.json, {name}.npy or, for an integer, {name}.cls."
        )
    return file.getvalue()


def _save_arrays(file: io.BytesIO, arrays: Mapping[str, Any]) -> None:
    """`np.savez` would pickle objects, and take arrays named `file` or `allow_pickle` for its own arguments."""
    import zipfile

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), encode_field("npy", array))


def to_json(value: Any) -> bytes:
    """Python's own encoder keeps NaN and infinities, which faster ones turn into null."""
    try:
        return _ENCODER.encode(value).encode()
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":"), default=_plain).encode()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"JSON cannot hold {type(value).__name__}.\nConvert the value first, or write tar or Parquet.")


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain)
