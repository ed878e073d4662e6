import copy
import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import feedline as fl
from feedline.io.media import geometry, jpeg, libraries

GRADIENT = np.dstack([*np.mgrid[0:240:2, 0:160], np.full((120, 160), 90)]).astype(np.uint8)


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.fixture(params=["fast", "Pillow alone"], autouse=True)
def installed(request, monkeypatch):
    if request.param != "fast":
        monkeypatch.setattr(libraries, "optional", lambda module: None)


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


NOISE = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
BLOTCHES = np.array(Image.fromarray(NOISE).resize((643, 485), Image.Resampling.BICUBIC))


def distance(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, float) - np.asarray(b)).mean()


def with_orientation(pixels, format, orientation):
    (exif := Image.Exif())[274] = orientation
    return encoded(Image.fromarray(pixels), format, exif=exif)


@pytest.mark.parametrize(
    ("format", "options"),
    [("PNG", {}), ("JPEG", {}), ("JPEG", {"progressive": True}), ("JPEG", {"restart_marker_rows": 1})],
)
def test_a_crop_is_that_slice_of_the_whole_image(format, options):
    data = encoded(Image.fromarray(BLOTCHES), format, **options)
    whole = fl.decode_image(data)
    for top, left, height, width in [
        (0, 0, 1, 1),
        (3, 7, 13, 200),
        (0, 9, 32, 5),
        (400, 600, 85, 43),
        (0, 0, 485, 643),
    ]:
        crop = fl.decode_image(data, crop=(top, left, height, width))
        assert np.array_equal(crop, whole[top : top + height, left : left + width])


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(400, 500), (200, 200), (110, 90), (60, 64), (30, 30), (250, 40)])
def test_a_resized_crop_is_close_to_pillows(format, size):
    data = encoded(Image.fromarray(BLOTCHES), format, quality=95, subsampling=0)
    expected = Image.open(io.BytesIO(data)).crop((37, 21, 370, 292)).resize(size[::-1], Image.Resampling.BILINEAR)
    assert distance(fl.decode_image(data, size, crop=(21, 37, 271, 333)), expected) < (5 if min(size) < 80 else 2)


def test_a_crop_decodes_no_more_rows_and_no_more_finely_than_it_needs(monkeypatch):
    import simplejpeg

    shapes, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(libraries, "optional", {"simplejpeg": simplejpeg, "cv2": cv2}.get)
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *a, **k: shapes.append(k["buffer"].shape) or decode(*a, **k))
    monkeypatch.setattr(libraries, "pillow", None)
    fl.decode_image(encoded(Image.fromarray(BLOTCHES), "JPEG"), 25, crop=(0, 0, 100, 100))
    assert shapes == [(32, 161, 3)]


def test_a_jpeg_that_is_cut_below_the_crop_is_still_an_error():
    data = encoded(Image.fromarray(BLOTCHES), "JPEG")
    with pytest.raises(fl.DataError, match="cut"):
        fl.decode_image(data[: len(data) // 2], crop=(0, 0, 10, 10))


def test_a_crop_outside_the_image_is_an_error_that_names_the_file(tmp_path):
    Image.fromarray(GRADIENT).save(tmp_path / "a.png")
    with pytest.raises(fl.DataError, match=r"a\.png: crop=\(100, 0, 21, 5\) .* 120 high and 160 wide"):
        fl.decode_image(tmp_path / "a.png", crop=(100, 0, 21, 5))
    assert fl.decode_image(tmp_path / "a.png", crop=lambda height, width: (0, 0, height // 2, width)).shape[0] == 60


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_only_on_request(format, orientation):
    data = with_orientation(GRADIENT, format, orientation)
    upright = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(with_orientation(GRADIENT, "PNG", orientation)))))
    assert distance(fl.decode_image(data), GRADIENT) < 2
    assert distance(fl.decode_image(data, exif=True), upright) < 2
    assert distance(fl.decode_image(data, exif=True, crop=(5, 20, 30, 70)), upright[5:35, 20:90]) < 2
    assert distance(fl.decode_image(data, (15, 35), exif=True, crop=(5, 20, 30, 70)), upright[5:35:2, 20:90:2]) < 3


@pytest.mark.parametrize("mode", ["L", "P"])
def test_a_raw_mask_keeps_its_classes_when_it_is_resized(mode):
    mask = Image.fromarray(np.array([0, 7, 255], np.uint8)[NOISE[..., 0] % 3]).convert(mode)
    resized = fl.decode_image(encoded(mask, "PNG"), (16, 96), mode="raw")
    assert np.array_equal(resized, np.asarray(mask.resize((96, 16), Image.Resampling.NEAREST)))


@pytest.mark.parametrize(
    ("ending", "dtype", "channels"),
    [(".png", "u2", 1), (".png", "u2", 3), (".png", "u1", 4), (".pgm", "u2", 1), (".ppm", "u2", 3)]
    + [(".tif", dtype, 1) for dtype in ("i1", "u2", "i2", "i4", "f4", "f8")]
    + [(".tif", "u2", 3), (".tif", "f4", 3)],
)
def test_raw_gives_the_files_own_values_and_type(ending, dtype, channels):
    values = np.random.default_rng(0).integers(-30_000, 30_000, (5, 6, channels)).astype(dtype).squeeze()
    stored = values if channels == 1 else values[..., [2, 1, 0, 3][:channels]]
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if ending == ".tif" else []
    raw = fl.decode_image(cv2.imencode(ending, stored, options)[1].tobytes(), mode="raw")
    assert (raw.dtype, raw.tolist()) == (values.dtype, values.tolist())


def png(width, height, bits, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_raw_values_of_few_bits_are_not_stretched():
    assert fl.decode_image(png(4, 1, 2, bytes([0, 0b00011011])), mode="raw").tolist() == [[0, 1, 2, 3]]
    assert fl.decode_image(png(2, 1, 1, bytes([0, 0b01000000])), mode="raw").tolist() == [[0, 1]]
    assert fl.decode_image(b"P5 2 1\n# depth\n1000\n\x00\x07\x03\xe8", mode="raw").tolist() == [[7, 1000]]


def test_gray_has_no_channels_and_rgba_keeps_alpha():
    data = encoded(Image.new("RGBA", (3, 2), (10, 10, 10, 77)), "PNG")
    assert fl.decode_image(data, mode="gray").tolist() == [[10] * 3] * 2
    assert fl.decode_image(data, mode="rgba")[0, 0].tolist() == [10, 10, 10, 77]


@pytest.mark.parametrize(
    ("values", "dtype", "levels"),
    [
        ([0, 0.5, 1], "f4", [0, 128, 255]),
        ([0, 0.5, 1], "f8", [0, 128, 255]),
        ([0, 100, 255], "f4", [0, 100, 255]),
        ([0, 100, 255], "i4", [0, 100, 255]),
        ([0, 0x1234, 0xFFFF], "i4", [0, 0x12, 255]),
        ([0, 0.5, 3.5], "f4", None),
        ([-1, 0, 1], "f4", None),
        ([0, np.nan, 1], "f4", None),
        ([-500, 0, 900], "i2", None),
        ([0, 1, 1 << 20], "i4", None),
    ],
)
def test_wide_values_give_their_levels_or_an_error(values, dtype, levels):
    data = cv2.imencode(".tif", np.array([values], dtype))[1].tobytes()
    if levels is None:
        with pytest.raises(fl.DataError, match='mode="raw"'):
            fl.decode_image(data)
    else:
        assert fl.decode_image(data)[0, :, 0].tolist() == levels


@pytest.mark.parametrize("note", ["text", "international text", "profile"])
def test_a_png_with_more_metadata_than_pillow_takes_gives_its_pixels(note):
    info = PngImagePlugin.PngInfo()
    if note != "profile":
        (info.add_text if note == "text" else info.add_itxt)("workflow", "x" * 1_100_000, zip=True)
    data = encoded(Image.fromarray(GRADIENT), "PNG", pnginfo=info, icc_profile=bytes(2 << 20) * (note == "profile"))
    assert np.array_equal(fl.decode_image(data), GRADIENT)


def test_a_png_beyond_pillows_own_limit_is_called_too_large_and_not_damaged():
    with pytest.raises(fl.DataError, match=r"^The image is over the limit"):
        fl.decode_image(png(20_000, 20_000, 8, b""))


def test_random_crops_have_the_distribution_of_the_plain_rejection_loop():
    rng = np.random.default_rng(0)
    area, aspect = rng.uniform(0.08, 1, 40_000) * 375 * 500, np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3), 40_000))
    sides = np.sqrt([area / aspect, area * aspect]).round().T
    sides = sides[(sides <= (375, 500)).all(axis=1)]
    boxes = np.array([geometry.random_box((375, 500), rng, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(4000)])
    quantiles = [0.05, 0.25, 0.5, 0.75, 0.95]
    assert np.abs(np.quantile(boxes[:, 2:], quantiles, axis=0) - np.quantile(sides, quantiles, axis=0)).max() < 8
    room = (375, 500) - boxes[:, 2:]
    assert (boxes[:, :2] <= room).all()
    assert np.abs(boxes[:, :2].sum(axis=0) / room.sum(axis=0) - 0.5).max() < 0.02


def test_a_panorama_that_no_crop_fits_gives_its_middle():
    assert geometry.random_box((30, 3000), np.random.default_rng(0), (0.9, 1), (3 / 4, 4 / 3)) == (0, 1480, 30, 40)


def test_a_seed_gives_these_crops_and_flips():
    columns = b"P5 100 100 255 " + bytes(range(100)) * 100
    pipe = fl.items([columns] * 4).random_map(lambda data, rng: fl.random_resized_crop(data, rng, (1, 2), mode="raw"))
    assert [crop[0].tolist() for crop in pipe] == [[45, 24], [72, 24], [30, 76], [56, 26]]


def test_a_copy_of_the_generator_crops_a_mask_as_its_image():
    image, mask = (encoded(Image.fromarray(GRADIENT), format) for format in ("JPEG", "PNG"))
    rng, mirrored = np.random.default_rng(1), 0
    for _ in range(40):
        crop = fl.random_resized_crop(image, copy.deepcopy(rng), 32)
        assert distance(crop, fl.random_resized_crop(mask, rng, 32, mode="raw")) < 2
        mirrored += crop[0, 0, 1] > crop[0, -1, 1]
        unflipped = fl.random_resized_crop(image, copy.deepcopy(rng), 32, flip=False)
        assert unflipped[0, 0, 1] < unflipped[0, -1, 1]
    assert 10 < mirrored < 30


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_evaluation_crop_is_close_to_resizing_and_then_cropping(format):
    data = encoded(Image.fromarray(BLOTCHES), format, quality=95, subsampling=0)
    expected = Image.open(io.BytesIO(data)).resize((339, 256), Image.Resampling.BILINEAR).crop((58, 16, 282, 240))
    assert distance(fl.center_crop(data), expected) < 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fl.decode_image(b"", crop=(0, 0, 5)), "top, left, height, width"),
        (lambda: fl.decode_image(b"", mode="L"), "mode must be one of"),
        (lambda: fl.decode_image(5), "takes the bytes"),
        (lambda: fl.random_resized_crop(b"", 224), "rng must be"),
        (lambda: fl.random_resized_crop(b"", np.random.default_rng(), scale=(1, 0.5)), "scale must be"),
        (lambda: fl.center_crop(b"", 224, resize=200), "less than size"),
        (lambda: fl.items([]).decode(fields={"png": {"mod": "raw"}}), "dict of size, crop, mode and exif"),
        (lambda: fl.items([]).decode(fields={"png": {"mode": "L"}}), "mode must be one of"),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_is_decoded(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_decode_has_settings_for_each_field():
    data = encoded(Image.fromarray(NOISE[..., 0]), "PNG")
    sample = {"png": data, "Mask.png": data, "depth": data}
    (decoded,) = fl.items([sample]).decode(size=8, fields={"mask.png": {"mode": "raw"}, "depth": {"size": None}})
    assert [value.shape for value in decoded.values()] == [(8, 8, 3), (8, 8), (30, 40, 3)]


def test_a_hugging_face_column_that_is_named_is_decoded_from_its_bytes():
    cell = {"bytes": encoded(Image.fromarray(NOISE), "PNG"), "path": "a.png"}
    row = {"image": cell, "images": [cell, None], "audio": cell, "other": cell, "kept": cell}
    decoders = {"audio": len, "images": len, "kept": None}
    (decoded,) = fl.items([row]).decode(decoders=decoders, fields={"image": {}})
    assert np.array_equal(decoded.pop("image"), NOISE)
    assert decoded == {"images": [len(cell["bytes"]), None], "audio": len(cell["bytes"]), "other": cell, "kept": cell}
    with pytest.raises(fl.DataError, match="no bytes, only the path"):
        list(fl.items([{"audio": {"bytes": None, "path": "a.wav"}}]).decode(decoders=decoders))


@pytest.mark.parametrize("blocks", [1, 7, 41, 82, 100, 60_000])
@pytest.mark.parametrize(("mode", "subsampling"), [("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 2)])
def test_restart_markers_change_no_pixel_of_a_crop(mode, subsampling, blocks):
    image = Image.fromarray(BLOTCHES).convert(mode)
    plain, marked = (encoded(image, "JPEG", subsampling=subsampling, restart_marker_blocks=n) for n in (0, blocks))
    for crop in (0, 0, 12, 90), (116, 5, 104, 200), (227, 300, 258, 343), (484, 0, 1, 643):
        for size in None, 25:
            assert np.array_equal(fl.decode_image(marked, size, crop=crop), fl.decode_image(plain, size, crop=crop))


def test_with_restart_markers_only_the_rows_near_a_crop_are_decoded_and_a_cut_is_still_an_error(monkeypatch):
    import simplejpeg

    monkeypatch.setattr(libraries, "optional", {"simplejpeg": simplejpeg}.get)
    data = encoded(Image.fromarray(BLOTCHES), "JPEG", restart_marker_rows=1)
    pixels, first_row = jpeg.decode_rows(data + data, (485, 643), 200, 230, 1)
    assert (first_row, len(pixels)) == (192, 48)
    for length in len(data) * 3 // 4, len(data) - 40:
        with pytest.raises(fl.DataError, match="cut or damaged"):
            fl.decode_image(data[:length], crop=(200, 0, 30, 30))
