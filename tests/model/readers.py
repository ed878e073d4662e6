"""The numbers up to `n` from files of each format, streamed or by index, for the random plans to start from."""

import json
import struct
from operator import itemgetter

import feedline as fl
from tests.io.sample_files import csv_bytes, parquet_bytes, tar_bytes, tfrecord_bytes


def _arrow(numbers):
    import pyarrow

    table, sink = pyarrow.table({"n": pyarrow.array(numbers, pyarrow.int64())}), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, 4)
    return sink.getvalue().to_pybytes()


def _mds(numbers):
    header = json.dumps({"column_names": ["n"], "column_encodings": ["uint8"], "column_sizes": [1]}).encode()
    first, count = 8 + 4 * len(numbers) + len(header), len(numbers)
    return struct.pack(f"<{count + 2}I", count, *range(first, first + count + 1)) + header + bytes(numbers)


def _samples_with_damage(numbers):
    """After every fourth sample comes one that has a member twice."""
    members = ([(f"{n}.n", b"%d" % n)] + [(f"{n}x.n", b"")] * 2 * (n % 4 == 1) for n in numbers)
    return tar_bytes(member for sample in members for member in sample)


_CONTENT = {
    "arrow": _arrow,
    "mds": _mds,
    "parquet": lambda numbers: parquet_bytes([{"n": n} for n in numbers], row_group_size=4),
    "tfrecord": lambda numbers: tfrecord_bytes(b"%d" % n for n in numbers),
    "tar": _samples_with_damage,
    "csv": lambda numbers: csv_bytes([["n"], *([n] for n in numbers)]),
    "bin": bytes,
}


def _source(extension, read, number=itemgetter("n")):
    def source(n, folder):
        paths = [folder / f"{n}-{part}.{extension}" for part in range(3)]
        for path, part in zip(paths, (range(n // 2), range(n // 2, n * 2 // 3), range(n * 2 // 3, n)), strict=True):
            if not path.exists():
                path.write_bytes(_CONTENT[extension](list(part)))
        return read(paths).map(lambda record: int(number(record)))

    return source


READERS = {
    "arrow": _source("arrow", lambda paths: fl.read_arrow(paths, interleave=2)),
    "indexed arrow": _source("arrow", lambda paths: fl.read_arrow(paths, indexed=True)),
    "mds": _source("mds", lambda paths: fl.read_mds(fl.files(paths).shuffle())),
    "indexed mds": _source("mds", lambda paths: fl.read_mds(paths, indexed=True)),
    "parquet by blocks": _source("parquet", lambda paths: fl.read_parquet(paths, indexed=True).shuffle(blocks=2)),
    "indexed tfrecord": _source("tfrecord", lambda paths: fl.read_tfrecord(paths, raw=True, indexed=True), int),
    "damaged tar": _source("tar", lambda paths: fl.read_webdataset(fl.files(paths).shuffle(), on_error="skip")),
    "csv": _source("csv", fl.read_csv),
    "tokens": _source("bin", lambda paths: fl.read_tokens(paths, dtype="uint8", length=1), itemgetter(0)),
}
