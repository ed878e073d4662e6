"""Megatron's pairs, `.npy`, MDS, Arrow and Parquet, against the libraries that write them.

These formats have no checksums, so damage may leave another sound file. A reader has to give the records that were
written, or those that the library finds in the damaged file, or an error that names the file.
"""

import io
import json
import tempfile
from contextlib import suppress
from functools import wraps
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import feedline as fl
from tests.io.fuzz.reading import NAME, damaged
from tests.io.tokens.references import mosaic, read_megatron, write_mds, write_megatron

_NUMBERS = [0, 1, 2, 8, 255, 2**15, 2**26, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**62, 2**63, 2**64 - 1]


def _in_a_folder(check):
    @wraps(check)
    def run(rng):
        with tempfile.TemporaryDirectory(suffix=NAME) as folder:
            check(rng, Path(folder))

    return run


def _with_number_changed(content, rng):
    """Most of these files is sizes, counts and offsets, and extreme ones do the most harm."""
    if rng.random() < 0.2 or not content:
        return damaged(content, rng, [b"\0", b"\xff", bytes(8), b"\xff" * 4])
    width = rng.choice([1, 4, 4, 8])
    at = rng.randrange(len(content)) // rng.choice([1, width]) * width % len(content)
    old = int.from_bytes(content[at : at + width], "little")
    new = rng.choice([rng.choice(_NUMBERS), old + rng.choice([-8, -1, 1, 8]), old ^ 1 << rng.randrange(8 * width)])
    return content[:at] + (new % 256**width).to_bytes(width, "little") + content[at + width :]


def _plain(value):
    if isinstance(value, dict):
        return {name: _plain(value[name]) for name in sorted(value)}
    return list(map(_plain, value)) if isinstance(value, list) else getattr(value, "tolist", lambda: value)()


def _text(records):
    return repr(_plain(list(records)))


def _check(path, rng, written, read, reference, damage=_with_number_changed):
    """`read` makes the pipe, and `reference` lists the records."""
    assert _text(read()) == _text(written)
    lanes = fl.Loader(read(), lanes=rng.randint(2, 4), uneven="keep")
    assert sorted(_text([each]) for each in lanes) == sorted(_text([each]) for each in written)
    path.write_bytes(damage(path.read_bytes(), rng))
    try:
        found = _text(read())
    except (fl.DataError, FileNotFoundError, ValueError) as error:
        assert NAME in str(error), repr(error)
    else:
        if found != _text(written):
            expected = "an error"
            with suppress(Exception):
                expected = _text(reference())
            assert found == expected, (found[:400], expected[:400])


@_in_a_folder
def megatron(rng, folder):
    def sequence():
        return [rng.randrange(100) for _ in range(rng.choice([0, 1, 2, 9]))]

    documents = [[sequence() for _ in range(rng.choice([1, 1, 3]))] for _ in range(rng.choice([1, 2, 7, 600]))]
    documents[0][0].append(1)
    path = write_megatron(folder / "a", documents, rng.choice([np.uint8, np.uint16, np.int32, np.int64]))
    written = [[token for part in document for token in part] for document in documents]

    def damage(content, rng):
        """A lower last boundary makes a sound file, of a writer that did not close its last documents."""
        changed = _with_number_changed(content, rng)
        return content if changed[:-8] == content[:-8] else changed

    _check(folder / "a.idx", rng, written, lambda: fl.read_tokens(path), lambda: read_megatron(path), damage)


@_in_a_folder
def npy(rng, folder):
    shape = rng.choice([(0,), (1,), (30,), (3, 4)])
    tokens = np.arange(np.prod(shape), dtype=rng.choice(["u1", "<u2", ">u2", "<i4", "<i8"])).reshape(shape)
    with open(path := folder / "a.npy", "wb") as file:
        np.lib.format.write_array(file, tokens, rng.choice([(1, 0), (2, 0), (3, 0)]))

    def damage(content, rng):
        pieces = [*(bytes([byte]) for byte in b"019-(),'<>|iufO \0\xff"), b"9" * 30, b"True", b"(" * 300]
        at = content.index(b"}")
        head = damaged(content[:at], rng, pieces)
        return (head + b"}").ljust(end := content.index(b"\n", at))[:end] + content[end:]

    def windows(array):
        return array.reshape(-1, 1)

    _check(path, rng, windows(tokens), lambda: fl.read_tokens(path, length=1), lambda: windows(np.load(path)), damage)


_MDS_VALUES = {
    "int": [0, -5],
    "uint16": [np.uint16(7)],
    "str": ["", "é" * 9],
    "bytes": [b"", b"\0\xff"],
    "json": [{"a": [1]}],
    "ndarray": [np.arange(1, 7, dtype="u1").reshape(2, 3)],
    "ndarray:int32": [np.arange(n, dtype="i4") for n in (1, 300)],
    "ndarray:uint16:2": [np.arange(2, dtype="u2")],
}


@_in_a_folder
def mds(rng, folder):
    columns = {f"c{n}": kind for n, kind in enumerate(rng.sample(list(_MDS_VALUES), rng.randint(1, 3)))}
    count = rng.choice([1, 2, 9])
    samples = [{name: rng.choice(_MDS_VALUES[kind]) for name, kind in columns.items()} for _ in range(count)]
    compression = rng.choice([None, None, None, "gz", "zstd", "br", "snappy"])
    (shard,) = write_mds(folder, columns, samples, compression=compression).glob("shard*")
    indexed = rng.random() < 0.5

    def reference():
        from streaming.base.compression import decompress

        (folder / "shard.00000.mds").write_bytes(decompress(compression, shard.read_bytes()))
        (entry,) = json.loads((folder / "index.json").read_text())["shards"]
        return list(mosaic().reader_from_json(str(folder), None, entry))

    def damage_text(content, rng):
        return damaged(content, rng, [b"0", b"9" * 12, b"-", b"null", b'"', b"[", b"../"])

    target = (folder / "index.json", damage_text) if rng.random() < 0.2 else (shard, _with_number_changed)
    _check(target[0], rng, samples, lambda: fl.read_mds(folder, indexed=indexed), reference, target[1])


def _table(rng):
    count = rng.choice([0, 1, 5, 40])
    columns = {
        "n": pa.array(range(count), pa.int64()),
        "ids": pa.array([list(range(n % 4)) for n in range(count)], pa.list_(pa.int32())),
        "text": pa.array([None if n % 7 == 3 else "é" * (n % 5) for n in range(count)], pa.string()),
        "label": pa.array(["ab"[n % 2] for n in range(count)], pa.string()).dictionary_encode(),
        "meta": pa.array([{"a": [str(n)]} for n in range(count)], pa.struct({"a": pa.list_(pa.string())})),
    }
    return pa.table({name: columns[name] for name in rng.sample(list(columns), rng.randint(1, 3))})


def _rows(table):
    table.validate(full=True)
    return table.to_pylist()


@_in_a_folder
def arrow(rng, folder):
    table, file, indexed = _table(rng), io.BytesIO(), rng.random() < 0.5
    new, reopen = rng.choice([(pa.ipc.new_stream, pa.ipc.open_stream), (pa.ipc.new_file, pa.ipc.open_file)])
    options = pa.ipc.IpcWriteOptions(compression=rng.choice([None, None, "lz4", "zstd"]))
    with new(file, table.schema, options=options) as writer:
        writer.write_table(table, rng.choice([2, 16, 99]))
    (path := folder / "a.arrow").write_bytes(file.getvalue())

    def reference():
        return _rows(reopen(path.read_bytes()).read_all())

    _check(path, rng, _rows(table), lambda: fl.read_arrow(path, indexed=indexed), reference)


@_in_a_folder
def parquet(rng, folder):
    table, path, indexed = _table(rng), folder / "a.parquet", rng.random() < 0.5
    options = {"row_group_size": rng.choice([2, 16, 99]), "compression": rng.choice(["none", "snappy"])}
    pyarrow.parquet.write_table(table, path, write_page_checksum=rng.random() < 0.5, **options)

    def reference():
        return _rows(pyarrow.parquet.ParquetFile(path).read(use_threads=False))

    _check(path, rng, _rows(table), lambda: fl.read_parquet(path, indexed=indexed), reference)
