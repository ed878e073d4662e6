"""Token files and tables, read in place from a disk or a server, and written."""

import http.server
import json
import multiprocessing
import os
import re
import socket
import struct
import sys
import tempfile
import time
import types
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import feedline as fl
from bench.harness import Bench, dataset, peak_memory, stopwatch, workload
from bench.processes import call_apart, call_beside

LENGTH, ROWS = 2048, 8
PEERS = Path(sys.prefix, "token-formats")


def tokens(windows):
    return np.random.default_rng(0).integers(0, 50_000, (windows, LENGTH), np.uint16)


def token_file(windows):
    return dataset(f"tokens-{windows}", lambda folder: tokens(windows).tofile(folder / "tokens.bin")) / "tokens.bin"


def tally(batches):
    count = checksum = 0
    for batch in batches:
        count, checksum = count + len(batch), checksum + int(batch[:, -1].sum(dtype=np.int64))
    return count, checksum


def shuffled_windows(path, **options):
    return fl.read_tokens(path, dtype="uint16", length=LENGTH, **options).shuffle().batch(ROWS).collate()


def over_memmap(path):
    values = np.memmap(path, np.uint16, "r")
    starts = (np.random.default_rng(0).permutation(len(values) // LENGTH) * LENGTH).tolist()
    for at in range(0, len(starts), ROWS):
        yield np.stack([values[start : start + LENGTH] for start in starts[at : at + ROWS]])


@workload("Shuffled windows of 2,048 tokens, batches of 8, no workers")
def windows(bench: Bench) -> None:
    """One epoch over 256 MB in the page cache, opening the file included."""
    path = token_file(bench.size(65_536, quick=4096))
    sides = {
        "feedline": lambda: tally(fl.Loader(shuffled_windows(path))),
        "np.memmap": lambda: tally(over_memmap(path)),
    }
    bench.race(sides, unit="windows").rate(*sides, at_least=0.7)


def with_grain(path):
    import grain

    rows = np.memmap(path, np.uint16, "r").reshape(-1, LENGTH)
    batches = grain.MapDataset.source(rows).shuffle(0).batch(ROWS)
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def _enter_mosaic():
    """Its `__init__` imports vision and cloud packages that reading a local folder does not use, so it is left out."""
    for name in "streaming", "streaming.base":
        sys.modules.setdefault(name, types.ModuleType(name)).__path__ = [str(PEERS.joinpath(*name.split(".")))]


def write_for_peers(folder, count):
    _enter_mosaic()
    from litdata.streaming.cache import Cache
    from litdata.streaming.item_loader import TokensLoader
    from streaming.base.format import MDSWriter

    cache = Cache(str(folder / "litdata"), chunk_bytes="8MB", item_loader=TokensLoader())
    with MDSWriter(out=str(folder / "mds"), columns={"ids": f"ndarray:uint16:{LENGTH}"}, size_limit="8mb") as writer:
        for number, row in enumerate(tokens(count)):
            cache[number] = row
            writer.write({"ids": row})
    cache.done()
    cache.merge()


def with_litdata(folder):
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    rows = StreamingDataset(str(folder / "litdata"), item_loader=TokensLoader(LENGTH), shuffle=True)
    return StreamingDataLoader(rows, batch_size=ROWS, collate_fn=np.stack)


def with_mosaic(folder):
    _enter_mosaic()
    from streaming.base.dataset import StreamingDataset
    from torch.utils.data import DataLoader

    samples = StreamingDataset(local=str(folder / "mds"), shuffle=True, batch_size=ROWS)
    return DataLoader(samples, batch_size=ROWS, collate_fn=lambda batch: np.stack([row["ids"] for row in batch]))


def with_zephon(folder):
    _enter_mosaic()
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    work = StaticMixtureWorkSource(
        datasets=[Dataset.from_path("tokens", str(folder / "mds"))],
        mixture=MixtureSpec({"tokens": 1.0}),
        chunk_size=1024,
        shuffle_block_size=1024,
        seed=0,
    )
    batches = Pipeline(work).batch(ROWS, drop_last=False).options(runner="inline")
    return (batch.to_training(tokens_field="ids", dtype=np.int32)["input_ids"] for batch in batches)


def _timed_epoch(make, place):
    batches = make(place)
    start = time.perf_counter()
    return tally(batches), time.perf_counter() - start


def with_feedline(path):
    return fl.Loader(shuffled_windows(path))


def with_feedline_on_mds(folder):
    return fl.Loader(
        fl.read_mds(folder / "mds", indexed=True).shuffle().map(lambda row: row["ids"]).batch(ROWS).collate()
    )


@workload("The same windows in Grain, litData, Mosaic and Zephon")
def windows_peers(bench: Bench) -> None:
    """An epoch of 32 MB, each library on its own format and with its own shuffle, in one process with no workers.

    Making the dataset object is not timed. litData has its `TokensLoader` and `StreamingDataLoader`, and Mosaic its
    `batch_size` and a `DataLoader`. Zephon reads Mosaic's shards, and runs with its inline runner.
    """
    count = bench.size(8192, quick=1024)
    path = token_file(count)
    folder = dataset(f"tokens-peers-{count}", lambda folder: call_beside(PEERS, write_for_peers, folder, count))
    sides = {
        "feedline": (with_feedline, path),
        "feedline, MDS": (with_feedline_on_mds, folder),
        "Grain": (with_grain, path),
        "litData": (with_litdata, folder),
        "Mosaic": (with_mosaic, folder),
        "Zephon": (with_zephon, folder),
    }
    expected, rates = tally(over_memmap(path)), {name: [] for name in sides}
    for _ in range(2 if bench.quick else 3):
        for name, side in sides.items():
            work, seconds = call_beside(PEERS, _timed_epoch, *side)
            if work != expected:
                raise ValueError(f"{name} gave {work}, and the file holds {expected}.")
            rates[name].append(count / seconds)
    for name, samples in rates.items():
        bench.value(name, samples[1:], "windows/s")
    for name in list(sides)[2:]:
        ratios = [ours / theirs for ours, theirs in zip(rates["feedline"], rates[name], strict=True)]
        bench.value(f"rate of feedline over {name}", ratios[1:], "x")


SOURCES, FILES, RANKS = 100, 5000, 1024
FILE_TOKENS = 10**13 // FILES


def write_sparse(folder, files):
    """Each `.bin` is 4 GB of holes. Its `.idx` has one sequence, as windows read only the header and the last entry."""
    header = struct.pack("<9sQBQQiqqq", b"MMIDIDX", 1, 8, 1, 2, FILE_TOKENS, 0, 0, 1)
    for number in range(files):
        (source := folder / f"{number % SOURCES:03}").mkdir(exist_ok=True)
        (source / f"{number:04}.idx").write_bytes(header)
        with open(source / f"{number:04}.bin", "wb") as file:
            file.truncate(2 * FILE_TOKENS)


def huge_loader(folder):
    sources = {
        name: fl.read_tokens(folder / name / "*.bin", length=LENGTH).shuffle() for name in sorted(os.listdir(folder))
    }
    weights = {name: 1 + number % 3 for number, name in enumerate(sources)}
    return fl.Loader(fl.mix(sources, weights, stop="never").batch(ROWS).collate(), rank=7, world_size=RANKS)


def first_batch(folder, state):
    start = time.perf_counter()
    with huge_loader(folder) as loader:
        if state is not None:
            loader.load_state_dict(state)
        assert next(iter(loader)).shape == (ROWS, LENGTH)
        return time.perf_counter() - start


def late_state(folder, files):
    with huge_loader(folder) as loader:
        loader.advance(files * FILE_TOKENS * 9 // (10 * LENGTH * ROWS * RANKS))
        return loader.state_dict()


@workload("10 trillion tokens in 5,000 sparse files and 100 sources, as one rank of 1,024")
def ten_trillion(bench: Bench) -> None:
    """From before the files are listed to the first batch, in a new process that has imported feedline and NumPy.

    The state at 90% comes from `advance`. No index or cache is built.
    """
    files = bench.size(FILES, quick=SOURCES)
    folder = dataset(f"sparse-tokens-{files}", lambda folder: write_sparse(folder, files))
    start, late = time.perf_counter(), json.loads(json.dumps(late_state(folder, files)))
    bench.value("advance to 90%", time.perf_counter() - start, "s")
    for name, state in ("first batch", None), ("resume at 90%", late):
        bench.value(name, [call_apart(first_batch, folder, state) for _ in range(3)], "s", at_most=2)
        bench.value(f"{name}, peak memory", peak_memory(first_batch, folder, state) / 1e6, "MB", at_most=300)


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves ranges on kept connections, after a delay, and counts the bytes of their bodies."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        time.sleep(self.server.delay)
        with open(self.server.folder / self.path[1:], "rb") as file, suppress(ConnectionError):
            size = os.fstat(file.fileno()).st_size
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
            start, stop = int(asked[1]), min(size, int(asked[2] or size) + 1)
            self.send_response_only(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", stop - start)
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
            self.send_header("ETag", f'"{size}"')
            self.end_headers()
            if self.command == "GET":
                with self.server.sent.get_lock():
                    self.server.sent.value += stop - start
                self.wfile.write(os.pread(file.fileno(), stop - start, start))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def serve(folder, delay, sent, ports):
    http.server.ThreadingHTTPServer.request_queue_size = socket.SOMAXCONN
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.delay, server.sent = folder, delay, sent
        ports.put(server.server_port)
        server.serve_forever()


@contextmanager
def serving(folder, delay):
    """Give the server's URL, and its count of bytes."""
    context = multiprocessing.get_context("spawn")
    sent, ports = context.Value("q"), context.Queue()
    process = context.Process(target=serve, args=(folder, delay, sent, ports), daemon=True)
    process.start()
    try:
        yield f"http://127.0.0.1:{ports.get(timeout=60)}", sent
    finally:
        process.kill()
        process.join()


@workload("Shuffled windows over HTTP, 30 ms before each reply")
def windows_over_http(bench: Bench) -> None:
    """An epoch with the default of 32 requests at a time, which allows 32 windows in 30 ms.

    The bytes include those that building the pipe fetches. The time does not.
    """
    count, delay, concurrency = bench.size(4096, quick=1024), 0.03, 32
    path = token_file(count)
    with serving(path.parent, delay) as (url, sent):

        def epoch():
            sent.value = 0
            with fl.Loader(shuffled_windows(f"{url}/{path.name}")) as loader, stopwatch():
                work = tally(loader)
            if work != tally(over_memmap(path)):
                raise ValueError("The windows differ from the file's.")
            return work

        rates = bench.race({"feedline": epoch}, unit="windows", rounds=3, warm_up=False).rates["feedline"]
        bench.value("share of the limit", [rate * delay / concurrency for rate in rates], "x", at_least=0.8)
        bench.value("bytes fetched over bytes needed", sent.value / path.stat().st_size, "x", at_most=1.1)


PARQUET_FILES, GROUPS = 10, 8


def write_parquet(folder, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    for number in range(PARQUET_FILES):
        ids = range(number * GROUPS * rows, (number + 1) * GROUPS * rows)
        table = pa.table({"id": ids, "text": [rng.bytes(500).hex() for _ in ids]})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=rows)


@workload("Parquet over HTTP, shuffled by blocks, with a cache of a tenth of the data")
def parquet_by_blocks(bench: Bench) -> None:
    """80 row groups of 1 MB in 10 files. A window of 8 is held in memory, and `cache_dir` may hold as much.

    All bytes count, from building the pipe to the end of an epoch, on one lane and on four with windows of 2.
    """
    rows = bench.size(1000)
    folder = dataset(f"row-groups-{rows}", lambda folder: write_parquet(folder, rows))
    size, count = sum(path.stat().st_size for path in folder.iterdir()), PARQUET_FILES * GROUPS * rows
    with serving(folder, 0.03) as (url, sent):
        for lanes in 1, 4:
            sent.value, start = 0, time.perf_counter()
            with tempfile.TemporaryDirectory() as cache:
                urls = f"{url}/{{0..{PARQUET_FILES - 1}}}.parquet"
                pipe = fl.read_parquet(urls, indexed=True, cache_dir=cache, cache_bytes=size // 10)
                with fl.Loader(pipe.shuffle(blocks=8 // lanes), lanes=lanes) as loader:
                    if sorted(row["id"] for row in loader) != list(range(count)):
                        raise ValueError("The epoch did not give each row once.")
            bench.value(f"lanes={lanes}", count / (time.perf_counter() - start), "rows/s")
            bench.value(f"lanes={lanes}, bytes fetched over the data", sent.value / size, "x", at_most=1.2)


@workload("Tokenizing to .bin files on 2 workers")
def tokenizing_to_files(bench: Bench) -> None:
    """The job of `mixing:tokenize`, written in shards of 4 MB that are synced to disk, with `resume=True`."""
    from bench.workloads.mixing import count_in_batches, load_job
    from examples import tokens as example

    pieces = example.in_pieces(text for texts in example.sources().values() for text in texts)
    pieces = pieces[: bench.size(len(pieces))]
    loader = fl.Loader(fl.items(pieces).tokenize(example.TOKENIZER), workers=2, lanes=2, uneven="keep")

    def to_files():
        with tempfile.TemporaryDirectory() as folder, stopwatch():
            paths = fl.write_shards(loader, f"{folder}/{{}}.bin", max_bytes=4_000_000, resume=True, progress=False)
            return sum(map(os.path.getsize, paths)) // 2

    with loader, multiprocessing.get_context("spawn").Pool(1, load_job, [2]) as pool:
        sides = {"feedline": to_files, "batch call": lambda: pool.apply(count_in_batches, [len(pieces)])}
        bench.race(sides, unit="tokens").rate(*sides, at_least=0.9)
