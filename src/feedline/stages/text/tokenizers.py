"""The tokenizers of three libraries behind one interface, in a form that is cheap to send to workers."""

from __future__ import annotations

import os
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, Protocol

from feedline.core.extras import require

_TIKTOKEN_NAME = re.compile(r"[a-z]{1,2}\d+k_[a-z]+")
"""Such as `cl100k_base`."""
_PROBE = " Hello,  World!\n\tÉtude 42 東京 "


class TextEncoder(Protocol):
    @property
    def vocabulary_size(self) -> int:
        """One more than the highest id."""

    def encode(self, texts: list[str], special_tokens: bool) -> Sequence[Sequence[int]]:
        """The ids of each text, which do not depend on the other texts."""


class _Rust:
    """A `tokenizers.Tokenizer`. It travels as its JSON, so a worker needs no network and no import of transformers."""

    def __init__(self, definition: str, truncates: bool, splits_special: bool) -> None:
        self._arguments = definition, truncates, splits_special

    @cached_property
    def _tokenizer(self) -> Any:
        definition, truncates, splits_special = self._arguments
        tokenizer = require("tokenizers", "text", "tokenize").Tokenizer.from_str(definition)
        tokenizer.no_padding()  # It would fill each text out to the longest of those that happen to share its call.
        if not truncates:
            tokenizer.no_truncation()
        tokenizer.encode_special_tokens = splits_special
        return tokenizer

    @cached_property
    def vocabulary_size(self) -> int:
        return int(max(self._tokenizer.get_vocab().values(), default=0)) + 1

    def encode(self, texts: list[str], special_tokens: bool) -> list[list[int]]:
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=special_tokens)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rust, self._arguments


_in_use: weakref.WeakValueDictionary[tuple[str, bool, bool], _Rust] = weakref.WeakValueDictionary()


def _rust(definition: str, truncates: bool = False, splits_special: bool = False) -> _Rust:
    """One copy in each process, however many sources of a mix use the tokenizer."""
    arguments = definition, truncates, splits_special
    return _in_use.setdefault(arguments, _Rust(*arguments))


class _Transformers:
    """A tokenizer of transformers that does part of its work in Python."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.vocabulary_size = max(tokenizer.get_vocab().values()) + 1

    def encode(self, texts: list[str], special_tokens: bool) -> Any:
        options = {"add_special_tokens": special_tokens, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(texts, **options)["input_ids"]


class _Tiktoken:
    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        self.vocabulary_size = encoding.n_vocab

    def encode(self, texts: list[str], special_tokens: bool) -> list[list[int]]:
        # Its batch call is this loop on a new thread pool.
        return list(map(self._encoding.encode_ordinary, texts))


def load(tokenizer: Any) -> tuple[TextEncoder, Callable[[], Any] | None]:
    """An encoder, and a function that gives the transformers tokenizer for chats, if there can be one."""
    if isinstance(tokenizer, str | os.PathLike):
        return _load_named(tokenizer)
    if _is_a(tokenizer, "tokenizers", "Tokenizer"):
        return _rust(tokenizer.to_str(), True, tokenizer.encode_special_tokens), None
    if _is_a(tokenizer, "tokenizers.implementations", "BaseTokenizer"):
        return _rust(tokenizer.to_str(), True), None
    if _is_a(tokenizer, "tiktoken", "Encoding"):
        return _Tiktoken(tokenizer), None
    if _is_a(tokenizer, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        import cloudpickle

        # As bytes, so that only a worker that meets a chat spends seconds on importing transformers.
        for_chats = partial(cloudpickle.loads, cloudpickle.dumps(tokenizer)) if tokenizer.chat_template else None
        return _from_transformers(tokenizer), for_chats
    raise TypeError(
        f"tokenizer must be a name, a path, or a tokenizer of tokenizers, transformers or tiktoken, not a "
        f"{type(tokenizer).__name__}.\nFor a function of your own, use map."
    )


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _from_transformers(tokenizer: Any) -> TextEncoder:
    """The Rust tokenizer inside, unless a subclass changes the text or the ids around it."""
    whole = _Transformers(tokenizer)
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return whole
    try:
        inside = _rust(backend.to_str(), False, bool(tokenizer.split_special_tokens))
    except Exception:  # A part that is written in Python has no JSON, and tokenizers raises a bare Exception.
        return whole
    return inside if inside.encode([_PROBE], True) == whole.encode([_PROBE], True) else whole


def _load_named(given: str | os.PathLike[str]) -> tuple[TextEncoder, Callable[[], Any] | None]:
    name = os.path.expanduser(given)
    if os.path.isfile(name):
        return _from_file(name), partial(_auto_tokenizer, os.path.dirname(os.path.abspath(name)))
    if os.path.isdir(name):
        name = os.path.abspath(name)
        file = os.path.join(name, "tokenizer.json")
        encoder = _from_file(file) if os.path.isfile(file) else _from_transformers(_auto_tokenizer(name))
        return encoder, partial(_auto_tokenizer, name)
    if not isinstance(given, str) or name.startswith((".", os.sep)) or name.endswith(".json"):
        raise FileNotFoundError(f"There is no tokenizer at {name!r}.\nName a tokenizer.json, or a folder with one.")
    if _TIKTOKEN_NAME.fullmatch(name):
        return _Tiktoken(require("tiktoken", "tiktoken", f"The tokenizer {name!r}").get_encoding(name)), None
    return _from_hub(name), partial(_auto_tokenizer, name)


def _from_file(path: str) -> TextEncoder:
    require("tokenizers", "text", "tokenize")
    try:
        with open(path, encoding="utf-8") as file:
            encoder = _rust(file.read())
        encoder.encode([], False)
    except OSError:
        raise
    except Exception as error:
        raise ValueError(
            f"{path!r} is not a tokenizer.json: {error}.\nName that file, or the model's folder."
        ) from error
    return encoder


@lru_cache(maxsize=4)
def _from_hub(name: str) -> TextEncoder:
    hub = require("huggingface_hub", "text", f"The tokenizer {name!r}")
    try:
        return _from_file(hub.hf_hub_download(name, "tokenizer.json"))
    except hub.errors.EntryNotFoundError:
        return _from_transformers(_auto_tokenizer(name))
    except Exception as error:
        error.add_note(f"tokenize found no file or folder {name!r}, and looked for it on the Hugging Face Hub.")
        raise


def _auto_tokenizer(name: str) -> Any:
    transformers = require("transformers", "transformers", f"A chat template, or {name!r} without a tokenizer.json,")
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
