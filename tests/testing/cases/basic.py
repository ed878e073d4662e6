"""The form of a case, and the cases of the general operations."""

import itertools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import feedline as fl


class Case(NamedTuple):
    build: Callable
    """Called in an empty working folder."""
    expected: list
    view: Callable = list
    """Turns the items into what is compared with `expected`."""
    options: dict[str, Any] = {"lanes": 2}  # noqa: RUF012


def numbers(n=6):
    """A streamed source, which is harder to resume and split than an indexed one."""
    return fl.items(lambda: iter(range(n)))


def write(**texts):
    for name, text in texts.items():
        Path(name).write_text(text)
    return list(texts)


def shards(extension):
    samples = [{"__key__": str(n), "txt": "abcde"[n]} for n in range(5)]
    return fl.write_shards(samples, "{:d}." + extension, max_items=2)


def zipped():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in "xyz":
            archive.writestr(name, name * 2)
    return "a.zip"


def tfrecords():
    from tfrecord.writer import TFRecordWriter

    writer = TFRecordWriter("a.tfrecord")
    for n in range(3):
        writer.write({"n": (n, "int")})
    writer.close()
    return "a.tfrecord"


def cache_block():
    block = numbers(3).on_disk_cache(lambda n: f"{n}.txt").map(lambda n: (n, "x" * n))
    return block.end_caching(same_filepath_fn=True)


async def double(x):
    return 2 * x


def joined(branches):
    first, second = branches
    return first.map(lambda x: -x).mux_longest(second)


def field(name):
    return lambda items: [item[name] for item in items]


def texts(paths):
    return [Path(path).read_text() for path in paths]


def flat(batches):
    return sorted(x for batch in batches for x in batch)


SIX = [0, 1, 2, 3, 4, 5]
DOUBLED = [0, 2, 4, 6, 8, 10]

CASES = {
    "items": Case(lambda: fl.items(range(6)), SIX),
    "files": Case(lambda: write(b="", a="", c="") and fl.files("*"), ["a", "b", "c"]),
    "download": Case(
        lambda: fl.download([Path(name).resolve().as_uri() for name in write(a="1", b="2")], "got"), ["1", "2"], texts
    ),
    "read_lines": Case(lambda: fl.read_lines(write(a="1\n2\n3", b="4\n"), interleave=2), ["1", "4", "2", "3"]),
    "read_jsonl": Case(lambda: fl.read_jsonl(write(a="0\n1\n", b="2\n", c="3\n4\n5")), SIX),
    "read_json": Case(lambda: fl.read_json(write(a="[0, 1, 2, 3]", b="[4, 5]")), SIX),
    "read_csv": Case(lambda: fl.read_csv(write(a='x,y\n1,"a\nb"\n2,c\n3,d\n')), ["a\nb", "c", "d"], field("y")),
    "read_parquet": Case(lambda: fl.read_parquet(shards("parquet")), list("abcde"), field("txt")),
    "read_tfrecord": Case(lambda: fl.read_tfrecord(tfrecords()), [[0], [1], [2]], field("n")),
    "read_webdataset": Case(lambda: fl.read_webdataset(shards("tar")), [b"a", b"b", b"c", b"d", b"e"], field("txt")),
    "read_tar": Case(lambda: fl.read_tar(shards("tar.gz")), [b"a", b"b", b"c", b"d", b"e"], field(1)),
    "read_zip": Case(lambda: fl.read_zip(zipped()), [("a.zip/x", b"xx"), ("a.zip/y", b"yy"), ("a.zip/z", b"zz")]),
    "read_bytes": Case(lambda: fl.read_bytes(write(a="1", b="2")), [("a", b"1"), ("b", b"2")]),
    "decode": Case(lambda: fl.read_webdataset(shards("tar")).decode(), list("abcde"), field("txt")),
    "map": Case(lambda: numbers().map(lambda x: 2 * x), DOUBLED),
    "random_map": Case(
        lambda: numbers().random_map(lambda x, rng: x + rng.random()),
        SIX,
        lambda items: list(map(int, items)),
        {"lanes": 2, "records": lambda x: [int(x)]},
    ),
    "filter": Case(lambda: numbers().filter(lambda x: x % 3), [1, 2, 4, 5]),
    "flatmap": Case(lambda: numbers(4).flatmap(range), [0, 0, 1, 0, 1, 2]),
    "apply": Case(lambda: numbers().apply(itertools.accumulate), [0, 1, 3, 6, 10, 15]),
    "enumerate": Case(lambda: numbers(3).map(str).enumerate(1), [(1, "0"), (2, "1"), (3, "2")]),
    "threadpool_map": Case(lambda: numbers().threadpool_map(lambda x: 2 * x, scheduled_tasks=3), DOUBLED),
    "processpool_map": Case(
        lambda: numbers().processpool_map(lambda x: 2 * x, max_workers=1, start_method="fork"),
        DOUBLED,
        options={"cuts": 2},
    ),
    "async_map": Case(lambda: numbers().async_map(double, scheduled_tasks=3), DOUBLED),
    "prefetch": Case(lambda: numbers().prefetch(2), SIX),
    "shuffle": Case(lambda: numbers().shuffle(buffer_size=3), SIX, sorted),
    "header": Case(lambda: numbers().header(3), [0, 1, 2]),
    "skip": Case(lambda: numbers().skip(3), [3, 4, 5]),
    "cycle": Case(lambda: numbers(3).cycle(2), [0, 1, 2, 0, 1, 2]),
    "sharding_filter": Case(lambda: numbers().sharding_filter(), SIX),
    "batch": Case(lambda: numbers().batch(4), [[0, 1, 2, 3], [4, 5]]),
    "unbatch": Case(lambda: numbers().batch(4).unbatch(), SIX),
    "collate": Case(
        lambda: numbers().batch(4).collate(),
        [[0, 1, 2, 3], [4, 5]],
        lambda batches: [batch.tolist() for batch in batches],
        {"lanes": 2, "records": iter},
    ),
    "groupby": Case(lambda: numbers().groupby(lambda x: x % 3), [[0, 3], [1, 4], [2, 5]]),
    "bucketbatch": Case(lambda: numbers().bucketbatch(2, batch_num=2, sort_key=sorted), SIX, flat),
    "max_token_bucketize": Case(lambda: numbers().max_token_bucketize(7, lambda x: x + 1, buffer_size=4), SIX, flat),
    "pack": Case(
        lambda: fl.items([[1, 2, 3], [4], [5, 6, 7, 8]]).pack(2),
        [[1, 2], [3, 4], [5, 6], [7, 8]],
        lambda rows: [row["tokens"].tolist() for row in rows],
        {"lanes": 2, "records": lambda row: row["tokens"][row["segment_ids"] > 0]},
    ),
    "fork": Case(lambda: joined(numbers(3).fork(2, buffer_size=1)), [0, 0, -1, 1, -2, 2]),
    "demux": Case(lambda: joined(numbers().demux(2, lambda x: int(x > 1))), [0, 2, -1, 3, 4, 5]),
    "unzip": Case(lambda: joined(numbers(3).map(lambda x: (x, x + 10)).unzip(2)), [0, 10, -1, 11, -2, 12]),
    "random_split": Case(
        lambda: fl.Pipe.concat(*fl.items(range(6)).random_split({"a": 1, "b": 1}, seed=0)), SIX, sorted
    ),
    "concat": Case(lambda: numbers(3).concat(fl.items("ab")), [0, 1, 2, "a", "b"]),
    "zip": Case(lambda: numbers().zip(fl.items("abc")), [(0, "a"), (1, "b"), (2, "c")]),
    "zip_longest": Case(lambda: numbers(3).zip_longest(fl.items("a")), [(0, "a"), (1, None), (2, None)]),
    "mux": Case(lambda: numbers().mux(fl.items("ab")), [0, "a", 1, "b"]),
    "mux_longest": Case(lambda: numbers(3).mux_longest(fl.items("a")), [0, "a", 1, 2]),
    "zip_with_iter": Case(lambda: numbers(3).zip_with_iter(fl.items("201"), int), [(0, "0"), (1, "1"), (2, "2")]),
    "mix": Case(
        lambda: fl.mix({"a": numbers(4), "b": fl.items([4, 5])}, weights={"a": 2, "b": 1}, stop="all_exhausted"),
        SIX,
        sorted,
    ),
    "replace_buffer": Case(
        lambda: numbers().shuffle(old := fl.BufferSpec(4)).replace_buffer(old, fl.BufferSpec(1)), SIX
    ),
    "on_disk_cache": Case(cache_block, ["", "x", "xx"], texts),
    "end_caching": Case(cache_block, ["0.txt", "1.txt", "2.txt"]),
    "cached_map": Case(lambda: numbers().cached_map(lambda x: 2 * x, "cache"), DOUBLED),
    "in_memory_cache": Case(lambda: numbers().in_memory_cache(), SIX),
    "pin_memory": Case(lambda: numbers().pin_memory(), SIX),
    "to_device": Case(lambda: numbers().to_device("cpu"), SIX),
    "fullsync": Case(lambda: numbers().fullsync(), SIX, options={}),
}
