"""The function that `tokenize` maps: an item in, its token ids out."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from feedline.stages.batched_map import BatchedFunction
from feedline.stages.text import tokenizers
from feedline.stages.text.causal_lm import IGNORED
from feedline.stages.text.chat import ChatTemplate


class Tokenize(BatchedFunction):
    def __init__(self, tokenizer: Any, field: Any, keep: Sequence[str], labels: bool, special_tokens: bool) -> None:
        self._encoder, self._load_for_chats = tokenizers.load(tokenizer)
        self._field, self._keep, self._labels, self._special_tokens = field, keep, labels, special_tokens
        self._dtype = "uint16" if self._encoder.vocabulary_size <= 2**16 else "int32"
        named = isinstance(tokenizer, str | os.PathLike)
        self.__name__ = repr(os.fspath(tokenizer)) if named else type(tokenizer).__name__

    def many(self, items: list[Any]) -> list[Any]:
        """The results for several items, whose texts go to the tokenizer in one call."""
        values = list(map(self._value, items))
        texts = [value for value in values if isinstance(value, str)]
        ids = iter(self._encoder.encode(texts, self._special_tokens) if texts else ())
        return [
            self._of_text(item, next(ids)) if isinstance(value, str) else self._of_chat(item, value)
            for item, value in zip(items, values, strict=True)
        ]

    def _value(self, item: Any) -> Any:
        value = item if self._field is None else _read(item, self._field, "field")
        if isinstance(value, str) or _is_chat(value):
            return value
        if self._field is None and isinstance(value, Mapping):
            raise TypeError(f"tokenize was given a dict with the keys {list(value)}.\nName the text with field=.")
        raise TypeError(
            f"tokenize takes a string, or a list of messages that each have a 'role', not {value!r:.60}.\n"
            "Convert it with map first, or filter such items out."
        )

    def _of_text(self, item: Any, ids: Sequence[int]) -> Any:
        import numpy as np

        tokens = np.fromiter(ids, self._dtype, len(ids))
        if self._labels:
            return {"input_ids": tokens, "labels": tokens.astype(np.int32)} | self._kept(item)
        return {"input_ids": tokens} | self._kept(item) if self._keep else tokens

    def _of_chat(self, item: Any, messages: Any) -> dict[str, Any]:
        import numpy as np

        ids, turns = self._template.encode(messages, (item.get("tools") or None) if isinstance(item, Mapping) else None)
        tokens, labels = np.array(ids, self._dtype), np.full(len(ids), IGNORED, np.int32)
        for turn in turns:
            labels[turn] = tokens[turn]
        return {"input_ids": tokens, "labels": labels} | self._kept(item)

    def _kept(self, item: Any) -> dict[str, Any]:
        return {name: _read(item, name, "keep") for name in self._keep}

    @cached_property
    def _template(self) -> ChatTemplate:
        try:
            if self._load_for_chats is None:
                raise ValueError(
                    f"An item holds chat messages, and this {self.__name__} has no chat template.\n"
                    "Pass the model's name or folder, or a tokenizer of transformers whose chat_template is set."
                )
            return ChatTemplate(self._load_for_chats())
        except Exception as error:
            vars(error)["skippable"] = False  # Every chat would fail alike, so it is not this item's fault.
            raise

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_template"}


def _is_chat(value: Any) -> bool:
    return bool(isinstance(value, list) and value and all(isinstance(m, Mapping) and "role" in m for m in value))


def _read(item: Any, field: Any, argument: str) -> Any:
    try:
        return item[field]
    except (LookupError, TypeError) as error:
        has = f"the keys {list(item)}" if isinstance(item, Mapping) else f"the type {type(item).__name__}"
        error.add_note(f"tokenize's {argument} asks for {field!r}, and the item has {has}.")
        raise
