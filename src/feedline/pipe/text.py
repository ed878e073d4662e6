"""The method that turns text into tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from feedline.core.skips import DEFAULT_MAX_SKIPS, OnError, skip_policy
from feedline.pipe.base import PipeBase, T_co
from feedline.stages.batched_map import BatchedMap
from feedline.stages.skipping import with_policy
from feedline.stages.text.tokenize import Tokenize

if TYPE_CHECKING:
    from feedline.pipe import Pipe


class Tokenizing(PipeBase[T_co]):
    def tokenize(
        self,
        tokenizer: Any,
        field: str | int | None = None,
        *,
        keep: str | Sequence[str] = (),
        labels: bool = False,
        add_special_tokens: bool = True,
        on_error: OnError = "raise",
        max_skips: int | None = DEFAULT_MAX_SKIPS,
    ) -> Pipe[Any]:
        """Yield each text's token ids as an array: `uint16` if the vocabulary fits, and `int32` if not.

        A list of chat messages goes through the tokenizer's chat template, and gives a dict of `input_ids` and
        `labels`, which are -100 outside the assistant's turns. It runs on the workers, many texts to a call.

        >>> from tokenizers import Tokenizer, models
        >>> letters = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, merges=[("a", "b")]))
        >>> list(fl.items([{"text": "abba"}]).tokenize(letters, field="text"))
        [array([2, 1, 0], dtype=uint16)]

        Args:
            tokenizer: A model's name on the Hugging Face Hub, the name of a tiktoken encoding, a `tokenizer.json`, a
                model's folder, or a tokenizer of tokenizers, transformers or tiktoken.
            field: The key or index of the text or the messages. By default they are the item itself.
            keep: Fields of the item to hand on. The result is then a dict, with the ids as `input_ids`.
            labels: Give plain text `labels` as well, so that it can be packed together with chats.
            add_special_tokens: Add what the tokenizer puts around a text, such as a first token.
        """
        kept = (keep,) if isinstance(keep, str) else tuple(keep)
        if taken := [name for name in kept if name in ("input_ids", "labels")]:
            raise ValueError(f"keep names {taken[0]!r}, which tokenize makes itself.\nRename the field first.")
        if isinstance(field, list | tuple):
            raise TypeError(f"field takes one key or index, not {field!r}.\nJoin the fields with map first.")
        policy = skip_policy(on_error, max_skips)
        fn = Tokenize(tokenizer, field, kept, bool(labels), bool(add_special_tokens))
        return self._of(with_policy(BatchedMap(self._stage, fn, "tokenize"), policy))
