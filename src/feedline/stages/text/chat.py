"""A conversation as tokens, with labels that train the model on the assistant's turns alone.

Few chat templates mark the assistant's turns. For the others a turn is found in the rendered text: it lies between the
prompt that asks for it and the end of the conversation cut off after it.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PLACEHOLDER = "\U000f0000"
"""A character for private use, which stands in for a turn's content."""


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                f"The tokenizer {tokenizer.name_or_path!r} has no chat template.\n"
                "Pass one of transformers whose chat_template is set, or map the messages to text first."
            )
        self._tokenizer = tokenizer
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def encode(self, messages: Sequence[Mapping[str, Any]], tools: Any) -> tuple[list[int], list[slice]]:
        """The ids, and where the assistant's turns are among them."""
        tokenizer = self._tokenizer
        if tokenizer.is_fast and _MARKS_TURNS.search(tokenizer.get_chat_template(tools=tools)):
            options = {"tools": tools, "return_dict": True, "return_assistant_tokens_mask": True}
            marked = tokenizer.apply_chat_template(messages, **options)
            return marked["input_ids"], [slice(at, at + 1) for at, on in enumerate(marked["assistant_masks"]) if on]
        text = self._render(messages, tools)
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        spans = [self._span(messages, at, tools, text) for at in turns]
        if not tokenizer.is_fast:
            return self._ids(text), [slice(*(len(self._ids(text[:edge])) for edge in span)) for span in spans]
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = zip(*encoded["offset_mapping"], strict=True)
        return encoded["input_ids"], [slice(bisect_right(ends, a), bisect_left(starts, b)) for a, b in spans]

    def _ids(self, text: str) -> Any:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _render(self, messages: Sequence[Mapping[str, Any]], tools: Any, prompt: bool = False) -> str:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": prompt}
        return str(self._tokenizer.apply_chat_template(list(messages), **options))

    def _span(self, messages: Sequence[Mapping[str, Any]], at: int, tools: Any, text: str) -> tuple[int, int]:
        """The characters of `text` that the model would have to generate for the message at `at`."""
        if at:
            prompt, through = self._render(messages[:at], tools, True), self._render(messages[: at + 1], tools)
            if text.startswith(through) and through.startswith(prompt):
                return len(prompt), len(through)
        # Some templates render a turn differently once others follow it, such as without its reasoning. There the turn
        # is what changes when its content does, and the special token that closes it.
        other = self._render(
            [*messages[:at], {"role": "assistant", "content": _PLACEHOLDER}, *messages[at + 1 :]], tools
        )
        before, found, after = other.partition(_PLACEHOLDER)
        if not found or not text.endswith(after):
            raise ValueError(
                f"The chat template does not show where message {at} begins and ends.\n"
                "Mark the assistant's turns in it with {% generation %} and {% endgeneration %}."
            )
        rest = after.lstrip()
        closing = max((len(token) for token in self._special if rest.startswith(token)), default=0)
        start = next((n for n, (a, b) in enumerate(zip(before, text, strict=False)) if a != b), len(before))
        return start, len(text) - (len(rest) - closing if closing else len(after))
