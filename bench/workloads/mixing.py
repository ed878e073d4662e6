"""Mixing and tokenizing: documents mixed by tokens, many sources, and a real tokenizer."""

import multiprocessing
import os
from itertools import islice

import feedline as fl
from bench.harness import Bench, dataset, stopwatch, workload

WEIGHTS = {"web": 6, "code": 3, "books": 1}
ROW, BATCH, END = 2048, 8, 50256


def write_documents(folder, count):
    import numpy as np

    rng = np.random.default_rng(0)
    for name in WEIGHTS:
        documents = (rng.integers(END, size=size, dtype=np.uint16) for size in rng.integers(100, 1100, count))
        (shard,) = fl.write_shards(documents, str(folder / f"{name}-{{:d}}.bin"), max_items=count)
        assert os.path.basename(shard) == f"{name}-0.bin"


def shuffled_documents(path, rng):
    """Reads the Megatron index as its own loader does: lengths and offsets after a header of 34 bytes."""
    import numpy as np

    index = path.with_suffix(".idx").read_bytes()
    count = int.from_bytes(index[18:26], "little")
    lengths, offsets = np.frombuffer(index, "<i4", count, 34), np.frombuffer(index, "<i8", count, 34 + 4 * count) // 2
    tokens = np.memmap(path, np.uint16, "r")
    while True:
        order = rng.permutation(count)
        for start, length in zip(offsets[order].tolist(), lengths[order].tolist(), strict=True):
            yield tokens[start : start + length]


def mixed_and_packed_by_hand(folder):
    import numpy as np

    rng, counting, end = np.random.default_rng(0), np.arange(ROW, dtype=np.int32), np.array([END], np.uint16)
    sources = [shuffled_documents(folder / f"{name}-0.bin", rng) for name in WEIGHTS]
    weights, given, rest = list(WEIGHTS.values()), [0.0] * len(WEIGHTS), ()
    while True:
        tokens = np.empty((BATCH, ROW), np.uint16)
        segments, positions = np.empty((2, BATCH, ROW), np.int32)
        for row in range(BATCH):
            at = segment = 0
            while at < ROW:
                if not len(rest):
                    source = given.index(min(given))
                    document = next(sources[source])
                    given[source] += len(document) / weights[source]
                    rest = np.concatenate((document, end))
                taken, segment = min(len(rest), ROW - at), segment + 1
                span = row, slice(at, at + taken)
                tokens[span], segments[span], positions[span] = rest[:taken], segment, counting[:taken]
                rest, at = rest[taken:], at + taken
        yield {"tokens": tokens, "segment_ids": segments, "positions": positions}


@workload("Shuffled documents, mixed by tokens and packed")
def documents(bench: Bench) -> None:
    """Three Megatron files of documents of 100 to 1,100 tokens, into batches of 8 rows of 2,048, with no workers.

    The loop slices `np.memmap`s, takes the source that is furthest behind, and makes the same three arrays.
    """
    count, batches = bench.size(20_000), bench.size(1500)
    folder = dataset(f"mixed-documents-{count}", lambda folder: write_documents(folder, count))
    sources = {name: fl.read_tokens(folder / f"{name}-0.bin").shuffle() for name in WEIGHTS}
    pipe = fl.mix(sources, WEIGHTS, by=len, stop="never").pack(ROW, end_token=END).batch(BATCH).collate()

    def tokens_in(stream):
        return sum(batch["tokens"].size for batch in islice(stream, batches))

    sides = {"feedline": lambda: tokens_in(pipe), "by hand": lambda: tokens_in(mixed_and_packed_by_hand(folder))}
    bench.race(sides, unit="tokens").rate(*sides, at_least=0.7)


@workload("Time for a record of a mix of 1,000 sources and of 10")
def many_sources(bench: Bench) -> None:
    """Shuffled, endless sources with unequal weights, at random and by size.

    Each side builds the pipe, compiles it, reads 500,000 records with the usual marks, and saves one state.
    """
    records, data = bench.size(500_000, quick=5000), ["x" * (1 + n % 50) for n in range(100_000)]

    def read(count, by):
        weights = {f"source {n}": 1 + n % 7 for n in range(count)}
        loader = fl.Loader(fl.mix({name: fl.items(data).shuffle() for name in weights}, weights, by=by, stop="never"))
        done = sum(1 for _ in islice(loader, records))
        return done if loader.state_dict()["position"]["count"] == done else 0

    for title, by in (("at random", None), ("by size", len)):
        counts = (bench.size(1000), 10)
        sides = {f"{count:,} {title}": lambda count=count, by=by: read(count, by) for count in counts}
        bench.race(sides, rounds=3, warm_up=False).time(*sides, at_most=3)


_job = {}


def load_job(threads):
    from tokenizers import Tokenizer

    from examples import tokens

    os.environ.update(TOKENIZERS_PARALLELISM=str(threads > 1).lower(), RAYON_NUM_THREADS=str(threads))
    _job["encode"] = Tokenizer.from_pretrained(tokens.TOKENIZER).encode_batch_fast
    _job["texts"] = [text for texts in tokens.sources().values() for text in texts]
    _job["pieces"] = tokens.in_pieces(_job["texts"])


def count_tokens(index):
    return len(_job["encode"]([_job["texts"][index]])[0].ids) + 1


def count_in_batches(count):
    pieces = _job["pieces"][:count]
    return sum(len(each.ids) for at in range(0, count, 1000) for each in _job["encode"](pieces[at : at + 1000]))


@workload("GPT-2 tokenizer on 2 workers, mix and pack")
def tokenizing(bench: Bench) -> None:
    """Python's manual and standard library, whole files, once.

    The limit is two processes that hold the text, send back only counts, and take the longest first, to end together.
    """
    from examples import tokens

    texts = tokens.sources()
    sizes = [len(text) for documents in texts.values() for text in documents]
    weights = {name: sum(map(len, documents)) for name, documents in texts.items()}
    tokenized = {name: fl.items(documents).shuffle().tokenize(tokens.TOKENIZER) for name, documents in texts.items()}
    rows = fl.mix(tokenized, weights, by=len).pack(tokens.ROW_LENGTH, end_token=tokens.END_OF_TEXT)

    def with_feedline():
        with stopwatch():
            batches = list(loader)
        return sum(int((row["segment_ids"] > 0).sum()) for batch in batches for row in batch)

    longest_first = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    spawn = multiprocessing.get_context("spawn")
    with fl.Loader(rows.batch(8), workers=2) as loader, spawn.Pool(2, load_job, [1]) as pool:
        sides = {
            "feedline": with_feedline,
            "tokenizer alone": lambda: sum(pool.imap_unordered(count_tokens, longest_first, chunksize=2)),
        }
        bench.race(sides, unit="tokens").rate(*sides, at_least=0.95)


@workload("tokenize on 2 workers")
def tokenize(bench: Bench) -> None:
    """The same text in pieces of 40 lines, on 2 lanes, against batch calls of 1,000 pieces on 2 threads."""
    from examples import tokens

    pieces = tokens.in_pieces(text for texts in tokens.sources().values() for text in texts)
    pieces = pieces[: bench.size(len(pieces))]
    loader = fl.Loader(fl.items(pieces).tokenize(tokens.TOKENIZER), workers=2, lanes=2, uneven="keep")
    with loader, multiprocessing.get_context("spawn").Pool(1, load_job, [2]) as pool:
        sides = {
            "feedline": lambda: sum(map(len, loader)),
            "batch call": lambda: pool.apply(count_in_batches, [len(pieces)]),
        }
        bench.race(sides, unit="tokens").rate(*sides, at_least=0.9)
