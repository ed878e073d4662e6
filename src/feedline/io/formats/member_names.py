"""The names of the members of tar and zip archives."""

import posixpath
import re

from feedline.io.formats.format import Block
from feedline.io.source import Source

# macOS keeps a file's attributes in `._name`, and file managers keep a folder's in the others.
_SIDE_FILE = re.compile(r"(?:^|/)(?:__MACOSX/|(?:\._[^/]*|\.DS_Store|Thumbs\.db|desktop\.ini)$)")
_HINT = re.compile(r"\._|__MACOSX|\.DS_Store|Thumbs\.db|desktop\.ini")


def member_path(archive: str, name: str) -> str:
    """Join the names so that the result lies below the archive's, even if the member's is absolute or has `..`."""
    if ".." in name or "./" in name or "//" in name or name.startswith("/"):
        name = posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")
    return f"{archive}/{name}"


def is_side_file(name: str) -> bool:
    """Whether an operating system left this member beside the data."""
    return _SIDE_FILE.search(name) is not None


def with_side_files(source: Source, block: Block) -> Block:
    """Note which of a block's `(path, bytes)` pairs are side files."""
    start = len(source.name)
    names = [item[0][start:] if type(item) is tuple else "" for item in block.items]
    if not _HINT.search("\0".join(names)):
        return block
    return block._replace(side_files={index for index, name in enumerate(names) if is_side_file(name)})
