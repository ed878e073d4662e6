"""Tar against `tarfile`, and TFRecord against the `tfrecord` package."""

import io
import struct
import tarfile
from unittest import mock

from google.protobuf.message import DecodeError
from tfrecord import example_pb2

from feedline.io.formats.member_names import member_path
from feedline.io.formats.tar import Tar, WebDataset
from feedline.io.formats.tfrecord import TFRecord
from tests.io.fuzz.reading import NAME, damaged, is_prefix, read
from tests.io.sample_files import tfrecord_bytes

_HEADER_FIELDS = [(0, 100), (124, 136), (156, 157), (257, 265), (345, 500)]
_small_blocks = mock.patch("feedline.io.formats.format.BLOCK_BYTES", 1500)


def _archive(rng, depth=0):
    file = io.BytesIO()
    format = rng.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for number in range(rng.choice([0, 1, 3, 8, 40])):
            folder = rng.choice(["", "", "é/", "./", "d" * 99 + "/", "a/" * (60 if format else 2)])
            member = tarfile.TarInfo(f"{folder}{number // 2}.{'ab'[number % 2]}")
            data = rng.randbytes(rng.choice([0, 1, 511, 512, 513]))
            if (kind := rng.random()) < 0.1:
                member.type, data = rng.choice([tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.FIFOTYPE]), b""
            elif kind < 0.13 and not depth:
                data = _archive(rng, 1)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def _tarfile_members(content):
    """The files, whether that was all of them, and the offsets of the headers."""
    found, headers = [], []
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            for member in archive:
                headers += [member.offset, member.offset_data - 512]
                if not 0 <= member.size <= len(content):  # tarfile would go round for ever on a negative one.
                    return found, False, headers
                if member.type in tarfile.REGULAR_TYPES:
                    found.append((member_path(NAME, member.name), archive.extractfile(member).read()))
    except (tarfile.TarError, ValueError, OverflowError):
        return found, False, headers
    return found, True, headers


def _with_field_changed(content, header, rng):
    """A header that is odd, and has the right checksum."""
    block = bytearray(content[header : header + 512])
    start, stop = rng.choice(_HEADER_FIELDS)
    block[rng.choice([start, stop - 2, rng.randrange(start, stop)])] = rng.choice(b"\0 01257LKxgS-_+\x80\xff")
    block[148:156] = b"%06o\0 " % (sum(block) - sum(block[148:156]) + 8 * 32)
    return content[:header] + block + content[header + 512 :]


def _contents(members):
    """Programs differ on the name that an odd header stands for, and on whether an empty member is a folder."""
    return [(len(data), hash(data)) for _, data in members if data]


@_small_blocks
def tar(rng):
    content = _archive(rng)
    members, _, headers = _tarfile_members(content)
    assert read(Tar(), content, rng) == (members, None)
    samples, error = read(WebDataset(), content, rng)
    assert (sum(len(sample) - 2 for sample in samples), error) == (len(members), None)

    cut = content[: rng.randrange(max(headers, default=0) + 1024)]
    records, error = read(Tar(), cut, rng)
    assert error
    assert is_prefix(records, members)
    assert is_prefix(read(WebDataset(), cut, rng)[0], samples)

    if headers:
        written = _contents(members)
        content = _with_field_changed(content, rng.choice(headers), rng)
        members, whole, _ = _tarfile_members(content)
        records, error = read(Tar(), content, rng)
        records, members = _contents(records), _contents(members)
        # `tarfile` takes some odd headers for the end of the archive.
        assert records == written or is_prefix(records, members) or (not whole and is_prefix(members, records))
        assert error or len(records) >= len(members)


@_small_blocks
def tfrecord(rng):
    sizes = [rng.choice([0, 1, 12, 700]) for _ in range(rng.randint(0, 9))]
    written = [tfrecord_bytes([b"inner"]) if rng.random() < 0.05 else rng.randbytes(size) for size in sizes]
    content = tfrecord_bytes(written)
    assert read(TFRecord(raw=True), content, rng) == (written, None)

    huge = struct.pack("<Q", rng.choice([2**30, 2**40, 2**63, 2**64 - 1]))
    changed = damaged(content, rng, [b"\0", b"\xff", bytes(12), tfrecord_bytes([huge])[12:]])
    records, error = read(TFRecord(raw=True), changed, rng)
    assert changed.startswith(sound := tfrecord_bytes(records))
    assert bool(error) == (changed != sound)


def example(rng):
    message = example_pb2.Example()
    for name in rng.sample(["", "a", "é", "long" * 40], rng.randint(0, 3)):
        kind, values = rng.choice(
            [("int64_list", [0, -1, 2**63 - 1, 300]), ("float_list", [0.0, -1.5]), ("bytes_list", [b"", b"\xff" * 200])]
        )
        getattr(message.features.feature[name], kind).value.extend(rng.choices(values, k=rng.randint(0, 4)))
    data = message.SerializeToString(deterministic=True)
    is_sound = rng.random() < 0.3
    data = data if is_sound else damaged(data, rng, [bytes([byte]) for byte in b"\0\x08\x0a\x12\x1a\x7f\x80\xff"])
    records, error = read(TFRecord(), tfrecord_bytes([data]), rng)
    assert not (is_sound and error)
    if error is None:
        try:
            reference = example_pb2.SequenceExample.FromString(data)
        except DecodeError:
            raise AssertionError(f"{data} is no Example, and gave {records}") from None
        size = reference.ByteSize()
        reference.DiscardUnknownFields()
        if reference.ByteSize() < size:
            return  # Implementations of protobuf differ on whether a map keeps an entry that has unknown fields.
        expected = {name: _values(feature) for name, feature in reference.context.feature.items()}
        found = {name: list(map(_plain, values)) for name, values in records[0].items()}
        for name in reference.feature_lists.feature_list:
            del found[name]
        assert repr(sorted(found.items())) == repr(sorted(expected.items())), data


def _plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


def _values(feature):
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []
