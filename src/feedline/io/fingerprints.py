"""Digests by which a restore notices that files have changed. They stay the same when files are copied or moved.

Reading all the data would take as long as an epoch, so they rest on a bounded sample of it.
"""

import hashlib
import os
import stat
from collections import Counter
from collections.abc import Sequence
from typing import Any

from feedline.io.local import locate
from feedline.io.remote import is_url, redact

SAMPLED_BYTES = 4096
SAMPLED_FILES = 256
# Only files of one size can trade places without changing a listing's sizes, so more of those are looked at.
SAMPLED_FILES_OF_EQUAL_SIZE = 2048


def contents_digest(paths: Sequence[Any], folder: str | None, sizes: Sequence[int | None] = ()) -> str | None:
    """A digest of the first and last bytes of a sample of the files, or None if one is a URL or cannot be read."""
    files_of_size = Counter(sizes)
    of_equal_size = [index for index, size in enumerate(sizes) if size and files_of_size[size] > 1]
    sample = {*_spread(range(len(paths)), SAMPLED_FILES), *_spread(of_equal_size, SAMPLED_FILES_OF_EQUAL_SIZE)}
    digest = hashlib.blake2b(digest_size=8)
    for index in sorted(sample):
        # A URL would cost requests at every start, and the same files may be local in one run and remote in the next.
        if is_url(path := os.fsdecode(paths[index])):
            return None
        try:
            digest.update(_ends(locate(path, folder)))
        except (OSError, ValueError):
            return None
    return digest.hexdigest()


def order_digest(paths: Sequence[Any]) -> str:
    """A digest of the files' base names in their order, and of which of them share a folder."""
    texts = [redact(text) if is_url(text) else text.replace(os.sep, "/") for text in map(os.fsdecode, paths)]
    split = [text.rpartition("/") for text in texts]
    ranks = {folder: rank for rank, folder in enumerate(sorted({folder for folder, _, _ in split}))}
    described = "\0".join([f"{ranks[folder]}/{name}" for folder, _, name in split])
    return hashlib.blake2b(os.fsencode(described), digest_size=8).hexdigest()


def base_name(path: str) -> str:
    return os.path.basename(redact(path) if is_url(path) else path)


def _spread(indices: Sequence[int], most: int) -> Sequence[int]:
    if len(indices) <= most:
        return indices
    return [indices[n * (len(indices) - 1) // (most - 1)] for n in range(most)]


def _ends(path: str) -> bytes:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # Reading from a named pipe would use its data up.
        return b""
    with open(path, "rb", 0) as file:
        head = file.read(SAMPLED_BYTES)
        file.seek(max(len(head), status.st_size - SAMPLED_BYTES))
        return b"%d %s%s" % (status.st_size, head, file.read(SAMPLED_BYTES))
