"""How much Arrow data grows when it becomes Python values, found out before it does.

Arrow holds a string of a dictionary once, where Python makes a copy for each use. It holds a small number in one byte
and a null in none, where a Python list needs a pointer and often an object.
"""

from typing import Any

_BYTES_FOR_AN_ELEMENT = 16


def growth(batch: Any) -> int:
    """About how many bytes the lists and dictionaries of a record batch add to its own size."""
    kinds = batch.schema.types
    return sum(_growth(batch.column(index)) for index, kind in enumerate(kinds) if _may_grow(kind))


def _may_grow(kind: Any) -> bool:
    return bool(kind.num_fields) or hasattr(kind, "index_type") or hasattr(kind, "storage_type")


def _growth(array: Any) -> int:
    import pyarrow

    if not (len(array) and _may_grow(array.type)):
        return 0
    if isinstance(array, pyarrow.ExtensionArray):
        return _growth(array.storage)
    if isinstance(array, pyarrow.DictionaryArray):
        return _dictionary_growth(array)
    if isinstance(array, pyarrow.StructArray):
        return sum(_growth(array.field(index)) for index in range(array.type.num_fields))
    if isinstance(array, pyarrow.FixedSizeListArray):
        values = array.values.slice(array.offset * array.type.list_size, len(array) * array.type.list_size)
    elif isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray):
        first, last = _offsets(array)[[0, -1]].tolist()
        values = array.values.slice(first, last - first)
    else:
        return 0
    return _BYTES_FOR_AN_ELEMENT * len(values) + _growth(values)


def _dictionary_growth(array: Any) -> int:
    import numpy as np

    if not (len(array.dictionary) and str(array.type.value_type).endswith(("string", "binary"))):
        return 0
    kind = np.dtype(str(array.type.index_type))
    indices = np.frombuffer(array.indices.buffers()[1], kind, len(array), array.offset * kind.itemsize)
    # A null's index may be any number.
    offsets = _offsets(array.dictionary)
    return int((offsets[1:].take(indices, mode="clip") - offsets[:-1].take(indices, mode="clip")).sum())


def string_lengths(array: Any) -> Any:
    """The bytes of each value. `pyarrow.compute` would tell them too, but takes longer to load than many a file."""
    if not str(array.type).endswith(("string", "binary")):
        raise ValueError(f"{array.type} has no offsets.")
    offsets = _offsets(array)
    return offsets[1:] - offsets[:-1]


def _offsets(array: Any) -> Any:
    import numpy as np

    width = 8 if str(array.type).startswith("large_") else 4
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array) + 1, array.offset * width)
