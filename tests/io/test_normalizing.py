import numpy as np
import pytest
import torch

import feedline as fl
from feedline.io import normalizing
from feedline.io.media import libraries

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 9, 40, 3), np.uint8)
EXPECTED = (IMAGES / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


@pytest.fixture(params=["OpenCV", "NumPy alone"], autouse=True)
def installed(request, monkeypatch):
    if request.param != "OpenCV":
        monkeypatch.setattr(libraries, "optional", lambda module: None)


@pytest.mark.parametrize("dtype", ["float16", np.float32, np.dtype("float64")])
@pytest.mark.parametrize(("layout", "axes"), [("NCHW", (0, 3, 1, 2)), ("NHWC", (0, 1, 2, 3))])
def test_an_array_gives_the_formula_in_that_type_and_layout(dtype, layout, axes):
    result = fl.normalize(IMAGES, dtype=dtype, layout=layout)
    assert (result.dtype, result.flags.c_contiguous) == (dtype, True)
    assert np.array_equal(result, EXPECTED.transpose(axes).astype(dtype))


@pytest.mark.parametrize("images", [IMAGES, torch.from_numpy(IMAGES)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "bfloat16"])
def test_a_torch_type_gives_a_tensor(images, dtype):
    result = fl.normalize(images, dtype=dtype, layout="channels_last")
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert result.dtype == (torch.bfloat16 if dtype == "bfloat16" else dtype)
    assert torch.equal(result, torch.from_numpy(EXPECTED).float().permute(0, 3, 1, 2).to(result.dtype))


def test_the_kernel_for_devices_gives_the_formula_too():
    result = normalizing._on_device(
        torch.from_numpy(IMAGES), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "float32", True
    )
    assert np.allclose(result, EXPECTED.transpose(0, 3, 1, 2), atol=1e-5)
    assert fl.normalize(torch.from_numpy(IMAGES).to("meta")).device.type == "meta"


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(4, 5, 3), (2, 3, 4, 5, 3), (2, 4, 5, 1), (2, 4, 5, 12), (0, 4, 5, 3)])
def test_one_image_clips_and_any_number_of_channels(shape, layout):
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)[..., ::-1, :]
    expected = images / 127.5 - 1
    expected = np.moveaxis(expected, -1, -3) if layout == "NCHW" else expected
    assert np.allclose(fl.normalize(images, 0.5, 0.5, layout=layout), expected, atol=1e-6)


def test_floats_and_channels_first_are_refused():
    with pytest.raises(TypeError, match="takes uint8"):
        fl.normalize(IMAGES / 255)
    with pytest.raises(ValueError, match="channels must be the last axis"):
        fl.normalize(IMAGES.transpose(0, 3, 1, 2))


def test_a_batch_of_grey_images_is_not_taken_for_one_image_with_many_channels():
    with pytest.raises(ValueError, match="does not look like channels"):
        fl.normalize(np.zeros((8, 28, 28), np.uint8), 0.5, 0.5)
