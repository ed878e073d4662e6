import inspect
import pickle
import threading

import numpy as np
import pytest
import tiktoken
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import feedline as fl
from feedline.testing import check_pipe

TEXTS = ["the cat sat", "", "Étude 東京 on the mat " * 9, "cat"]
CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "the cat?"},
    {"role": "assistant", "content": "(hm) sat"},
    {"role": "user", "content": "sat"},
    {"role": "assistant", "content": "(so) on the mat"},
]
PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
TEMPLATES = {
    "plain": ("{{ m.content }}</s>", "(hm) sat</s>(so) on the mat</s>"),
    "marked": (
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}"
        "{% endif %}</s>",
        "(hm) sat(so) on the mat",
    ),
    "drops earlier reasoning": (
        "{{ m.content if loop.last else m.content.split(') ')[-1] }}</s>",
        "sat</s>(so) on the mat</s>",
    ),
}


@pytest.fixture
def small():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<s>", "</s>"]}
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(show_progress=False, **options))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def ids(tokenizer, **options):
    return [array.tolist() for array in fl.items(TEXTS).tokenize(tokenizer, **options)]


def test_an_object_a_file_and_a_folder_give_the_tokenizers_own_ids(small, tmp_path):
    expected = [small.encode(text).ids for text in TEXTS]
    small.enable_padding()
    assert ids(small) == expected and small.padding is not None
    small.enable_truncation(4)
    small.save(str(tmp_path / "tokenizer.json"))
    assert ids(tmp_path) == ids(str(tmp_path / "tokenizer.json")) == expected
    assert ids(tmp_path, add_special_tokens=False) == [each[1:] for each in expected]


def test_tiktoken_takes_special_tokens_as_text_and_a_large_vocabulary_gets_a_wider_type():
    ranks = {bytes([n]): n for n in range(256)} | {b"at": 70_000}
    encoding = tiktoken.Encoding("bytes", pat_str=r"\S+|\s", mergeable_ranks=ranks, special_tokens={"<s>": 70_001})
    (tokens,) = pickle.loads(pickle.dumps(fl.items(["cat<s>"]).tokenize(encoding)))
    assert (tokens.tolist(), tokens.dtype) == ([99, 70_000, 60, 115, 62], np.int32)


def test_kept_fields_and_labels_make_a_dict(small):
    (row,) = fl.items([{"text": "cat", "id": 7, "other": 1}]).tokenize(small, "text", keep="id", labels=True)
    assert (list(row), row["id"], row["input_ids"].dtype) == (["input_ids", "labels", "id"], 7, np.uint16)
    assert row["labels"].tolist() == row["input_ids"].tolist() == small.encode("cat").ids


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_text_costs_only_itself_and_positions_ignore_the_batching(small, workers):
    texts = [None if n == 17 else "\ud800" if n == 30 else "cat " * (n % 7) for n in range(60)]
    pipe = fl.items(texts, indexed=False).tokenize(small, on_error="skip").shuffle(5).map(np.ndarray.tolist)
    found = check_pipe(pipe, workers=workers, lanes=2, cuts=4)
    assert sorted(found) == sorted(small.encode("cat " * (n % 7)).ids for n in range(60) if n not in (17, 30))


def test_an_error_comes_at_its_own_item(small):
    seen = []
    with pytest.raises(TypeError, match=r"(?s)takes a string.*on item 200"):
        seen.extend(fl.items(["cat"] * 200 + [5] + ["cat"] * 50).tokenize(small))
    assert len(seen) == 200


def test_mistakes_say_what_to_do(small, tmp_path):
    (tmp_path / "vocab.json").write_text("{}")
    with pytest.raises(ValueError, match=r"is not a tokenizer\.json"):
        ids(tmp_path / "vocab.json")
    with pytest.raises(FileNotFoundError, match="no tokenizer at"):
        ids(tmp_path / "missing")
    with pytest.raises(TypeError, match="use map"):
        ids(str.split)
    with pytest.raises(TypeError, match="field="):
        list(fl.items([{"text": "a"}]).tokenize(small))
    with pytest.raises(KeyError, match=r"has the keys \['text'\]"):
        list(fl.items([{"text": "a"}]).tokenize(small, "txt"))
    with pytest.raises(ValueError, match="no chat template"):
        list(fl.items([CHAT]).tokenize(small, on_error="skip"))


def learned(tokenizer, row):
    trained = row["labels"] != -100
    assert (row["labels"][trained] == row["input_ids"][trained]).all()
    return tokenizer.decode(row["labels"][trained].tolist())


@pytest.mark.slow  # It imports transformers.
@pytest.mark.parametrize("kind", TEMPLATES)
def test_only_the_assistants_turns_have_labels(small, kind, tmp_path):
    from transformers import PreTrainedTokenizerFast

    turn, expected = TEMPLATES[kind]
    template = "{% for m in messages %}<s>{{ m.role + '\n' }}" + turn + "{% endfor %}" + PROMPT
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=small, chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    for given in (tokenizer, tmp_path):
        (row,) = pickle.loads(pickle.dumps(fl.items([{"messages": CHAT}]).tokenize(given, "messages")))
        assert row["input_ids"].tolist() == tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
        assert learned(tokenizer, row) == expected


@pytest.mark.slow
def test_a_tokenizer_written_in_python_works_for_texts_and_chats():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer(chat_template="{% for m in messages %}[{{ m.content }}]{% endfor %}")
    assert ids(tokenizer) == tokenizer(TEXTS)["input_ids"]
    assert learned(tokenizer, next(iter(fl.items([CHAT]).tokenize(tokenizer)))) == "[(hm) sat][(so) on the mat]"


@pytest.mark.slow  # It downloads two tokenizers.
def test_published_tokenizers_by_name():
    from transformers import AutoTokenizer

    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert ids("openai-community/gpt2") == ids(gpt2) == gpt2(TEXTS)["input_ids"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    (row,) = fl.items([CHAT[1:]]).tokenize(name)
    assert learned(AutoTokenizer.from_pretrained(name), row) == "(hm) sat<|im_end|>\n(so) on the mat<|im_end|>\n"


class CallSizes(tiktoken.Encoding):
    """Encodes each text as the number of texts in the call that it came with."""

    def encode_ordinary(self, text):
        frame = inspect.currentframe().f_back
        return [len(frame.f_locals["texts"])]


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"workers": 1, "lanes": 2}], ids=["alone", "pool", "hosted"])
def test_the_tokenizer_gets_many_texts_to_a_call(options):
    ranks = {bytes([n]): n for n in range(256)}
    counting = CallSizes("sizes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    texts = fl.items(["a"] * 3000) if "lanes" in options else fl.items(iter(["a"] * 3000))
    with fl.Loader(texts.tokenize(counting).pack(3000), **options) as loader:
        assert max(row["tokens"].max() for row in loader) >= 8


class Hanging(tiktoken.Encoding):
    def encode_ordinary(self, text):
        if text == "hang":
            threading.Event().wait()
        return super().encode_ordinary(text)


@pytest.mark.slow
def test_a_timeout_covers_a_tokenizer_in_a_worker_that_runs_whole_lanes():
    hanging = Hanging("hangs", pat_str=".", mergeable_ranks={bytes([n]): n for n in range(256)}, special_tokens={})
    rows = fl.items(["a"] * 20 + ["hang"] + ["b"] * 19).tokenize(hanging).pack(4)
    with fl.Loader(rows, workers=1, lanes=2, timeout=1) as loader, pytest.raises(fl.WorkerError) as caught:
        list(loader)
    assert "timeout=1" in str(caught.value) and "item 20" in str(caught.value)
