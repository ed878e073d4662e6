"""Files of every format, written by libraries other than feedline, and ways to read them back."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import sys
import tarfile
import zipfile
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import feedline as fl

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSORS = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress, "zstd": zstd.compress}


def tar_bytes(members, format=tarfile.USTAR_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def zip_bytes(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return file.getvalue()


def tfrecord_bytes(records):
    from tfrecord import TFRecordWriter

    framed = ((struct.pack("<Q", len(record)), record) for record in records)
    return b"".join(part + TFRecordWriter.masked_crc(part) for parts in framed for part in parts)


def parquet_bytes(rows, **options):
    import pyarrow
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def csv_bytes(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue().encode()


class Kind(NamedTuple):
    """A reader, a way to write numbered records of about `pad` bytes for it, and a way to get a record's number."""

    read: Callable
    content: Callable
    number: Callable


def _members(numbers, pad):
    return [(f"{n:07d}.cls", b"%07d" % n + b" " * pad) for n in numbers]


KINDS = {
    "lines": Kind(fl.read_lines, lambda ns, pad: b"".join(b"%07d%s\n" % (n, b" " * pad) for n in ns), int),
    "jsonl": Kind(
        fl.read_jsonl,
        lambda ns, pad: "".join(json.dumps([f"{n:07d}", "x" * pad]) + "\n" for n in ns).encode(),
        lambda record: int(record[0]),
    ),
    "json": Kind(
        fl.read_json,
        lambda ns, pad: json.dumps([[f"{n:07d}", "é" * (pad // 2)] for n in ns], ensure_ascii=False).encode(),
        lambda record: int(record[0]),
    ),
    "csv": Kind(
        fl.read_csv,
        lambda ns, pad: csv_bytes([["n", "text"], *([f"{n:07d}", '0,"a"\n' * 3 + "x" * pad + "\n"] for n in ns)]),
        lambda record: int(record["n"]),
    ),
    "parquet": Kind(
        fl.read_parquet,
        lambda ns, pad: parquet_bytes(
            [{"n": n, "text": f"{n:0{pad}d}"} for n in ns], row_group_size=max(3, len(ns) // 40), compression="none"
        ),
        lambda record: record["n"],
    ),
    "tfrecord": Kind(
        lambda paths, **options: fl.read_tfrecord(paths, raw=True, **options),
        lambda ns, pad: tfrecord_bytes(data for _, data in _members(ns, pad)),
        int,
    ),
    "tar": Kind(fl.read_tar, lambda ns, pad: tar_bytes(_members(ns, pad)), lambda record: int(record[1])),
    "webdataset": Kind(
        fl.read_webdataset,
        lambda ns, pad: tar_bytes(m for name, data in _members(ns, pad) for m in [(name, data), (name + "2", b"")]),
        lambda record: int(record["cls"] + record["cls2"]),
    ),
    "zip": Kind(fl.read_zip, lambda ns, pad: zip_bytes(_members(ns, pad)), lambda record: int(record[1])),
}


def read_until_error(pipe):
    """Return the items before the first `DataError`, and that error, or None."""
    items = []
    try:
        for item in pipe:
            items.append(item)
    except fl.DataError as error:
        return items, error
    return items, None


def state_after(loader, count):
    """Return the first items, and the state after them, as it comes back from JSON."""
    with loader:
        taken = list(islice(loader, count))
        return taken, json.loads(json.dumps(loader.state_dict()))


def rest_from(loader, state):
    with loader:
        loader.load_state_dict(state)
        return list(loader)


def by_rank(pipe, ranks, epoch=0):
    """Return what each rank reads in an epoch."""
    parts = []
    for rank in range(ranks):
        with fl.Loader(pipe, rank=rank, world_size=ranks, uneven="keep") as loader:
            loader.set_epoch(epoch)
            parts.append(list(loader))
    return parts
