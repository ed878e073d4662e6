"""A whole text pipeline: JSON Lines, a shuffle buffer, a cheap tokenizer, packing and collating."""

import json
import logging
import os
import random
import string

import numpy as np

import feedline as fl
from bench.harness import Bench, dataset, workload

RECORDS, BUFFER, ROW, ROWS = 200_000, 10_000, 2048, 8
FILES = 10


def corpus(count=RECORDS):
    """The paths of ten files, with `count` records of 1 KB in all."""

    def write(folder):
        rng = random.Random(0)
        letters = "".join(rng.choices(string.ascii_lowercase + "     ", k=1 << 16))
        for part in range(FILES):
            with open(folder / f"{part}.jsonl", "w") as file:
                for n in range(part * count // FILES, (part + 1) * count // FILES):
                    start = rng.randrange(len(letters) - 1000)
                    record = {"id": n, "length": rng.randint(256, 955), "text": letters[start : start + 955]}
                    file.write(json.dumps(record) + "\n")

    return sorted(map(str, dataset(f"text-{count}", write).glob("*.jsonl")))


def encode(record):
    """Stands for a tokenizer that costs next to nothing, so that the loader's own cost shows."""
    return np.frombuffer(record["text"][: record["length"]].encode(), np.uint8).astype(np.int32)


def pipeline(paths, buffer=BUFFER, rows=ROWS):
    return fl.read_jsonl(paths).shuffle(buffer_size=buffer).map(encode).pack(ROW).batch(rows).collate()


def tally(batches):
    """The number of tokens. No token is 0, and padding is."""
    return sum(int(np.count_nonzero(batch["tokens"])) for batch in batches)


def _shuffled_by_hand(paths, size):
    import msgspec

    parse, draw, buffer = msgspec.json.Decoder().decode, random.Random(0).random, []
    for path in paths:
        with open(path, "rb") as file:
            for line in file:
                if len(buffer) < size:
                    buffer.append(parse(line))
                else:
                    at = int(draw() * size)
                    yield buffer[at]
                    buffer[at] = parse(line)
    random.Random(0).shuffle(buffer)
    yield from buffer


def by_hand(paths, buffer=BUFFER, rows=ROWS):
    """The same three arrays from a loop with feedline's JSON parser, no checks and no way to resume."""
    counting = np.arange(ROW, dtype=np.int32)

    def empty():
        return [np.zeros((rows, ROW), np.int32) for _ in range(3)]

    tokens, ids, positions = empty()
    row = column = segment = 0
    for record in _shuffled_by_hand(paths, buffer):
        rest = encode(record)
        while left := len(rest):
            taken = min(left, ROW - column)
            span = row, slice(column, column + taken)
            segment += 1
            tokens[span], ids[span], positions[span] = rest[:taken], segment, counting[:taken]
            rest, column = rest[taken:], column + taken
            if column == ROW:
                row, column, segment = row + 1, 0, 0
                if row == rows:
                    yield {"tokens": tokens, "segment_ids": ids, "positions": positions}
                    (tokens, ids, positions), row = empty(), 0
    if used := row + bool(column):
        yield {"tokens": tokens[:used], "segment_ids": ids[:used], "positions": positions[:used]}


def with_grain(paths, buffer=BUFFER):
    """Grain has no reader of JSON Lines, so its source is an `IterDataset` over the same parser."""
    import grain
    import msgspec

    def lines():
        parse = msgspec.json.Decoder().decode
        for path in paths:
            with open(path, "rb") as file:
                yield from map(parse, file)

    class Iterator(grain.DatasetIterator):
        def __init__(self):
            super().__init__()
            self.records = lines()

        def __next__(self):
            return next(self.records)

        def get_state(self):
            return {}

        def set_state(self, state):
            raise NotImplementedError

    class Lines(grain.IterDataset):
        def __iter__(self):
            return Iterator()

    shuffled = grain.experimental.WindowShuffleIterDataset(Lines(), window_size=buffer, seed=0)
    encoded = shuffled.map(lambda record: {"tokens": encode(record)})
    return grain.experimental.ConcatThenSplitIterDataset(encoded, length_struct={"tokens": ROW}).batch(ROWS)


def _encode_payload(record):
    return {"tokens": encode(record)}


def with_zephon(paths, buffer=BUFFER, **options):
    """Zephon shuffles pointers to records, in blocks of the buffer's length. `options` go to `Pipeline.options`."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    work = StaticMixtureWorkSource(
        datasets=[Dataset.from_path("text", os.path.dirname(paths[0]))],
        mixture=MixtureSpec({"text": 1.0}),
        chunk_size=buffer,
        shuffle_block_size=buffer,
        seed=0,
    )
    packed = Pipeline(work).map_transform(_encode_payload).pack_flat(ROW, algorithm="wrap", tokens_field="tokens")
    for batch in packed.batch(ROWS, drop_last=False).options(**options):
        yield {"tokens": batch.to_training(tokens_field="tokens", dtype=np.int32)["input_ids"]}


@workload("JSON Lines, shuffle, encode, pack(2048), batch(8), collate")
def packed(bench: Bench) -> None:
    """200,000 records of 1 KB with no workers, beside a hand-written loop that fills each batch in place."""
    paths, buffer = corpus(bench.size(RECORDS)), bench.size(BUFFER)
    for loop in fl.Loader(pipeline(paths, buffer)), by_hand(paths, buffer):
        next(iter(loop))  # For the imports.
    sides = {
        "feedline": lambda: tally(fl.Loader(pipeline(paths, buffer))),
        "by hand": lambda: tally(by_hand(paths, buffer)),
    }
    bench.race(sides, unit="tokens", rounds=3, warm_up=False).rate("feedline", "by hand", at_least=0.8)


@workload("The same text pipeline in Zephon and Grain")
def packed_peers(bench: Bench) -> None:
    """A twentieth of the records and a tenth of the buffer, all in one process.

    Zephon runs with its default threads and with its inline runner. It drops a last row that is not full, so the sides
    are only checked to give the same tokens within 1%.
    """
    paths, buffer = corpus(bench.size(RECORDS // 20)), bench.size(BUFFER // 10)
    expected = tally(by_hand(paths, buffer))
    logging.getLogger("zephon").setLevel(logging.ERROR)

    def checked(batches):
        if not 0.99 * expected <= (found := tally(batches)) <= expected:
            raise ValueError(f"A side gave {found:,} tokens, and there are {expected:,}.")
        return found

    sides = {
        "by hand": lambda: checked(by_hand(paths, buffer)),
        "feedline": lambda: checked(fl.Loader(pipeline(paths, buffer))),
        "Grain": lambda: checked(with_grain(paths, buffer)),
        "Zephon": lambda: checked(with_zephon(paths, buffer)),
        "Zephon, inline": lambda: checked(with_zephon(paths, buffer, runner="inline")),
    }
    race = bench.race(sides, unit="tokens", rounds=2, equal_work=False)
    for side in list(sides)[1:]:
        race.rate(side, "by hand")
