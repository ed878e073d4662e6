"""`image_folder`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from feedline.io.image_folder import ImageFolder, ImageListing
from feedline.io.remote import is_url, redact
from feedline.pipe import Pipe


class ImageFolderPipe(Pipe[dict[str, Any]]):
    """A pipe that also knows the names of its classes."""

    def __init__(self, listing: ImageListing) -> None:
        super().__init__(ImageFolder(listing))
        self.classes = list(listing.classes)


def image_folder(root: str | os.PathLike[str], *, classes: Sequence[str] | None = None) -> ImageFolderPipe:
    """An indexed pipe of `{"image": path, "label": number, "class": name}`, from a folder for each class.

    `decode()` and the image functions read the file. The pipe's `classes` lists the names by label.

    >>> import pathlib
    >>> for name in "dog", "cat":
    ...     pathlib.Path("pets", name).mkdir(parents=True)
    ...     _ = pathlib.Path("pets", name, "1.pgm").write_bytes(b"P5 1 1 255 x")
    >>> pets = fl.image_folder("pets")
    >>> pets.classes, [(pet["label"], pet["image"].shape) for pet in pets.decode(size=8)]
    (['cat', 'dog'], [(0, (8, 8, 3)), (1, (8, 8, 3))])

    Args:
        classes: The folders to read, in the order of their labels. By default all are read, sorted. Pass the training
            set's `classes` for a validation set, which may lack some of them.
    """
    if is_url(path := os.path.expanduser(os.fsdecode(root))):
        raise ValueError(f"image_folder reads a local folder, not {redact(path)}.\nUse read_bytes for URLs.")
    if classes is not None:
        ordered = not isinstance(classes, str | set | frozenset)
        classes = list(classes)
        if not ordered or not all(isinstance(name, str) for name in classes) or len(set(classes)) < len(classes):
            raise ValueError("classes must be a list of the folders' names, each of them once.")
    return ImageFolderPipe(ImageListing(path, classes))
