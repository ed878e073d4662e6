"""Zephon and Grain on the GPT-2 workload of `mixing`: shuffle, tokenize, mix, pack and batch, on two cores."""

import logging
import os
from contextlib import closing
from functools import cache, partial
from itertools import islice

import numpy as np

import feedline as fl
from bench.harness import Bench, stopwatch, workload
from examples.tokens import END_OF_TEXT, ROW_LENGTH, TOKENIZER, sources

ROWS = 8


def with_feedline(texts):
    weights = {name: sum(map(len, documents)) for name, documents in texts.items()}
    tokenized = {name: fl.items(documents).shuffle().tokenize(TOKENIZER) for name, documents in texts.items()}
    rows = fl.mix(tokenized, weights, by=len, stop="never").pack(ROW_LENGTH, end_token=END_OF_TEXT)
    with fl.Loader(rows.batch(ROWS).collate(), workers=2) as loader:
        yield from (batch["tokens"] for batch in loader)


@cache
def _tokenizer():
    from tokenizers import Tokenizer

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return Tokenizer.from_pretrained(TOKENIZER)


def _encode(text):
    return {"tokens": np.array([*_tokenizer().encode_batch_fast([text])[0].ids, END_OF_TEXT], np.int32)}


def with_grain(texts):
    import grain

    shuffled = [grain.MapDataset.source(documents).shuffle(0).repeat() for documents in texts.values()]
    mixed = grain.MapDataset.mix(shuffled, list(map(len, texts.values()))).map(_encode)
    documents = mixed.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    rows = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"tokens": ROW_LENGTH})
    with closing(iter(rows.batch(ROWS).mp_prefetch(grain.MultiprocessingOptions(num_workers=2)))) as batches:
        yield from (batch["tokens"] for batch in batches)


def with_zephon(texts):
    """Two threads had the best median in a sweep over 2, 4 and 8. The inline and process runners were slower."""
    from zephon import Pipeline
    from zephon.io import Dataset, InMemoryShard
    from zephon.work import StaticMixtureWorkSource

    shards = {name: InMemoryShard([{"text": text} for text in documents]) for name, documents in texts.items()}
    work = StaticMixtureWorkSource(
        datasets=[Dataset.from_dict(name, {0: shard}) for name, shard in shards.items()],
        mixture={name: len(shard) for name, shard in shards.items()},
        chunk_size=sum(map(len, shards.values())),
        shuffle_within_shard=True,
        exhausted_policy="repeat",
    )
    tokenized = Pipeline(work).tokenize(
        tokenizer_id=TOKENIZER, field="text", add_attention_mask=False, special_tokens="eos", parallelism=2
    )
    rows = tokenized.pack_flat(ROW_LENGTH, algorithm="wrap", tokens_field="input_ids")
    with closing(iter(rows.batch(ROWS).options(runner="threads", shutdown_mode="hard"))) as batches:
        yield from (batch.to_training(dtype=np.int32)["input_ids"] for batch in batches)


@workload("GPT-2 tokenizer on 2 workers, mix and pack, beside Zephon and Grain")
def tokenizing(bench: Bench) -> None:
    """The text repeats without end. Each side starts anew in each round, and is timed once it has given 250 batches.

    feedline mixes by tokens. The peers mix by documents, in proportion to the sources' lengths.
    """
    texts, untimed, timed = sources(), bench.size(250), bench.size(750)
    logging.getLogger("zephon").setLevel(logging.ERROR)
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # It warns of each text that is longer than a row.

    def read(open_batches):
        with closing(open_batches(texts)) as batches:
            for batch in islice(batches, untimed):
                if batch.shape != (ROWS, ROW_LENGTH):
                    raise ValueError(f"A side gave a batch of shape {batch.shape}.")
            with stopwatch():
                return sum(batch.size for batch in islice(batches, timed))

    pipelines = {"feedline": with_feedline, "Grain": with_grain, "Zephon": with_zephon}
    sides = {name: partial(read, pipeline) for name, pipeline in pipelines.items()}
    race = bench.race(sides, unit="tokens", rounds=3, warm_up=False)
    for side in list(sides)[1:]:
        race.rate("feedline", side)
