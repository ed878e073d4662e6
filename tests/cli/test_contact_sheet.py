import io
from pathlib import Path

import numpy as np
from PIL import Image

import feedline as fl


def png(pixels):
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def centres(count):
    sheet = Image.open("sheet.png")
    return [sheet.getpixel((106 + 202 * column, 106)) for column in range(count)]


RED, BLUE = png(np.full((20, 30, 3), (255, 0, 0))), png(np.full((300, 9, 3), (0, 0, 255)))


def test_a_sheet_shows_images_masks_and_damage(cli):
    fl.write_shards([{"png": RED, "mask.png": png([[0, 2, 1]]), "cls": 1}, {"jpg": b"?"}, {"png": BLUE}], "a.tar")
    assert "Drew 4 images in sheet.png." in cli("peek", "a.tar", "--sheet", "sheet.png").out
    red, mask, _, blue = centres(4)
    assert (red, mask, blue) == ((255, 0, 0), (255, 255, 255), (0, 0, 255))


def test_hugging_face_columns_and_folders_are_drawn(cli):
    fl.write_shards([{"image": {"bytes": BLUE, "path": "x"}, "label": 3}], "a.parquet")
    assert cli("peek", "a.parquet", "--sheet", "sheet.png", "--json").json["sheet"]["images"] == 1
    assert centres(1) == [(0, 0, 255)]
    Path("cats").mkdir()
    Path("cats/1.png").write_bytes(RED)
    cli("peek", "cats", "--sheet", "sheet.png")
    assert centres(1) == [(255, 0, 0)]


def test_a_sheet_is_refused_with_no_image_a_wrong_name_or_over_an_input(cli):
    Path("a.jsonl").write_text("1\n")
    Path("1.png").write_bytes(RED)
    assert "hold no image" in cli("peek", "a.jsonl", "--sheet", "sheet.png").error
    assert ".png, .jpg or .webp" in cli("peek", "1.png", "--sheet", "a.jsonl").error
    assert "would write over" in cli("peek", "1.png", "--sheet", "1.png").error
