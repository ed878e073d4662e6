"""A folder with a subfolder of images for each class, as an indexed source."""

from __future__ import annotations

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from feedline.core.indices import Indices
from feedline.core.stage import Length, Share, Stage
from feedline.core.terminal import log
from feedline.io.fields import IMAGE_FORMATS, ImagePath
from feedline.stages.maps import Map

_ENDINGS = tuple(f".{extension}" for extension in IMAGE_FORMATS)
_SIDE_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini")


class ImageListing:
    """The images below `root`, in torchvision's order. No file is opened, and none is asked for its size.

    The names are kept in one block of bytes, since a million strings are slow to send to each worker.
    """

    def __init__(self, root: str, classes: Sequence[str] | None) -> None:
        import numpy as np

        self.root = os.path.abspath(root)
        others: list[str] = []
        folders, loose = _entries(self.root, others)
        self.classes = tuple(folders if classes is None else classes)
        others += [os.path.join(self.root, name) for name in loose]
        self._folders: list[tuple[str, int]] = []
        self._firsts = [0]
        blocks, digest = [], hashlib.blake2b(digest_size=8)
        for label, name in enumerate(self.classes):
            found = _walk(os.path.join(self.root, name), (), others) if name in folders else ()
            for folder, names in sorted(found):
                self._folders.append((os.path.relpath(folder, self.root), label))
                self._firsts.append(self._firsts[-1] + len(names))
                blocks.append(os.fsencode("\0".join([*names, ""])))
                digest.update(os.fsencode(f"{self._folders[-1][0]}/{label}/") + blocks[-1])
        if not blocks:
            raise FileNotFoundError(
                f"{root} has no image in any folder of a class.\nimage_folder expects files such as {root}/cat/1.jpg."
            )
        if others:
            log.warning(
                "image_folder left out %d files that are not images in a class, such as %s.", len(others), others[0]
            )
        self._names = b"".join([b"\0", *blocks])
        ends = np.flatnonzero(np.frombuffer(self._names, np.uint8) == 0)
        self._ends = ends.astype(np.min_scalar_type(len(self._names)))
        self.digest = digest.hexdigest()
        self.__name__ = os.path.basename(self.root)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __call__(self, index: int) -> dict[str, Any]:
        folder, label = self._folders[bisect_right(self._firsts, index) - 1]
        name = os.fsdecode(self._names[self._ends[index] + 1 : self._ends[index + 1]])
        return {"image": ImagePath(f"{self.root}/{folder}/{name}"), "label": label, "class": self.classes[label]}

    def place(self, index: int) -> tuple[str, int]:
        """An item's file, and its number within that file."""
        return str(self(index)["image"]), 0


def _entries(folder: str, others: list[str]) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and of its images. Other files are added to `others`."""
    folders, images = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if (name := entry.name)[0] == ".":
                continue
            is_image = name.lower().endswith(_ENDINGS)
            # Following a link costs a system call, and a subset of a data set is often a million links.
            if is_image and not entry.is_dir(follow_symlinks=False):
                images.append(name)
            elif name not in _SIDE_FILES:
                if entry.is_dir():
                    folders.append(name)
                else:
                    others.append(entry.path)
    return sorted(folders), sorted(images)


def _walk(folder: str, above: tuple[str, ...], others: list[str]) -> Iterator[tuple[str, list[str]]]:
    if (real := os.path.realpath(folder)) in above:  # A link leads back up.
        return
    folders, images = _entries(folder, others)
    if images:
        yield folder, images
    for name in folders:
        yield from _walk(os.path.join(folder, name), (*above, real), others)


@dataclass(frozen=True, eq=False, repr=False)
class ImageFolder(Stage):
    listing: ImageListing

    name = "image_folder"

    @property
    def label(self) -> str:
        return f"image_folder({self.listing.__name__})"

    @property
    def indexed(self) -> bool:
        return True

    def shape(self) -> dict[str, Any]:
        return {"files": len(self.listing), "names and labels": self.listing.digest}

    def length(self, share: Share) -> Length:
        return len(self.listing)

    def take(self, indices: Indices) -> Stage:
        indices = replace(indices, records=self.listing)
        return Map(indices, self.listing, title="image_folder", light=True, node=self.node, made_at=self.made_at)
