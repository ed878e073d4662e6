"""From one process's batch to its part of a global array."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree import leaves_with_path, map_with_path

from feedline.core.errors import DataError


def over_all_devices() -> Sharding:
    return NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec("batch"))  # type: ignore[no-untyped-call]


def processes_by_rank(sharding: Sharding) -> list[list[int]]:
    """The processes that hold each part of the global batch, in the order of its rows.

    Several hold the same rows where the model is split across them. They are one data-parallel rank.
    """
    shape = (len(sharding.device_set),) * max(1, len(getattr(sharding, "spec", ())))
    rows: dict[int, set[int]] = {}
    indices: Mapping[Any, Any] = sharding.devices_indices_map(shape)
    for device, index in indices.items():
        rows.setdefault(device.process_index, set()).update(range(shape[0])[index[0]])
    ranks: dict[tuple[int, ...], list[int]] = {}
    for process in sorted(rows):
        ranks.setdefault(tuple(sorted(rows[process])), []).append(process)
    if sum(map(len, ranks)) != shape[0] or len({(len(part), len(peers)) for part, peers in ranks.items()}) > 1:
        raise ValueError(
            "This sharding gives the processes parts of the batch that overlap or differ in size.\n"
            "Lay out the mesh so that any two processes hold either the same rows or equally many different ones."
        )
    return [ranks[part] for part in sorted(ranks)]


class ToGlobal:
    """Turns each numeric array of a batch into a `jax.Array` with the rows of all ranks. It does not communicate."""

    __name__ = "to_global"

    def __init__(self, sharding: Sharding, world_size: int, rows: int | None, padded: bool) -> None:
        """`rows` is the size of a full batch, or `None` to take that of the first."""
        self._sharding, self._world_size, self._rows, self._padded = sharding, world_size, rows, padded
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __call__(self, item: Any) -> Any:
        if self._padded:
            item = self._filled(*item)
        return map_with_path(self._place, item)

    def _filled(self, batch: Any, is_padding: bool) -> tuple[Any, Any]:
        """The batch at its full size, and for each row whether it is padding."""
        rows = next((len(part) for path, part in leaves_with_path(batch) if _has_rows(path, part)), 0)
        full = self._rows = max(rows, self._rows or 0)
        order = np.arange(full) % max(rows, 1)
        if rows < full:
            batch = map_with_path(
                lambda path, part: part[order] if _has_rows(path, part) and len(part) == rows else part, batch
            )
        return batch, (np.arange(full) >= rows) | is_padding

    def _place(self, path: Any, part: Any) -> Any:
        if not _has_rows(path, part):
            return part
        name, sharding = f"batch{jax.tree_util.keystr(path)}", self._sharding
        _check_fits_type(name, part)
        if self._world_size > 1:
            self._check_shape(name, part.shape)
        if isinstance(sharding, NamedSharding) and len(sharding.spec) > part.ndim:
            spec = PartitionSpec(*tuple(sharding.spec)[: part.ndim])  # type: ignore[no-untyped-call]
            sharding = NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)
        shape = (len(part) * self._world_size, *part.shape[1:])
        try:
            sharding.shard_shape(shape)
        except ValueError as error:
            raise DataError(
                f"{name} has the global shape {shape}, which the sharding cannot divide evenly.\n"
                'Choose a batch size that the devices divide, and pass drop_last=True to batch, or uneven="pad".'
            ) from error
        return jax.make_array_from_process_local_data(sharding, part, shape)  # type: ignore[no-untyped-call]

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """Each process works out the global shape alone. If they differed, the job would hang or mix up the rows."""
        if shape != (first := self._shapes.setdefault(name, shape)):
            raise DataError(
                f"{name} has the shape {shape}, after {first} in an earlier batch. All processes need the same shape "
                "at each step, so it has to be constant.\n"
                'Pass drop_last=True to batch, or uneven="pad", and pad or pack sequences to one length.'
            )


def _has_rows(path: Any, part: Any) -> bool:
    if path and path[-1] == jax.tree_util.DictKey("cu_seqlens"):
        return False  # From `causal_lm`: the bounds of this process's segments, however many there are.
    return isinstance(part, np.ndarray) and part.ndim > 0 and part.dtype.kind not in "OSTUMm"


def _check_fits_type(name: str, part: Any) -> None:
    """Unless `jax_enable_x64` is set, JAX cuts integers to 32 bits without a word."""
    if part.dtype.kind in "iu" and part.size and (narrow := jax.dtypes.canonicalize_dtype(part.dtype)) != part.dtype:
        limits = np.iinfo(narrow)
        if part.min() < limits.min or part.max() > limits.max:
            raise DataError(
                f"{name} holds integers that do not fit in {narrow}, which JAX would cut them to.\n"
                'Leave the field out, or call jax.config.update("jax_enable_x64", True).'
            )
