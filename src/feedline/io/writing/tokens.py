"""How documents of token ids become Megatron's `.bin` and `.idx`."""

from array import array
from collections.abc import Mapping
from typing import Any, BinaryIO

from feedline.io.tokens.megatron import MAX_SEQUENCE_TOKENS, TYPES, write_idx
from feedline.io.writing.encoders import Encoder


class TokenEncoder(Encoder):
    """Without a `dtype`, the first document sets it: its own if it is an array that Megatron can hold, else int32."""

    companion = "idx"

    def __init__(self, dtype: Any) -> None:
        import numpy as np

        self._np = np
        self._types = [np.dtype(name) for name in TYPES.values() if name[1] in "iu"]
        try:
            self._dtype: Any = None if dtype is None else np.dtype(dtype)
        except (TypeError, ValueError):
            self._dtype = np.dtype(object)
        if self._dtype is not None and self._dtype not in self._types:
            names = ", ".join(sorted(kind.name for kind in self._types))
            raise ValueError(f"Megatron's files cannot hold dtype={dtype!r}.\nUse one of {names}.")
        self._lengths = array("i")

    def prepare(self, item: Any, number: int) -> tuple[Any, int]:
        np = self._np
        if isinstance(item, Mapping) and set(item) <= {"input_ids", "attention_mask"} and "input_ids" in item:
            item = item["input_ids"]
        tokens = None if isinstance(item, str | bytes | Mapping) else np.asarray(item)
        if tokens is None or tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            found = type(item).__name__ if tokens is None else f"{tokens.dtype} of shape {tokens.shape}"
            raise TypeError(
                f"A .bin shard holds documents, each a list or array of integers, not {found}.\n"
                "Use tokenize(), pick the ids out with map(), or unbatch()."
            )
        if self._dtype is None:
            keeps = hasattr(item, "dtype") and tokens.dtype in self._types
            self._dtype = tokens.dtype if keeps else np.dtype("<i4")
        if len(tokens) > MAX_SEQUENCE_TOKENS:
            raise ValueError(f"The .idx cannot hold a document of over {MAX_SEQUENCE_TOKENS:,} tokens.\nCut it up.")
        if tokens.size and tokens.dtype != self._dtype:
            limits = np.iinfo(self._dtype)
            for token in int(tokens.min()), int(tokens.max()):
                if not limits.min <= token <= limits.max:
                    raise ValueError(f"The token {token:,} does not fit {self._dtype}.\nPass a wider dtype=.")
        data = tokens.astype(self._dtype, copy=False).tobytes()
        return data, len(data)

    def write(self, file: BinaryIO, prepared: Any, size: int) -> None:
        file.write(prepared)
        self._lengths.append(size // self._dtype.itemsize)

    def write_companion(self, file: BinaryIO) -> None:
        lengths, self._lengths = self._lengths, array("i")
        write_idx(file, self._dtype, self._np.frombuffer(lengths, self._np.intc))

    def learned(self) -> str | None:
        return None if self._dtype is None else str(self._dtype.str)

    def recall(self, learned: str) -> None:
        self._dtype = self._np.dtype(learned)
