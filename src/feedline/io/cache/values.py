"""Values as bytes, without pickle unless it is asked for.

An entry is a header, a JSON tree, and the blobs that the tree points to. In the tree, a JSON scalar stands for itself
and a list is `[tag, ...]`. Types are matched exactly, so that what comes back is what went in.
"""

import hashlib
import json
import pathlib
import struct
import sys
import zlib
from collections.abc import Callable
from typing import Any

FORMAT = 1

_MAGIC = b"feedline"
_HEADER = struct.Struct("<8sIIQQ")  # magic, format, CRC-32 of all that follows, length of the tree, of all that follows
_ALIGNMENT = 16
_SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}

Blob = bytes | memoryview


class Unsupported(TypeError):
    """The value holds an object of this type, which only pickle could store."""


class Unreadable(ValueError):
    """The entry is damaged, of another format, or holds a pickle that may not be loaded."""


def digest(value: Any) -> str:
    """Hash a value, alike in every process."""
    tree = _tree(value, lambda blob: hashlib.sha256(blob).hexdigest(), False)
    return hashlib.sha256(json.dumps(tree).encode()).hexdigest()


def encode(value: Any, allow_pickle: bool) -> list[Blob]:
    blobs: list[Blob] = []
    size = 0

    def place(blob: Blob) -> list[int]:
        nonlocal size
        start, padding = size, bytes(-len(blob) % _ALIGNMENT)
        blobs.extend((blob, padding))
        size += len(blob) + len(padding)
        return [start, start + len(blob)]

    tree = json.dumps(_tree(value, place, allow_pickle), separators=(",", ":")).encode()
    tree += b" " * (-len(tree) % _ALIGNMENT)
    checksum = zlib.crc32(tree)
    for blob in blobs:
        checksum = zlib.crc32(blob, checksum)
    return [_HEADER.pack(_MAGIC, FORMAT, checksum, len(tree), len(tree) + size), tree, *blobs]


def decode(entry: bytearray, allow_pickle: bool) -> Any:
    """Rebuild a value. Its arrays are views of `entry`."""
    if len(entry) < _HEADER.size:
        raise Unreadable
    magic, version, checksum, tree_size, size = _HEADER.unpack_from(entry)
    body = memoryview(entry)[_HEADER.size :]
    if (magic, version, size, checksum) != (_MAGIC, FORMAT, len(body), zlib.crc32(body)):
        raise Unreadable
    try:
        return _value(json.loads(bytes(body[:tree_size])), body[tree_size:], allow_pickle)
    except Exception as error:  # A pickle of a class that has since moved can raise anything.
        raise Unreadable from error


def _tree(value: Any, place: Callable[[Blob], Any], allow_pickle: bool) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is bytes or kind is bytearray:
        return [kind.__name__, place(value)]
    if kind is list or kind is tuple:
        if _SCALARS.issuperset(map(type, value)):
            return [kind.__name__, *value]
        return [kind.__name__, *(_tree(part, place, allow_pickle) for part in value)]
    if kind is dict:
        return ["dict", *(_tree(part, place, allow_pickle) for pair in value.items() for part in pair)]
    if kind is set or kind is frozenset:  # Their own order differs from process to process.
        return [kind.__name__, *sorted((_tree(part, place, allow_pickle) for part in value), key=json.dumps)]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is type(pathlib.Path()):
        return ["path", str(value)]
    np, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if np and (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and not value.dtype.hasobject:
        array = np.asarray(value)
        blob = memoryview(np.ascontiguousarray(array).reshape(-1).view(np.uint8)) if array.nbytes else b""
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return [tag, place(blob), _tree(np.lib.format.dtype_to_descr(array.dtype), place, False), array.shape]
    if torch and kind is torch.Tensor and _is_plain(value, torch):
        flat = value.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).reshape(-1)
        blob = memoryview(flat.view(torch.uint8).numpy()) if flat.numel() else b""
        return ["tensor", place(blob), str(value.dtype).removeprefix("torch."), tuple(value.shape)]
    if not allow_pickle:
        raise Unsupported(f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))
    import cloudpickle

    return ["pickle", place(cloudpickle.dumps(value))]


def _is_plain(tensor: Any, torch: Any) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return tensor.device.type == "cpu" and tensor.layout == torch.strided and not special


def _value(tree: Any, blobs: memoryview, allow_pickle: bool) -> Any:
    if type(tree) is not list:
        return tree
    tag, *parts = tree
    if tag in _COLLECTIONS or tag == "dict":
        if list in map(type, parts):
            parts = [_value(part, blobs, allow_pickle) for part in parts]
        return dict(zip(parts[::2], parts[1::2], strict=True)) if tag == "dict" else _COLLECTIONS[tag](parts)
    if tag == "complex":
        return complex(*parts)
    if tag == "path":
        return pathlib.Path(*parts)
    blob = blobs[slice(*parts[0])]
    if tag in ("bytes", "bytearray"):
        return bytes(blob) if tag == "bytes" else bytearray(blob)
    if tag in ("array", "scalar"):
        import numpy as np

        dtype = np.lib.format.descr_to_dtype(_value(parts[1], blobs, False))
        array = np.frombuffer(blob, dtype).reshape(parts[2]) if blob else np.zeros(parts[2], dtype)
        return array if tag == "array" else array[()]
    if tag == "tensor":
        import torch

        kind = getattr(torch, parts[1])
        return (
            torch.frombuffer(blob, dtype=kind).reshape(parts[2]).clone() if blob else torch.empty(parts[2], dtype=kind)
        )
    if tag == "pickle" and allow_pickle:
        import pickle

        return pickle.loads(blob)
    raise Unreadable
