"""Each reader, beside the usual way to read its format and the barest loop that could."""

import csv
import gzip
import io
import json
import random
import tarfile

import feedline as fl
from bench.harness import Bench, dataset, workload
from bench.workloads.workers import decode, tally, write_jpeg_shards

SHARDS = 4


def count(items):
    total = 0
    for _ in items:
        total += 1
    return total


def records(n):
    """Records of about 1 KB, whose text packs about as well as prose does."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(2, 9))) for _ in range(5000)]
    ranks = [1 / rank for rank in range(1, len(words) + 1)]
    texts = [" ".join(rng.choices(words, ranks, k=200))[:920] for _ in range(2000)]
    for number in range(n):
        yield {
            "id": number,
            "url": f"https://example.org/{number}",
            "score": rng.random(),
            "text": texts[number % 2000],
        }


def json_lines(n, name, opener):
    def write(folder):
        with opener(folder / name, "wt") as file:
            file.writelines(json.dumps(record) + "\n" for record in records(n))

    return str(dataset(f"{name}-{n}", write) / name)


def write_tar_shards(folder, n):
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(shard, n, SHARDS):
                for extension, data in (("bin", bytes(1024)), ("cls", b"%d" % (number % 10))):
                    member = tarfile.TarInfo(f"{number:07}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def unchecked_samples(paths):
    for path in paths:
        with open(path, "rb", 1 << 20) as file:
            sample = None
            while (header := file.read(512))[0]:
                key, _, extension = header[:100].rstrip(b"\0").decode().partition(".")
                size = int(header[124:135], 8)
                if sample is None or sample["__key__"] != key:
                    if sample:
                        yield sample
                    sample = {"__key__": key, "__url__": path}
                sample[extension] = file.read(size)
                file.read(-size % 512)
            yield sample


@workload("Tar shards, 1 KB samples")
def tar(bench: Bench) -> None:
    import webdataset as wds

    n = bench.size(8000)
    paths = sorted(map(str, dataset(f"tar-shards-{n}", lambda folder: write_tar_shards(folder, n)).iterdir()))
    race = bench.race(
        {
            "feedline": lambda: count(fl.read_webdataset(paths)),
            "WebDataset": lambda: count(wds.WebDataset(paths, shardshuffle=False)),
            "an unchecked loop": lambda: count(unchecked_samples(paths)),
        },
        unit="samples",
    )
    race.rate("feedline", "WebDataset", at_least=6)
    race.rate("feedline", "an unchecked loop")


def parsed_lines(file):
    import msgspec

    parse, total = msgspec.json.Decoder().decode, 0
    with file:
        for line in file:
            parse(line)
            total += 1
    return total


@workload("JSON Lines, 1 KB records")
def jsonl(bench: Bench) -> None:
    import datasets

    n = bench.size(100_000)
    path = json_lines(n, "records.jsonl", open)
    stream = datasets.load_dataset("json", data_files=path, split="train", streaming=True)
    race = bench.race(
        {
            "feedline": lambda: count(fl.read_jsonl(path)),
            "a bare msgspec loop": lambda: parsed_lines(open(path, "rb", 1 << 20)),  # noqa: SIM115
            "Hugging Face streaming": lambda: count(stream.take(n // 10)),
        },
        unit="records",
        equal_work=False,
    )
    race.rate("feedline", "a bare msgspec loop", at_least=0.85)
    race.rate("feedline", "Hugging Face streaming")


@workload("gzip JSON Lines, 1 KB records")
def gzip_jsonl(bench: Bench) -> None:
    path = json_lines(bench.size(30_000), "records.jsonl.gz", gzip.open)
    race = bench.race(
        {
            "feedline": lambda: count(fl.read_jsonl(path)),
            "a gzip.open loop": lambda: parsed_lines(gzip.open(path)),  # noqa: SIM115
        },
        unit="records",
    )
    race.rate("feedline", "a gzip.open loop", at_least=1.5)


def table_rows(n, text):
    rng = random.Random(0)
    for number in range(n):
        yield {"id": number, "label": rng.randrange(10), "score": rng.random(), "name": f"n{number}", "text": text}


@workload("Parquet rows, 5 columns")
def parquet(bench: Bench) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(folder):
        rows = [row | {"text": f"{row['score']} " * 5} for row in table_rows(n, "")]
        pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=50_000)

    def with_pyarrow():
        return sum(count(batch.to_pylist()) for batch in pq.ParquetFile(path).iter_batches(1024))

    n = bench.size(200_000)
    path = dataset(f"parquet-rows-{n}", write) / "rows.parquet"
    race = bench.race({"feedline": lambda: count(fl.read_parquet(path)), "PyArrow": with_pyarrow}, unit="rows")
    race.rate("feedline", "PyArrow", at_least=0.8)


@workload("CSV rows, 5 columns")
def csv_rows(bench: Bench) -> None:
    n = bench.size(50_000)
    texts = {
        "plain": "a line of plain text with nothing to quote",
        "quoted": 'a line, with a comma and a "word" in quotes',
        "multi-line": "a first line of text,\nand a second one",
    }

    def write(folder):
        for kind, text in texts.items():
            with open(folder / f"{kind}.csv", "w", newline="") as file:
                writer = csv.DictWriter(file, ["id", "label", "score", "name", "text"])
                writer.writeheader()
                writer.writerows(table_rows(n, text))

    def with_dict_reader(path):
        with open(path, newline="") as file:
            return count(csv.DictReader(file))

    for kind in texts:
        path = dataset(f"csv-rows-{n}", write) / f"{kind}.csv"
        ours, theirs = f"feedline ({kind})", f"DictReader ({kind})"
        sides = {ours: lambda p=path: count(fl.read_csv(p)), theirs: lambda p=path: with_dict_reader(p)}
        bench.race(sides, unit="rows").rate(ours, theirs, at_least=1)


def decode_scaled(sample):
    return fl.decode_image(sample["jpg"], size=(224, 224)), int(sample["cls"])


@workload("Shards of 500x375 JPEGs, decode_image to 224, batch 32, 2 workers")
def decode_image(bench: Bench) -> None:
    import webdataset as wds
    from torch.utils.data import DataLoader

    n = bench.size(1536, quick=128)
    folder = dataset(f"jpeg-shards-{n}", lambda folder: write_jpeg_shards(folder, n))
    paths = sorted(map(str, folder.glob("*.tar")))
    shards = wds.WebDataset(paths, shardshuffle=False).map(decode).batched(32)
    peer = DataLoader(shards, batch_size=None, num_workers=2, persistent_workers=True)
    with fl.Loader(fl.read_webdataset(paths).map(decode_scaled).batch(32).collate(), workers=2) as loader:
        sides = {"feedline": lambda: tally(loader), "DataLoader with WebDataset and Pillow": lambda: tally(peer)}
        bench.race(sides, unit="images", rounds=3).rate(*sides, at_least=1.5)
