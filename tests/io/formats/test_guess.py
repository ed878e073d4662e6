import gzip
import io

import pytest
from tfrecord import TFRecordWriter

from feedline.io.formats.guess import reader_for
from feedline.io.source import Source
from tests.io.sample_files import parquet_bytes, tar_bytes, tfrecord_bytes, zip_bytes


@pytest.mark.parametrize(
    ("name", "content", "reader"),
    [
        ("shard", gzip.compress(tar_bytes([("a.txt", b"")])), "read_webdataset"),
        ("part-0", parquet_bytes([{"a": 1}]), "read_parquet"),
        ("a.npz", zip_bytes([("a", b"")]), "read_zip"),
        ("train-0", tfrecord_bytes([TFRecordWriter.serialize_tf_example({"a": (1, "int")})]), "read_tfrecord"),
        ("a.tfrecord-00001-of-00008", b"", "read_tfrecord"),
        ("A.TSV.GZ", gzip.compress(b"a\tb\n"), "read_csv"),
        ("c4.json.gz", gzip.compress(b'{"a": 1}\n{"a": 2}\n'), "read_jsonl"),
        ("a.json", b'[\n{"a": 1},\n{"a": 2}]', "read_json"),
        ("notes", "héllo\n".encode("utf-16"), "read_lines"),
        ("a.jpg", b"\xff\xd8\xff\xe0\x00\x10JFIF\x00", "read_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_gets_the_reader_that_fits_it(name, content, reader):
    assert reader_for(Source(io.BytesIO(content), name, seekable=True)) == reader
