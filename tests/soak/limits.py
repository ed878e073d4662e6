"""Passes each limit on files at its real size: `python -m tests.soak.limits [name ...]`.

Each input has to be refused with an error that says where, or be read, within a few seconds and a small multiple of
the limit in memory. Each runs in a process of its own, whose CPU time and peak memory are measured.
"""

import gzip
import io
import json
import resource
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import feedline as fl

MIB = 1 << 20
CPU_SECONDS = 10


class Case(NamedTuple):
    write: Callable
    """Takes a path."""
    read: Callable
    """Takes the path, and gives the pipe."""
    says: str
    """A part of the error, or "" for an input that is to be read."""
    most_mib: int


def packed(*parts):
    """Writes gzip members. A part is bytes, or a pair of bytes and the MiB to fill with them."""

    def member(part):
        return gzip.compress(part) if type(part) is bytes else gzip.compress(part[0] * (MIB // len(part[0]))) * part[1]

    return lambda path: path.write_bytes(b"".join(map(member, parts)))


def sparse(head, mib, tail=b""):
    def write(path):
        with open(path, "wb") as file:
            file.write(head)
            file.truncate(file.seek(mib * MIB))
            file.write(tail)

    return write


def tar_header(name, size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def tar_sample(members, mib):
    parts = (part for n in range(members) for part in (tar_header(f"0.{n}", mib * MIB), (b"\0", mib)))
    return packed(*parts, bytes(1024))


def many_members(path):
    path.write_bytes(b"".join(tar_header(f"0.{n}", 0) for n in range(100_002)) + bytes(1024))


def zip_member(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive, archive.open("a", "w") as file:
        for _ in range(1025):
            file.write(bytes(MIB))


def tfrecord(head, piece, mib):
    def write(path):
        import google_crc32c

        def masked(crc):
            return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

        crc, filler = google_crc32c.value(head), piece * (MIB // len(piece))
        for _ in range(mib):
            crc = google_crc32c.extend(crc, filler)
        length = struct.pack("<Q", len(head) + mib * MIB)
        packed(length + masked(google_crc32c.value(length)) + head, (piece, mib), masked(crc))(path)

    return write


def example(kind, mib, *inner):
    """The start of an `Example` with one feature, whose last `mib` MiB are its values."""
    head = b""
    for before in (*inner, bytes([kind << 3 | 2]), b"\n\1x\x12", b"\n", b"\n"):
        size = len(head) + mib * MIB
        head = before + bytes(size >> 7 * at & 127 | 128 * (at < 4) for at in range(5)) + head
    return head


def parquet(values, rows, in_lists=0):
    def write(path):
        import pyarrow as pa
        import pyarrow.parquet

        indices = pa.array([n % len(values()) for n in range(rows)] if rows < 10**4 else [0] * rows, pa.int32())
        column = pa.DictionaryArray.from_arrays(indices, values())
        if in_lists:
            column = pa.ListArray.from_arrays(list(range(0, rows + 1, in_lists)), column)
        pyarrow.parquet.write_table(pa.table({"x": column}), path, compression="zstd", store_schema=False)

    return write


def arrow(column):
    def write(path):
        import pyarrow as pa

        table, options = pa.table({"x": column(pa)}), pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_stream(path, table.schema, options=options) as writer:
            writer.write_table(table)

    return write


def zeros(pa, count):
    import numpy as np

    return pa.array(np.zeros(count, "u1"))


def mds(encoding, *parts):
    header = json.dumps({"column_names": ["x"], "column_encodings": [encoding], "column_sizes": [None]}).encode()
    size = sum(len(part) if type(part) is bytes else part[1] * (MIB - MIB % len(part[0])) for part in parts)
    start = 12 + len(header)
    return packed(struct.pack("<3I", 1, start, start + 4 + size) + header + struct.pack("<I", size), *parts)


def megatron(path):
    sparse(b"", 2000)(path.with_suffix(".bin"))
    path.with_suffix(".idx").write_bytes(struct.pack("<9sQBQQiq2q", b"MMIDIDX\0\0", 1, 8, 1, 2, 1000 * MIB, 0, 0, 1))


def manifest(name, mib, piece=b" "):
    return lambda path: (path.parent / name).write_bytes(b"[" + piece * (mib * MIB // len(piece)) + b"0]")


def field(name, write):
    def write_tar(path):
        write(path)
        data = path.read_bytes()
        path.write_bytes(tar_header(name, len(data)) + data + bytes(-len(data) % 512 + 1024))

    return write_tar


def huge_npy(path):
    import numpy as np

    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "u1", "fortran_order": False, "shape": (2**35,)}
    )
    path.write_bytes(file.getvalue())


def decoded(path):
    return fl.read_webdataset(path).decode()


def pattern(text):
    return Case(Path.touch, lambda path: fl.files(text), "more than", 50)


CASES = {
    "a long line": Case(packed((b"x", 2000)), fl.read_lines, "max_record_bytes", 800),
    "a long JSON line": Case(packed(b'"', (b"x", 2000)), fl.read_jsonl, "max_record_bytes", 800),
    "a long JSON element": Case(packed(b'["', (b"x", 2000)), fl.read_json, "max_record_bytes", 1100),
    "a JSON line of many values": Case(packed(b"[", (b"{},", 240), b"0]"), fl.read_jsonl, "so many values", 800),
    "a JSON element of many values": Case(packed(b"[[", (b"{},", 240), b"0]]"), fl.read_json, "so many values", 800),
    "deep JSON": Case(packed((b"[", 200)), fl.read_jsonl, "line 1", 800),
    "a quote that does not close": Case(packed(b'a,b\n1,2\n3,"\n', (b"1\n", 2000)), fl.read_csv, "quote", 800),
    "a row of many cells": Case(packed(b"a,b\n1,2\n", (b",", 240)), fl.read_csv, "line 3", 1100),
    "a large tar member": Case(tar_sample(1, 2000), fl.read_tar, "max_record_bytes", 50),
    "a large sample": Case(tar_sample(24, 256), fl.read_webdataset, "max_record_bytes", 1500),
    "a sample of many members": Case(many_members, fl.read_webdataset, "100,000 members", 50),
    "a long tar name": Case(packed(tar_header("x", 2**31, b"L"), (b"x", 2048)), fl.read_tar, "too long", 50),
    "a tar of zeros": Case(packed(tar_header("a", 0), (b"\0", 9000)), fl.read_tar, "only zeros", 50),
    "a large zip member": Case(zip_member, fl.read_zip, "max_record_bytes", 50),
    "a large file": Case(packed((b"\0", 9000)), fl.read_bytes, "max_record_bytes", 1500),
    "a large TFRecord": Case(tfrecord(b"", b"\0", 1100), fl.read_tfrecord, "max_record_bytes", 100),
    "an Example of many strings": Case(tfrecord(example(1, 200), b"\n\0", 200), fl.read_tfrecord, "more than", 1100),
    "an Example of many integers": Case(
        tfrecord(example(3, 200, b"\n"), b"\0", 200), fl.read_tfrecord, "more than", 1100
    ),
    "Parquet that repeats 100 KB": Case(parquet(lambda: [c * 10**5 for c in "abc"], 1100), fl.read_parquet, "", 100),
    "Parquet that repeats 4 MiB": Case(parquet(lambda: ["a" * 4 * MIB], 500), fl.read_parquet, "", 150),
    "Parquet that repeats 4 MiB, indexed": Case(
        parquet(lambda: ["a" * 4 * MIB], 5000),
        lambda path: fl.read_parquet(path, indexed=True),
        "max_record_bytes",
        1300,
    ),
    "Parquet that repeats 4 MiB in one row": Case(
        parquet(lambda: ["a" * 4 * MIB], 700, in_lists=700), fl.read_parquet, "max_record_bytes", 1300
    ),
    "a large Arrow batch": Case(arrow(lambda pa: zeros(pa, 1100 * MIB)), fl.read_arrow, "max_record_bytes", 100),
    "Arrow that repeats 4 MiB": Case(
        arrow(lambda pa: pa.DictionaryArray.from_arrays([0] * 600, ["a" * 4 * MIB])), fl.read_arrow, "", 150
    ),
    "an Arrow row of many values": Case(
        arrow(lambda pa: pa.ListArray.from_arrays([0, 400 * MIB], zeros(pa, 400 * MIB))),
        fl.read_arrow,
        "max_record_bytes",
        1300,
    ),
    "an Arrow row of many nulls": Case(
        arrow(lambda pa: pa.ListArray.from_arrays([0, 400 * MIB], pa.nulls(400 * MIB))),
        fl.read_arrow,
        "max_record_bytes",
        300,
    ),
    "a long Arrow header": Case(sparse(b"\xff" * 4 + struct.pack("<i", 2**29), 600), fl.read_arrow, "damaged", 100),
    "a large MDS sample": Case(mds("bytes", (b"\0", 1100)), fl.read_mds, "max_record_bytes", 100),
    "an MDS sample of many values": Case(mds("json", b"[", (b"{},", 240), b"0]"), fl.read_mds, "so many values", 1100),
    "an MDS shard of many samples": Case(packed(struct.pack("<I", 2**26), (b"\0", 300)), fl.read_mds, "header", 1100),
    "a long list of shards": Case(manifest("index.json", 257), lambda path: fl.read_mds(path.parent), "larger", 600),
    "a list of shards of many values": Case(
        manifest("index.json", 240, b"{},"), lambda path: fl.read_mds(path.parent), "so many values", 800
    ),
    "a long document": Case(megatron, lambda path: fl.read_tokens(path.with_suffix(".bin")), "max_record_bytes", 50),
    "a large field": Case(field("0.txt.gz", packed((b"x", 9000))), decoded, "txt.gz", 1500),
    "a JSON field of many values": Case(
        field("0.json.gz", packed(b"[", (b"{},", 240), b"0]")), decoded, "so many values", 1100
    ),
    "a large array": Case(field("0.npy", huge_npy), decoded, "npy", 100),
    "many names": pattern("{a,b}" * 40),
    "long names": pattern("x" * 2000 + "{1..999999}"),
    "deep braces": pattern("{a," * 3000 + "}" * 3000),
}


def _peak_mib():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024


def _read(name, path):
    """Prints the error, the CPU seconds, and the MiB by which memory rose."""
    import numpy  # noqa: F401 - loading the libraries is not to be counted
    import pyarrow.parquet  # noqa: F401

    size = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (size + 2500 * MIB,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (3 * CPU_SECONDS,) * 2)
    before, start, error = _peak_mib(), time.process_time(), ""
    try:
        for _ in CASES[name].read(Path(path)):
            pass
    except (fl.DataError, ValueError) as refusal:
        error = " ".join([str(refusal).partition("\n")[0], *getattr(refusal, "__notes__", ())])
    print(json.dumps([error, time.process_time() - start, _peak_mib() - before]))


def passes(name):
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        case.write(path := Path(folder, "input"))
        command = [sys.executable, "-m", "tests.soak.limits", "--read", name, path]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"FAILED {name}: status {done.returncode}. {done.stderr.strip()[-200:]}", flush=True)
        return False
    error, seconds, mib = json.loads(done.stdout)
    sound = (case.says in error if case.says else not error) and seconds <= CPU_SECONDS and mib <= case.most_mib
    print(f"{name}: {seconds:.1f} s, {mib:,} MiB" + ("" if sound else f" FAILED. {error[:300]}"), flush=True)
    return sound


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        _read(*sys.argv[2:])
    else:
        sys.exit(not all(list(map(passes, sys.argv[1:] or CASES))))
