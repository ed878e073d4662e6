"""Tokenize two kinds of text on workers, mix them by tokens, pack them, stop, and resume with another mixture.

Run it with `python tokens.py` wherever `feedline[text]` is installed. It downloads GPT-2's tokenizer from the Hugging
Face Hub. The text comes with Python: the manual that `help()` shows, and the standard library's code.
"""

import json
import sysconfig
import tempfile
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import feedline as fl

TOKENIZER = "openai-community/gpt2"
END_OF_TEXT = 50256
ROW_LENGTH = 1024


def sources():
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return {"manual": list(topics.values()), "code": [path.read_text(encoding="utf-8") for path in modules]}


def in_pieces(texts, lines=40):
    """A mix stays within one document of its weights, and some of these texts are longer than this whole run."""
    split = (text.splitlines(keepends=True) for text in texts)
    return ["".join(text[at : at + lines]) for text in split for at in range(0, len(text), lines)]


def write_corpus(folder):
    """Write each source as JSON Lines, and return the pipes that read them."""
    for name, texts in sources().items():
        fl.write_shards([{"text": text} for text in in_pieces(texts)], f"{folder}/{name}-{{:d}}.jsonl", max_items=100)
    return {name: fl.read_jsonl(fl.files(f"{folder}/{name}-*.jsonl").shuffle()).shuffle(200) for name in sources()}


def training_rows(records, weights):
    documents = {name: pipe.tokenize(TOKENIZER, field="text") for name, pipe in records.items()}
    return fl.mix(documents, weights, by=len, stop="never").pack(ROW_LENGTH, end_token=END_OF_TEXT)


def main(folder):
    records = write_corpus(folder)

    def read(count, weights, workers, state=None):
        pipe = training_rows(records, weights).batch(8).collate().map(fl.causal_lm)
        # With as many lanes as workers, each worker does all the work of a lane, and sends only finished batches.
        with fl.Loader(pipe, workers=workers, seed=0, lanes=2) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(state), allow_changes=True)
            batches = [batch["input_ids"].tolist() for batch in islice(loader, count)]
            return batches, json.dumps(loader.state_dict()), loader.stats()["sources"]

    def report(title, now, before=None):
        tokens = {name: now[name]["size"] - (before[name]["size"] if before else 0) for name in now}
        shares = (f"{name} {size / sum(tokens.values()):.1%}" for name, size in tokens.items())
        print(f"{title}: {sum(tokens.values()):,} tokens, {', '.join(shares)}.")

    weights = {"manual": 1, "code": 3}
    unbroken, _, counts = read(120, weights, workers=2)
    report("Unbroken", counts)
    print(f"That was {counts['manual']['passes']:.2f} passes over the manual.")

    before, state, counts = read(20, weights, workers=2)
    after, _, _ = read(100, weights, workers=1, state=state)
    assert before + after == unbroken
    print(f"Stopped after {len(before)} batches, and resumed from {len(state):,} bytes on 1 worker: the same batches.")

    _, _, later = read(20, {"manual": 3, "code": 1}, workers=2, state=state)
    report("Resumed with other weights", later, counts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
