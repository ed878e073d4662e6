"""The cases of the image sources."""

from pathlib import Path

import feedline as fl
from tests.testing.cases.basic import Case


def pets():
    for number, name in enumerate(["cat/1", "cat/2", "dog/1"]):
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pets", name + ".pgm").write_bytes(b"P5 1 1 255 " + bytes([number]))
    return fl.image_folder("pets").decode(mode="raw").map(lambda pet: (pet["image"].item(), pet["class"]))


CASES = {"image_folder": Case(pets, [(0, "cat"), (1, "cat"), (2, "dog")])}
