"""JSON documents and JSON Lines against `json`."""

import json
from unittest import mock

from feedline.io.formats.json_document import JsonDocument
from feedline.io.formats.jsonl import JsonLines
from tests.io.fuzz.reading import damaged, is_prefix, read

_SCALARS = [
    0,
    -1,
    1e-7,
    2**70,
    1.5e300,
    float("nan"),
    -float("inf"),
    True,
    None,
    "",
    "é😀",
    '\\"],[',
    "\ud83d",
    "x" * 40,
]
_PIECES = [*(bytes([byte]) for byte in b'[]{},:"\\ \n-0e.\xff'), b"null", b"\\u", b"1e999", b"[" * 300]


def _value(rng, depth=0):
    kind = rng.random()
    if depth > 3 or kind < 0.5:
        return rng.choice(_SCALARS)
    parts = [_value(rng, depth + 1) for _ in range(rng.randint(0, 4))]
    return parts if kind < 0.75 else {str(rng.choice(_SCALARS)): part for part in parts}


def _dumped(value, rng, indent=None):
    ascii_only = rng.random() < 0.5 or '\\ud83d"' in json.dumps(value)
    return json.dumps(value, indent=indent, ensure_ascii=ascii_only).encode()


def json_document(rng):
    value = [_value(rng) for _ in range(rng.randint(0, 12))] if rng.random() < 0.8 else _value(rng)
    content = sound = _dumped(value, rng, rng.choice([None, 0, 2]))
    if rng.random() < 0.7:
        content = damaged(content, rng, _PIECES)
    small = {"BLOCK_BYTES": rng.choice([1, 7, 64]), "_PARSED_ON_TRIAL": rng.choice([5, 1 << 20])}
    with mock.patch.multiple("feedline.io.formats.json_document", **small):
        records, error = read(JsonDocument(), content, rng)
    try:
        expected = json.loads(content.decode())
    except (ValueError, RecursionError):
        assert error, content
        if sound.startswith(content):
            assert is_prefix(records, value) if isinstance(value, list) else not records, content
    else:
        assert repr((records, error)) == repr((expected if isinstance(expected, list) else [expected], None)), content


def json_lines(rng):
    ends = [b"\n", b"\n", b"\n", b"\r\n", b"\n\n", b" \n"]
    content = b"".join(_dumped(_value(rng), rng) + rng.choice(ends) for _ in range(rng.randint(0, 12)))
    if rng.random() < 0.7:
        content = damaged(content, rng, _PIECES)
    if b"\r" in content.replace(b"\r\n", b""):
        return  # A lone CR ends lines in some files and not in others.
    with mock.patch("feedline.io.formats.text.BLOCK_BYTES", rng.choice([7, 64, 4096])):
        records, error = read(JsonLines(), content, rng)
    expected, is_sound = [], True
    try:
        expected.extend(json.loads(line.decode()) for line in content.split(b"\n") if line.strip())
    except (ValueError, RecursionError):
        is_sound = False
    assert repr((records, error is None)) == repr((expected, is_sound)), content
