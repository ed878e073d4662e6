"""`causal_lm`: from packed rows to what a causal language model takes."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

IGNORED = -100
"""The label that PyTorch's cross entropy, and so every Hugging Face model, leaves out of the loss."""

_CONSUMED = ("tokens", "input_ids", "labels", "segment_ids", "positions", "attention_mask")


def causal_lm(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a collated batch of packed rows into a causal language model's inputs. Tensors give tensors.

    `input_ids`, `position_ids` and `labels` are int64. The labels are not shifted, as Hugging Face takes them. They are
    -100 on padding, on each segment's first token, and wherever the batch's own `labels` are. `cu_seqlens` (int32) has
    the bounds of the segments in the flattened batch, and `max_seqlen` the length of the longest. A row's padding
    is one segment. Other fields pass through, except `attention_mask`, which would hide the segments from the model.

    >>> rows = fl.items([[1, 2], [3, 4, 5]]).pack(6).batch(1).collate()
    >>> inputs = fl.causal_lm(next(iter(rows)))
    >>> inputs["labels"].tolist(), inputs["position_ids"].tolist(), inputs["cu_seqlens"].tolist()
    ([[-100, 2, -100, 4, 5, -100]], [[0, 1, 0, 1, 2, 0]], [0, 2, 5, 6])
    """
    import numpy as np

    names = [name for name in ("input_ids", "tokens") if isinstance(batch, Mapping) and name in batch]
    if len(names) != 1 or "segment_ids" not in batch:
        found = f"has the fields {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        raise TypeError(
            f"causal_lm takes a dict with 'segment_ids' and either 'tokens' or 'input_ids', and the batch {found}.\n"
            "Call pack(length).batch(n).collate() before it."
        )
    tokens, segments = np.asarray(batch[names[0]]), np.asarray(batch["segment_ids"])
    labels = np.asarray(batch.get("labels", tokens))
    if not tokens.shape == segments.shape == labels.shape or not tokens.size or labels.dtype.kind not in "iu":
        raise ValueError(
            f"causal_lm needs one integer for each token, and the batch has {names[0]} {tokens.shape} of "
            f"{tokens.dtype}, segment_ids {segments.shape} and labels {labels.shape} of {labels.dtype}."
        )
    first = np.ones(segments.shape, bool)
    np.not_equal(segments[..., 1:], segments[..., :-1], out=first[..., 1:])
    bounds = np.append(np.flatnonzero(first), first.size)
    lengths = bounds[1:] - bounds[:-1]
    labels = labels.astype(np.int64)
    labels[first | (segments == 0)] = IGNORED
    inputs = {
        "input_ids": tokens.astype(np.int64, casting="same_kind"),
        "position_ids": (np.arange(first.size, dtype=np.int64) - bounds[:-1].repeat(lengths)).reshape(first.shape),
        "labels": labels,
        "cu_seqlens": bounds.astype(np.int32),
    }
    if (torch := sys.modules.get("torch")) is not None and isinstance(batch[names[0]], torch.Tensor):
        inputs = {name: torch.from_numpy(array) for name, array in inputs.items()}
    others = {name: value for name, value in batch.items() if name not in _CONSUMED}
    return {**others, **inputs, "max_seqlen": int(lengths.max())}
