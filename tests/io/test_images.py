import io

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.io import images

GRADIENT = np.dstack([*np.mgrid[0:240:2, 0:160], np.full((120, 160), 90)]).astype(np.uint8)


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.fixture(params=["fast", "Pillow alone"], autouse=True)
def libraries(request, monkeypatch):
    if request.param != "fast":
        monkeypatch.setattr(images, "_optional", lambda module: None)


@pytest.mark.parametrize(
    ("mode", "format"),
    [(mode, "JPEG") for mode in ("RGB", "L", "CMYK")]
    + [(mode, "PNG") for mode in ("RGB", "1", "L", "LA", "P", "RGBA")]
    + [("RGB", "WEBP"), ("P", "GIF"), ("CMYK", "TIFF")],
)
def test_every_mode_gives_the_rgb_bytes_that_pillow_gives(mode, format):
    data = encoded(Image.fromarray(GRADIENT).convert(mode), format)
    pixels = fl.decode_image(data)
    assert (pixels.shape, pixels.dtype, pixels.flags.writeable) == ((120, 160, 3), np.uint8, True)
    assert np.abs(pixels.astype(int) - np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))).max() <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(30, 20), (100, 100), (200, 300)])
def test_size_is_height_and_width(format, size):
    pixels = fl.decode_image(encoded(Image.fromarray(GRADIENT), format), size=size)
    assert np.abs(pixels.astype(int) - np.asarray(Image.fromarray(GRADIENT).resize(size[::-1]))).mean() < 2


def test_fine_detail_is_averaged_when_an_image_shrinks():
    stripes = np.tile(np.array([255, 0, 0], np.uint8), (90, 30))
    assert abs(fl.decode_image(encoded(Image.fromarray(stripes), "PNG"), size=10).mean() - 85) < 3


def test_sixteen_bits_are_scaled_and_not_clipped():
    data = encoded(Image.fromarray(np.array([[0x1234, 0xFFFF]], np.uint16)), "PNG")
    assert fl.decode_image(data).tolist() == [[[0x12] * 3, [0xFF] * 3]]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7])
def test_a_cut_image_is_an_error(format, share):
    data = encoded(Image.fromarray(GRADIENT), format)
    with pytest.raises(fl.DataError):
        fl.decode_image(data[: int(len(data) * share)], size=50)


def test_an_image_that_claims_billions_of_pixels_is_refused():
    data = encoded(Image.fromarray(GRADIENT), "JPEG")
    with pytest.raises(fl.DataError, match="limit"):
        fl.decode_image(data.replace(b"\x08\x00\x78\x00\xa0", b"\x08\xf0\x00\xf0\x00", 1))
