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
from feedline.io.images import decode_image

IMAGE_FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP", "gif": "GIF", "bmp": "BMP"}
IMAGE_FORMATS |= {"avif": "AVIF", "tif": "TIFF", "tiff": "TIFF", "jp2": "JPEG2000"}
IMAGE_FORMATS |= {"ppm": "PPM", "pgm": "PPM", "pbm": "PPM"}
_TEXTS = ("txt", "text", "transcript")
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_PICKLES = ("pkl", "pickle", "pyd")
_PACKED = ("gz", "bz2", "xz", "zst")


class ImagePath(str):
    """The path of an image file, which `decode` reads. Any other string in a sample is text."""

    __slots__ = ()


@dataclass(frozen=True)
class FieldDecoder:
    """Decodes the bytes in a sample, or in a `(path, bytes)` pair. Those of an unknown extension stay as they are."""

    image: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `decode_image`."""
    allow_pickle: bool = False
    decoders: Mapping[str, Callable[[bytes], Any] | None] = field(default_factory=dict)
    fields: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The fields that are images whatever their names, each with arguments in place of `image`."""

    __name__ = "by extension"

    def __call__(self, item: Any) -> Any:
        if isinstance(item, Mapping):
            return {name: self._field(name, value) for name, value in item.items()}
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], bytes):
            return item[0], self._decode(item[0], item[0].rpartition("/")[2].partition(".")[2], item[1])
        raise TypeError(f"decode() takes dicts of bytes by extension, or (path, bytes), not {type(item).__name__}.")

    def _field(self, name: Any, value: Any) -> Any:
        if isinstance(value, bytes):
            return value if name[:2] == "__" else self._decode(name, name, value)
        if isinstance(value, ImagePath):
            return self._image_file(name, value)
        if (self.decoders or self.fields) and isinstance(value, dict | list | tuple) and self._is_asked_for(name):
            return self._hugging_face_cell(name, value)
        return value

    def _is_asked_for(self, name: Any) -> bool:
        key = self._key(name) if isinstance(name, str) else None
        return key is not None and (key in self.fields or self.decoders[key] is not None)

    def _key(self, extensions: str) -> str | None:
        """What the user has named a field by: all of its name, an image's without the extension, or the extension."""
        stem, _, last = (whole := extensions.lower()).rpartition(".")
        for key in (whole, stem, last) if stem in self.fields and last in IMAGE_FORMATS else (whole, last):
            if key in self.decoders or key in self.fields:
                return key
        return None

    def _image_file(self, name: str, path: ImagePath) -> Any:
        key = self._key(name) or self._key(path.rpartition(".")[2]) or ""
        if key not in self.decoders:
            return decode_image(path, **self.fields.get(key, self.image))
        with open(path, "rb") as file:
            return self._decode(name, key, file.read())

    def _hugging_face_cell(self, name: str, cell: Any) -> Any:
        """Hugging Face stores a media file as `{"bytes": ..., "path": ...}`, and several as a list of those."""
        if isinstance(cell, list | tuple) and any(isinstance(part, dict | list | tuple) for part in cell):
            return [self._hugging_face_cell(name, part) for part in cell]
        if not (isinstance(cell, dict) and "bytes" in cell):
            return cell
        if cell["bytes"] is None:
            raise DataError(
                f"The field {name} has no bytes, only the path {cell.get('path')!r}, which decode() does not follow.\n"
                "Read that file in a map, if you trust the data."
            )
        return self._decode(name, name, cell["bytes"])

    def _decode(self, name: str, extensions: str, data: bytes) -> Any:
        inner, _, last = extensions.lower().rpartition(".")
        key = self._key(extensions) if self.decoders or self.fields else None
        if key is not None and key in self.decoders:
            decoder = self.decoders[key]
            return decoder(data) if decoder else data
        if last in _PACKED and inner:
            data = next(Whole().records(io.BytesIO(data), name))[1]
            if key is None:
                return self._decode(name, inner, data)
        try:
            return self._decode_known(last, data) if key is None else decode_image(data, **self.fields[key])
        except ImportError:
            raise
        except Exception as error:
            raise DataError(f"The field {name} cannot be decoded: {str(error) or type(error).__name__}") from error

    def _decode_known(self, extension: str, data: bytes) -> Any:
        if extension in IMAGE_FORMATS:
            return decode_image(data, **self.image)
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
    elif extension in IMAGE_FORMATS:
        image = (
            value
            if hasattr(value, "save")
            else require("PIL.Image", "images", "Encoding images").fromarray(np.asarray(value))
        )
        image.save(file, IMAGE_FORMATS[extension], quality=95)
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
