"""`TFRecordLoader`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from feedline.datapipes import pytorch
from feedline.datapipes.iter.archives import reading
from feedline.datapipes.planning import Input, Nominal, Planner, datapipe
from feedline.io.formats.tfrecord import TFRecord
from feedline.pipe import Pipe

Spec = Mapping[str, tuple[Any, Any]]


def _shaped(values: Any, shape: Any, dtype: Any) -> Any:
    import numpy as np

    if isinstance(values, list):
        texts = [value.decode() for value in values] if dtype is str else values
        return texts if shape is None else np.array(texts, dtype=object).reshape(shape).tolist()
    values = values if shape is None else values.reshape(shape)
    if (torch := pytorch.installed()) is None:
        return values if dtype is None else values.astype(dtype)
    return torch.from_numpy(values) if dtype is None else torch.from_numpy(values).to(dtype)


def _feature(values: Any, shape: Any = None, dtype: Any = None) -> Any:
    if not (isinstance(values, list) and values and not isinstance(values[0], bytes)):
        return _shaped(values, shape, dtype)
    # A sequence: the first axis of its shape counts its steps.
    return [_shaped(step, shape and shape[1:], dtype) for step in values]


def _examples(spec: Spec | None, path: Any, file: Any) -> Iterator[dict[str, Any]]:
    for example in TFRecord().records(file, os.fspath(path)):
        if spec is None:
            yield {name: _feature(values) for name, values in example.items()}
        elif missing := sorted(set(spec) - set(example)):
            raise RuntimeError(f"An example in {path} lacks {missing}, which spec asks for; it has {sorted(example)}.")
        else:
            yield {name: _feature(example[name], *spec[name]) for name in spec}


@datapipe("load_from_tfrecord")
class TFRecordLoader(Nominal[dict[str, Any]]):
    """Each example in each open TFRecord file, as a dict of tensors (arrays, without torch) and lists of bytes.

    >>> import io
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("empty.tfrecord", io.BytesIO())]).load_from_tfrecord())
    []

    Args:
        spec: The features to keep, each with its `(shape, dtype)`. Either may be `None`.
    """

    datapipe: Input
    spec: Spec | None = None
    length: int = -1

    _reads_streams, _gives_streams = True, False

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return reading(plan(self.datapipe), partial(_examples, self.spec), "load_from_tfrecord")
