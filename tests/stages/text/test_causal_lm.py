import numpy as np
import pytest

import feedline as fl


def test_labels_leave_out_padding_first_tokens_and_what_the_batch_leaves_out():
    documents = [
        {"input_ids": np.uint16([1, 2, 3]), "labels": [-100, -100, 3]},
        {"input_ids": np.uint16([4, 5, 6]), "labels": [4, 5, 6]},
    ]
    (batch,) = fl.items(documents).pack(4).batch(2).collate().map(fl.causal_lm)
    assert {name: np.asarray(value).tolist() for name, value in batch.items()} == {
        "input_ids": [[1, 2, 3, 4], [5, 6, 0, 0]],
        "position_ids": [[0, 1, 2, 0], [0, 1, 0, 1]],
        "labels": [[-100, -100, 3, -100], [-100, 6, -100, -100]],
        "cu_seqlens": [0, 3, 4, 6, 8],
        "max_seqlen": 3,
    }
    assert [str(batch[name].dtype) for name in list(batch)[:4]] == ["int64"] * 3 + ["int32"]


def test_a_batch_that_was_not_packed_says_so():
    for batch in ([{"tokens": [1]}], {"input_ids": np.ones((1, 2), int)}):
        with pytest.raises(TypeError, match=r"pack\(length\)"):
            fl.causal_lm(batch)


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["distilbert/distilgpt2", "a small Llama"])
def test_a_models_loss_on_packed_rows_is_that_on_the_documents_taken_apart(model_name):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    if "/" in model_name:
        model = AutoModelForCausalLM.from_pretrained(model_name).eval()
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=50_257, initializer_range=0.5, **sizes)).eval()
    texts = [
        "The cat sat on the mat.",
        "Paris is the capital of",
        "def f(x):\n    return x",
        "Paris is large.",
        "Hi there",
    ]
    documents = fl.items(texts).tokenize("openai-community/gpt2")
    (batch,) = documents.pack(16, split=False).batch(8).collate(to="torch").map(fl.causal_lm)
    apart = [torch.tensor(document.tolist())[None] for document in documents]
    with torch.no_grad():
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in apart)
        packed = model(**batch, use_cache=False).loss
        unseparated = model(**batch, attention_mask=torch.ones_like(batch["labels"]), use_cache=False).loss
    expected = float(total / sum(ids.numel() - 1 for ids in apart))
    assert float(packed) == pytest.approx(expected, rel=1e-5)
    assert float(unseparated) != pytest.approx(expected, rel=1e-3)
