"""A whole job: tokenized text and token files, mixed by size on a schedule, packed, and changed again and again.

Each word of each document is a token of its own, so the batches say which documents came. Both sources go round for
ever, so a document that was lost or repeated shows as a pass that is not whole.
"""

import json
import random
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import feedline as fl
from tests.run.lanes.test_order import merged

pytestmark = pytest.mark.filterwarnings("ignore:A world size of")

FILES, PER_FILE, END = 6, 30, 50256


def words(n):
    return [f"{n}-{k}" for k in range(1 + n * 7 % 11)]


def tokenizer(splits_words):
    vocabulary = ["?", *(word for n in range(FILES * PER_FILE) for word in words(n))]
    made = Tokenizer(models.WordLevel({word: id for id, word in enumerate(vocabulary)}, "?"))
    made.pre_tokenizer = pre_tokenizers.Whitespace() if splits_words else pre_tokenizers.WhitespaceSplit()
    return made


TOKENIZERS = [tokenizer(False), tokenizer(True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for file in range(FILES):
        numbers = range(file * PER_FILE, (file + 1) * PER_FILE)
        (folder / f"{file}.jsonl").write_text("".join(json.dumps({"text": " ".join(words(n))}) + "\n" for n in numbers))
        np.array([token for n in numbers for token in [20000 + n] * (n % 9) + [1]], "uint16").tofile(
            folder / f"{file}.bin"
        )
    return folder


@dataclass(frozen=True)
class Job:
    files: int = 3
    buffer: int = 10000
    tokenizer: int = 0
    weight: int = 9
    row: int = 24
    batch: int = 2

    def pipe(self, folder):
        text, tokens = ([folder / f"{file}.{ending}" for file in range(self.files)] for ending in ("jsonl", "bin"))
        web = fl.read_jsonl(fl.files(text).shuffle()).shuffle(self.buffer)
        sources = {
            "web": web.tokenize(TOKENIZERS[self.tokenizer], field="text"),
            "code": fl.read_tokens(tokens, dtype="uint16", end_token=1).shuffle(),
        }
        weights = fl.schedule({0: {"web": self.weight, "code": 1}, 10**3: {"web": 1, "code": 1}}, ramp=True)
        rows = fl.mix(sources, weights, by=len, stop="never").pack(self.row, end_token=END)
        return rows.batch(self.batch).collate().map(fl.causal_lm)

    def tokens(self, origin):
        record = origin.read()
        return [*(record if origin.source == "code" else TOKENIZERS[self.tokenizer].encode(record["text"]).ids), END]


def train(job, loaders, steps, finished):
    """Check each batch against its origins, and note the documents whose last token has come."""
    runs = [iter(loader) for loader in loaders]
    for _ in range(steps):
        for loader, run in zip(loaders, runs, strict=True):
            batch, expected = next(run), []
            for origin in loader.origins():
                tokens = job.tokens(origin)
                expected += tokens[origin.tokens.start : origin.tokens.stop]
                if origin.tokens.stop == len(tokens):
                    finished[origin.source].append((origin.path, origin.index))
            assert batch["input_ids"].ravel().tolist() == expected


@pytest.mark.parametrize(("seed", "workers"), [(0, 0), (2, 0), pytest.param(3, 1, marks=pytest.mark.slow)])
def test_the_first_pass_stays_whole_through_changes_on_other_ranks(seed, workers, folder):
    rng, job, state, finished = random.Random(seed), Job(), None, defaultdict(list)
    changes = [{"files": 4, "row": 16}, {"buffer": 7, "batch": 1}, {"files": 5, "weight": 2}]
    # On workers a fast loop has no mark after each batch, so another tokenizer would repeat some rows.
    changes += [] if workers else [{"tokenizer": 1}]
    for change in [{}, *changes]:
        job, size = replace(job, **change), rng.randint(1, 3 - workers)
        loaders = [fl.Loader(job.pipe(folder), workers, rank=rank, world_size=size, lanes=1) for rank in range(size)]
        for loader in loaders if state else ():
            loader.load_state_dict(state, allow_changes=True)
        train(job, loaders, 1 if change else 2, finished)
        state = merged(loaders)
        for loader in loaders:
            loader.close()

    assert [what for change in state["changes"] for what in change["repeats"] if "cut by" not in what] == []
    loader = fl.Loader(job.pipe(folder))
    loader.load_state_dict(state)
    while min(len(finished["web"]), len(finished["code"])) < job.files * PER_FILE:
        train(job, [loader], 50, finished)
        loader.load_state_dict(loader.state_dict())
    for name in "web", "code":
        assert len(set(finished[name][: job.files * PER_FILE])) == job.files * PER_FILE
