"""Turning payloads and results into bytes, with large arrays and tensors kept out of the pickle."""

from __future__ import annotations

import copy
import io
import marshal
import operator
import pickle
import struct
import sys
from collections.abc import Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from feedline.core.traces import FilePlace, Summed
from feedline.workers import definitions
from feedline.workers.blocks import blocks
from feedline.workers.by_name import reduce_by_name
from feedline.workers.stacks import LARGE_ARRAY, Stack

_ALIGNMENT = 64
_PLAIN_TUPLES = frozenset({FilePlace, Summed})
"""A host sends them with every item. The usual pickle of a named tuple takes a Python call more at each end."""
_OWN_CLASSES: set[type] = set()
"""Those of feedline's classes that have been found to go by name, which takes long to find out."""


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


class Parcel:
    """A pickled value. Laid out, it is a table of sizes, the pickle, and each large array at an aligned offset.

    `classes` are those that the receiver must have been sent beforehand. For a receiver on the `same_machine`, what is
    mapped from a file goes by that file's name.
    """

    def __init__(self, value: Any, *, reply: bool, same_machine: bool = False) -> None:
        self._pieces: list[Any] = [b""]
        self.arrays: list[Any] = []
        self.classes: dict[bytes, type] = {}
        _ValuePickler(self, self.arrays, None if reply else self.classes, same_machine).dump(value)
        self._make_table(
            [blocks.index_of(array.rows) if blocks.arrays and type(array) is Stack else None for array in self.arrays]
        )

    def without(self, in_blocks: Sequence[int | None]) -> Parcel:
        """A copy for a receiver that gets some of the `arrays` as blocks. For each, its block's number or `None`."""
        parcel = copy.copy(self)
        parcel._make_table(in_blocks)
        return parcel

    def _make_table(self, in_blocks: Sequence[int | None]) -> None:
        """An array that is in a block has no place in the parcel. In the table it is the block's number, negated."""
        sizes = [sum(map(len, self._pieces[1:]))]
        sizes += [array.nbytes if at is None else ~at for array, at in zip(self.arrays, in_blocks, strict=True)]
        self.arrays = [array for array, at in zip(self.arrays, in_blocks, strict=True) if at is None]
        self._pieces = [struct.pack(f"{len(sizes) + 1}q", len(sizes), *sizes), *self._pieces[1:]]
        self.nbytes = len(self._pieces[0]) + sizes[0]
        for array in self.arrays:
            self.nbytes = _aligned(self.nbytes) + array.nbytes

    def write(self, piece: Any) -> None:
        """Take the pickler's output. It hands large `bytes` over as they are, which saves a copy."""
        self._pieces.append(piece if type(piece) is bytes else bytes(pickle.PickleBuffer(piece).raw()))

    def lay_out(self, target: memoryview) -> None:
        offset = 0
        for piece in self._pieces:
            target[offset : offset + len(piece)] = piece
            offset += len(piece)
        for array in self.arrays:
            offset = _aligned(offset)
            place = target[offset : (offset := offset + array.nbytes)]
            if type(array) is Stack:
                array.stack_into(place)
            else:
                type(array)(array.shape, array.dtype, place, 0, None, _order(array))[...] = array

    def tobytes(self) -> bytes | bytearray:
        if not self.arrays:
            return b"".join(self._pieces)
        data = bytearray(self.nbytes)
        self.lay_out(memoryview(data))
        return data


def unpack(data: memoryview, *, copy: bool, blocks: Sequence[memoryview] = ()) -> Any:
    """The value of a laid-out parcel. Its large arrays are views of `data`, or with `copy` own their memory."""
    (count,) = struct.unpack_from("q", data)
    length, *sizes = struct.unpack_from(f"{count}q", data, 8)
    start = 8 * (count + 1)
    offset = start + length
    buffers: list[Any] = []
    for size in sizes:
        if size < 0:
            buffers.append(blocks[~size])
            continue
        offset = _aligned(offset)
        view = data[offset : offset + size]
        buffers.append(bytearray(view) if copy else view)
        offset += size
    return pickle.loads(data[start : start + length], buffers=buffers)


def dumps_reply(value: Any) -> bytes:
    """Pickle a value, whole, for the process that sent this one its job."""
    file = io.BytesIO()
    _ValuePickler(file, None, None).dump(value)
    return file.getvalue()


def dumps_definition(value: Any, *, same_machine: bool = False) -> bytes:
    """Pickle a job's function or a class, with all that a fresh interpreter cannot import."""
    file = io.BytesIO()
    pickler = _DefinitionPickler(file, same_machine)
    pickler.dump(value)
    pickler.dump([(definitions.enrol(kind), kind) for kind in pickler.classes])
    return file.getvalue()


def loads_definition(data: bytes | bytearray | memoryview) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    definitions.receive(unpickler.load())
    return value


class _DefinitionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, same_machine: bool) -> None:
        super().__init__(file, protocol=5)
        self._same_machine = same_machine
        self.classes: list[type] = []

    def reducer_override(self, obj: Any) -> Any:
        if self._same_machine and (by_name := reduce_by_name(obj)) is not NotImplemented:
            return by_name
        if type(obj) is CodeType:
            # cloudpickle would drop the file's name, and tracebacks would not show the user's own lines.
            return marshal.loads, (marshal.dumps(obj),)
        is_class = issubclass(type(obj), type)
        if is_class or type(obj) is FunctionType:
            definitions.send_by_value_if_needed(obj.__module__)
        reduced = super().reducer_override(obj)
        if is_class and reduced is not NotImplemented and obj.__module__ != "builtins":
            self.classes.append(obj)
        return reduced


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: Any, arrays: list[Any] | None, classes: dict[bytes, type] | None, same_machine: bool = False
    ) -> None:
        # Each large array leaves this empty, writable buffer in the pickle, where the receiver puts its view.
        self._placeholder = pickle.PickleBuffer(bytearray())
        super().__init__(file, protocol=5, buffer_callback=partial(operator.is_not, self._placeholder))
        self._arrays = arrays
        self._classes = classes
        self._same_machine = same_machine
        self._ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", None)

    def reducer_override(self, obj: Any) -> Any:
        if self._same_machine and (by_name := reduce_by_name(obj)) is not NotImplemented:
            return by_name
        kind = type(obj)
        if kind is self._ndarray:
            return self._reduce_array(obj)
        if kind in _PLAIN_TUPLES:
            return tuple.__new__, (kind, tuple(obj))
        if kind is Stack:
            return (_from_numpy, (Stack(obj.rows),)) if obj.as_tensor else self._reduce_array(obj)
        if kind is self._tensor:
            return _reduce_tensor(obj)
        if kind is FunctionType:
            if obj in _REBUILDERS:
                return NotImplemented
            definitions.send_by_value_if_needed(obj.__module__)
            return super().reducer_override(obj)
        return self._reduce_class(obj) if issubclass(kind, type) else NotImplemented

    def _reduce_array(self, array: Any) -> Any:
        if self._arrays is None or array.dtype.hasobject:
            return NotImplemented
        if array.nbytes < LARGE_ARRAY:
            # NumPy's own pickle is rebuilt by a Python function, which takes the trainer three times as long.
            plain = array.size and array.dtype.kind in "biufc" and array.flags.c_contiguous
            return (self._ndarray, (array.shape, array.dtype, pickle.PickleBuffer(array))) if plain else NotImplemented
        self._arrays.append(array)
        return self._ndarray, (array.shape, array.dtype, self._placeholder, 0, None, _order(array))

    def _reduce_class(self, kind: type) -> Any:
        if kind is self._ndarray or kind in _OWN_CLASSES:
            return NotImplemented
        if (token := definitions.token_of(kind)) is None:
            definitions.send_by_value_if_needed(kind.__module__)
            reduced = super().reducer_override(kind)
            if reduced is NotImplemented and kind.__module__.startswith("feedline."):
                _OWN_CLASSES.add(kind)
            if reduced is NotImplemented or self._classes is None or kind.__module__ == "builtins":
                return reduced
            token = definitions.enrol(kind)
        if self._classes is not None:
            self._classes[token] = kind
        return definitions.resolve, (token,)


def _order(array: Any) -> str:
    return "F" if type(array) is not Stack and array.flags.fnc else "C"


def _reduce_tensor(tensor: Any) -> Any:
    """Send a plain CPU tensor as an array of its bytes. Torch's own pickle is slow, and holds a view's whole base."""
    torch = sys.modules["torch"]
    plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not plain or vars(tensor):
        return NotImplemented
    if not tensor.numel():
        return _tensor, (None, tensor.dtype, tuple(tensor.shape), None, tensor.requires_grad)
    dense, axes = tensor.detach().resolve_conj().resolve_neg(), None
    if not dense.is_contiguous():
        by_stride = sorted(range(dense.dim()), key=dense.stride, reverse=True)
        if dense.permute(by_stride).is_contiguous():  # such as channels_last, which is worth keeping
            dense, axes = dense.permute(by_stride), [by_stride.index(axis) for axis in range(dense.dim())]
        else:
            dense = dense.contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return _tensor, (data, tensor.dtype, tuple(dense.shape), axes, tensor.requires_grad)


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...], axes: list[int] | None, requires_grad: bool) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype) if data is None else torch.from_numpy(data).view(dtype).view(shape)
    if axes is not None:
        tensor = tensor.permute(axes)
    return tensor.detach().requires_grad_(requires_grad)


def _from_numpy(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)


_REBUILDERS = frozenset({_tensor, _from_numpy, definitions.resolve})
