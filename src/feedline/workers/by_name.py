"""Pickling what lives in a file as that file's name, so that a worker opens it for itself.

NumPy would pickle all the data of a memory-mapped array, and h5py refuses to pickle its objects at all.
"""

from __future__ import annotations

import mmap
import os
import sys
from typing import Any

#: A smaller array is cheaper to copy than to map again.
_WORTH_MAPPING = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 256


def reduce_by_name(obj: Any) -> Any:
    """For a pickler's `reducer_override`: how to reopen `obj` on this machine, or `NotImplemented`."""
    np, h5py = sys.modules.get("numpy"), sys.modules.get("h5py")
    if np is not None and type(obj) in (np.memmap, np.ndarray):
        return _reduce_mapped(obj) if obj.nbytes >= _WORTH_MAPPING else NotImplemented
    if h5py is not None and type(obj) in (h5py.File, h5py.Group, h5py.Dataset):
        return _reduce_hdf5(obj)
    return NotImplemented


def _reduce_mapped(array: Any) -> Any:
    """`array` may be any view of a `np.memmap`. The chain of its bases leads to the one that made the mapping."""
    import numpy as np

    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    # A copy-on-write mapping may hold changes that are not in the file.
    if not isinstance(whole, np.memmap) or not isinstance(whole.base, mmap.mmap) or whole.mode == "c":
        return NotImplemented
    if whole.filename is None or (status := _status_if_unchanged(whole)) is None:
        return NotImplemented
    start = array.ctypes.data - whole.ctypes.data
    file = os.fspath(whole.filename), status.st_ino, whole.offset, whole.nbytes
    return _open_mapped, (file, type(array), array.shape, array.dtype, start, array.strides)


def _status_if_unchanged(whole: Any) -> os.stat_result | None:
    """A mapping outlives its file's name. Python does not tell which file is mapped, so compare size and samples."""
    import numpy as np

    mapped = whole.reshape(-1, order="A").view(np.uint8)
    try:
        with open(whole.filename, "rb", buffering=0) as file:
            for start in range(0, whole.nbytes, -(-whole.nbytes // _SAMPLES)):
                sample = mapped[start : start + _SAMPLE_BYTES].tobytes()
                if os.pread(file.fileno(), len(sample), whole.offset + start) != sample:
                    return None
            status = os.fstat(file.fileno())
        return status if status.st_size == whole.base.size() else None
    except OSError:
        return None


def _open_mapped(file: tuple[str, int, int, int], kind: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    import numpy as np

    path, inode, offset, nbytes = file
    if os.stat(path).st_ino != inode:
        raise OSError(f"The memory-mapped file {path} has been replaced since the pipeline started.")
    try:
        # Copy-on-write, so that a function that changes its item in place cannot change the file.
        whole = np.memmap(path, np.uint8, "c", offset, (nbytes,))
    except OSError:  # The system may refuse to promise that much private memory.
        whole = np.memmap(path, np.uint8, "r", offset, (nbytes,))
    array = np.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is np.memmap:
        vars(array).update(vars(whole))
    return array


def _reduce_hdf5(node: Any) -> Any:
    if not node or node.name is None or node.file.driver not in ("sec2", "stdio", "direct"):
        return NotImplemented  # It is closed, or has no file with a name.
    file = node.file
    _, slots, nbytes, eviction = file.id.get_access_plist().get_cache()
    options = {"rdcc_nslots": slots, "rdcc_nbytes": nbytes, "rdcc_w0": eviction, "swmr": file.swmr_mode}
    if file.mode != "r":
        file.flush()
        options["locking"] = False  # This process holds the writer's lock.
    return _open_hdf5, (os.path.abspath(file.filename), None if type(node) is type(file) else node.name, options)


def _open_hdf5(path: str, name: str | None, options: dict[str, Any]) -> Any:
    import h5py

    file = h5py.File(path, "r", **options)
    return file if name is None else file[name]
