"""Which reader fits a file."""

import re

from feedline.io.compression import MAGIC_BYTES, compression_of
from feedline.io.source import Source

_PACKED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")
_BY_EXTENSION = {
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines"), "read_jsonl"),
    **dict.fromkeys(("csv", "tsv"), "read_csv"),
    **dict.fromkeys(("tar", "tgz", "tbz2", "txz"), "read_webdataset"),
    **dict.fromkeys(("parquet", "pq"), "read_parquet"),
    **dict.fromkeys(("tfrecord", "tfrecords", "tfrec"), "read_tfrecord"),
    **dict.fromkeys(("txt", "text", "log"), "read_lines"),
    "zip": "read_zip",
}
_HEAD_BYTES = 1 << 20
_TWO_VALUES = re.compile(r"\s*[\[{].*[\]}]\s*\n\s*[\[{]")


def reader_for(source: Source) -> str:
    """Name the reader for a file of which nothing was read yet: by its first bytes, else by its name."""
    if compression := compression_of(source.head(MAGIC_BYTES)):
        source.unpack(compression)
    head = source.head(_HEAD_BYTES)
    name = _PACKED.sub("", source.name.lower().rpartition("/")[2])
    # TensorFlow numbers its shards after the extension.
    extension = re.sub(r"-\d+-of-\d+$", "", name).rpartition(".")[2]
    if head[257:262] == b"ustar":
        return "read_webdataset"
    if head.startswith(b"PAR1"):
        return "read_parquet"
    if head.startswith(b"PK\x03\x04"):
        return "read_zip"
    if extension in _BY_EXTENSION:
        return _BY_EXTENSION[extension]
    if head[4:8] == bytes(4) and any(head[8:12]) and any(head[:4]) and head[12:13] == b"\n":
        return "read_tfrecord"
    utf16 = head[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = head.decode("utf-16" if utf16 else "utf-8-sig", "replace")
    if "\0" in text or text.count("\ufffd") > 1 + len(text) // 20:
        return "read_bytes"
    if _TWO_VALUES.match(text):
        return "read_jsonl"
    return "read_json" if extension == "json" or text.lstrip()[:1] in ("[", "{") else "read_lines"
