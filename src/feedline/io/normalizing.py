"""From a batch of images as bytes to the floats that a model takes, in one pass."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from feedline.core import checks
from feedline.core.extras import require
from feedline.io.media import libraries

Layout = Literal["NCHW", "NHWC", "channels_last"]

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MOST_LIKELY_CHANNELS = 16


def normalize(
    images: Any,
    mean: float | Sequence[float] = _IMAGENET_MEAN,
    std: float | Sequence[float] = _IMAGENET_STD,
    *,
    dtype: Any = "float32",
    layout: Layout = "NCHW",
) -> Any:
    """Compute `(images / 255 - mean) / std` for `uint8` images of shape `(..., height, width, channels)`.

    An array gives an array. A tensor gives a tensor on its device, so that a batch can go to a GPU as bytes, which
    are a quarter of the size. The defaults are ImageNet's.

    >>> import numpy as np
    >>> batch = fl.normalize(np.full((8, 4, 6, 3), 255, np.uint8), mean=0.5, std=0.25, dtype="float16")
    >>> batch.shape, batch.dtype.name, float(batch.max())
    ((8, 3, 4, 6), 'float16', 2.0)

    Args:
        dtype: A floating type, or its name. A torch type or `"bfloat16"` makes the result a tensor.
        layout: `"NCHW"` puts the channels before height and width, and `"NHWC"` leaves them last. `"channels_last"`
            has the shape of the first and the memory of the second, as `torch.channels_last` does.
    """
    checks.one_of("layout", layout, ("NCHW", "NHWC", "channels_last"))
    if str(getattr(images, "dtype", "")).removeprefix("torch.") != "uint8" or images.ndim < 3:
        found = f"{images.dtype} of shape {tuple(images.shape)}" if hasattr(images, "dtype") else type(images).__name__
        raise TypeError(f"normalize takes uint8 of shape (..., height, width, channels), not {found}.")
    means, stds = _per_channel("mean", mean, images.shape), _per_channel("std", std, images.shape)
    if images.shape[-1] > _MOST_LIKELY_CHANNELS and not (hasattr(mean, "__len__") or hasattr(std, "__len__")):
        raise ValueError(
            f"The last axis of {tuple(images.shape)} does not look like channels.\n"
            "Give grey images such an axis, with images[..., None]. If they are channels, pass a mean for each."
        )
    if 0 in stds:
        raise ValueError(f"std must not be 0, but it is {std!r}.")
    name = str(getattr(dtype, "__name__", dtype))
    is_tensor = isinstance(images, getattr(sys.modules.get("torch"), "Tensor", ()))
    gives_tensor = is_tensor or name.startswith("torch.") or dtype == "bfloat16"
    name = checks.one_of("dtype", name.removeprefix("torch."), ("float16", "bfloat16", "float32", "float64"))
    if is_tensor and not images.is_cpu:
        result = _on_device(images, means, stds, name, layout == "NCHW")
    else:
        result = _looked_up(images.numpy() if is_tensor else images, _tables(means, stds, name), layout == "NCHW")
        if gives_tensor:
            torch = require("torch", "torch", "Normalizing into a tensor")
            result = torch.from_numpy(result).view(getattr(torch, name))
        elif name == "bfloat16":
            result = result.view(dtype)  # JAX's type, which NumPy can hold
    return result.swapaxes(-1, -2).swapaxes(-2, -3) if layout == "channels_last" else result


def _per_channel(name: str, value: Any, shape: Sequence[int]) -> tuple[float, ...]:
    values = tuple(map(float, value)) if hasattr(value, "__len__") else (float(value),) * shape[-1]
    if len(values) != shape[-1]:
        raise ValueError(
            f"{name} has {len(values)} values, but images of shape {tuple(shape)} have {shape[-1]} channels.\n"
            "The channels must be the last axis."
        )
    return values


@lru_cache(maxsize=16)
def _tables(means: tuple[float, ...], stds: tuple[float, ...], dtype: str) -> Any:
    """For each channel, the result for each of the 256 bytes. A look-up costs the same in every type."""
    import numpy as np

    tables = (np.arange(256) / 255 - np.array(means)[:, None]) / np.array(stds)[:, None]
    if dtype != "bfloat16":
        return tables.astype(dtype)
    # NumPy lacks the type. It is the upper half of a float32, rounded to the nearest even.
    bits = tables.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.int16)


def _looked_up(images: Any, tables: Any, channels_first: bool) -> Any:
    import numpy as np

    *batch, height, width, channels = images.shape
    shape = (channels, height, width) if channels_first else (height, width, channels)
    result = np.empty((*batch, *shape), tables.dtype)
    cv2 = libraries.optional("cv2") if channels <= 4 and images.size else None
    # OpenCV only moves the values, and knows integers of every width but 8 bytes.
    words = {2: np.int16, 4: np.int32, 8: np.float64}[tables.itemsize]
    tables, interleaved = tables.view(words), np.ascontiguousarray(tables.T).view(words)[None]
    for index in np.ndindex(*batch):  # An image at a time stays in the processor's cache.
        image, out = np.asarray(images[index]), result[index].view(words)
        if cv2 is None:
            for channel, table in enumerate(tables):
                out[channel if channels_first else (..., channel)] = table[image[..., channel]]
        elif channels_first:
            for plane, table, place in zip(cv2.split(image), tables, out, strict=True):
                cv2.LUT(plane, table, dst=place)
        else:
            cv2.LUT(image, interleaved, dst=out)
    return result


def _on_device(images: Any, means: tuple[float, ...], stds: tuple[float, ...], dtype: str, channels_first: bool) -> Any:
    """One kernel, which computes in float32 or better and writes the result's type and layout."""
    import torch

    scale, shift = _scale_and_shift(means, stds, images.device, dtype == "float64")
    if channels_first:
        images, scale, shift = images.movedim(-1, -3), scale[:, None, None], shift[:, None, None]
    result = torch.empty(images.shape, dtype=getattr(torch, dtype), device=images.device)
    return torch.addcmul(shift, images, scale, out=result)


@lru_cache(maxsize=16)
def _scale_and_shift(means: tuple[float, ...], stds: tuple[float, ...], device: Any, double: bool) -> tuple[Any, Any]:
    """Kept, because copying them to a GPU would wait for all of its work each time."""
    import torch

    rows = [[1 / (255 * std) for std in stds], [-mean / std for mean, std in zip(means, stds, strict=True)]]
    scale, shift = torch.tensor(rows, dtype=torch.float64 if double else torch.float32, device=device)
    return scale, shift
