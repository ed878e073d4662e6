"""Tokenize two kinds of text on workers, pack each into rows, mix them, stop, and resume with another mixture.

Run it with `python tokens.py` wherever feedline and `tokenizers<1` are installed. It downloads GPT-2's tokenizer
from the Hugging Face Hub. The text comes with Python: the manual that `help()` shows, and the standard library's code.
"""

import json
import sysconfig
from collections import Counter
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import feedline as fl

END_OF_TEXT = 50256
ROW_LENGTH = 1024


def load_tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained("openai-community/gpt2")


def make_encoder(tokenizer):
    def encode(text):
        # An array of 16-bit integers comes back from a worker much faster than a list does.
        return np.array(tokenizer.encode_batch_fast([text])[0].ids, np.uint16)

    return encode


def sources():
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return {"manual": list(topics.values()), "code": [path.read_text(encoding="utf-8") for path in modules]}


def training_rows(texts, encode, weights, stop="never"):
    # Weights count items. Packing before mixing makes all items one length, so they are shares of the tokens too.
    rows = {
        name: fl.items(documents).shuffle().map(encode).pack(ROW_LENGTH, end_token=END_OF_TEXT)
        for name, documents in texts.items()
    }
    return fl.mix(rows, weights, stop=stop, tag=True)


def main():
    tokenizer, texts = load_tokenizer(), sources()
    encode = make_encoder(tokenizer)

    def read(count, weights, workers, state=None):
        with fl.Loader(training_rows(texts, encode, weights).batch(8), workers=workers, seed=0) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(state), allow_changes=True)
            rows = [(name, row["tokens"].tolist()) for batch in islice(loader, count) for name, row in batch]
            return rows, json.dumps(loader.state_dict())

    def of_source(source, rows):
        return [tokens for name, tokens in rows if name == source]

    weights = {"manual": 1, "code": 3}
    unbroken, _ = read(60, weights, workers=2)
    print(f"Unbroken: {dict(Counter(name for name, _ in unbroken))} rows of {ROW_LENGTH} tokens.")
    print(f"The first row of the manual starts {tokenizer.decode(of_source('manual', unbroken)[0][:16])!r}.")

    before, state = read(20, weights, workers=2)
    after, _ = read(40, weights, workers=1, state=state)
    assert before + after == unbroken
    print(f"Stopped after {len(before)} rows, and resumed from {len(state):,} bytes on 1 worker: the same rows.")

    changed, _ = read(10, {"manual": 3, "code": 1}, workers=2, state=state)
    for source in texts:
        rows = of_source(source, before + changed)
        assert rows == of_source(source, unbroken)[: len(rows)]
    print(f"Resumed with other weights: {dict(Counter(name for name, _ in changed))}, each source from where it was.")


if __name__ == "__main__":
    main()
