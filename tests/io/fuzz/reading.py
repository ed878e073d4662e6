"""Reading generated content in every way that the reader stage would, and damaging it."""

import gzip
import io
from itertools import pairwise

from feedline.core.errors import DataError, FeedlineError
from feedline.io.formats.format import BEGINNING

NAME = "fuzzed"


def _blocks(format, content, start=BEGINNING, stop=None):
    """Return each block's start with its items, and last the error that ended the file, as a block of its own."""
    found = []
    try:
        source = format.open(io.BufferedReader(io.BytesIO(content)), NAME, seekable=True)
        for block in format.blocks(source, start, stop):
            assert block.damaged or DataError not in map(type, block.items)
            found.append((block.start, list(block.items)))
    except DataError as error:
        found.append((None, [error]))
    return found


def _until_error(blocks):
    items = [item for _, block in blocks for item in block]
    for index, item in enumerate(items):
        if isinstance(item, DataError):
            assert str(item).startswith(NAME), item
            return items[:index], item
    return items, None


def read(format, content, rng):
    """Return the records before the first error, and that error. gzip, resuming and dividing must change nothing."""
    blocks = _blocks(format, content)
    records, error = _until_error(blocks)
    unpacked, unpacked_error = _until_error(_blocks(format, gzip.compress(content, 1)))
    assert (repr(unpacked), bool(unpacked_error)) == (repr(records), bool(error)), (content, unpacked_error, error)
    if starts := [index for index, (start, _) in enumerate(blocks) if start is not None]:
        index = rng.choice(starts)
        resumed, expected = _until_error(_blocks(format, content, blocks[index][0])), _until_error(blocks[index:])
        assert (repr(resumed[0]), bool(resumed[1])) == (repr(expected[0]), bool(expected[1])), content
    if error is None:
        _check_division(format, content, records, rng.randint(2, 5))
    return records, error


def _check_division(format, content, records, lanes):
    def source():
        return format.open(io.BufferedReader(io.BytesIO(content)), NAME, seekable=True)

    if not format.can_divide(source()):
        return
    inner = [format.boundary(source(), lane, lanes) for lane in range(1, lanes)]
    parts = []
    try:
        for number, (start, stop) in enumerate(pairwise([0, *inner, None])):
            parts += _blocks(format, content, (start, 0) if number else BEGINNING, stop) if start != stop else []
    except FeedlineError as refusal:
        assert "cannot be divided" in str(refusal)
        return
    assert repr(_until_error(parts)) == repr((records, None)), (content, inner)


def damaged(content, rng, pieces):
    """Cut, drop, repeat, change or insert something, up to three times. `pieces` are what is worth inserting."""
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(content))
        end = at + rng.choice([1, 1, 2, 9])
        content = rng.choice(
            [
                content[:at],
                content[:at] + content[end:],
                content[:end] + content[at:],
                content[:at] + rng.choice(pieces) + content[at + 1 :],
                content[:at] + rng.choice(pieces) + content[at:],
            ]
        )
    return content


def is_prefix(short, long):
    return repr(short) == repr(long[: len(short)])
