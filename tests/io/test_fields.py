import gzip
import io
import pickle

import numpy as np
import pytest

import feedline as fl
from feedline.testing import check_pipe

PIXEL = b"P6 1 1 255 \x01\x02\x03"


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def decoded(item, **options):
    return next(iter(fl.items([item]).decode(**options)))


def test_fields_are_decoded_by_their_last_extension():
    sample = {"__key__": "a", "left.PPM": PIXEL, "txt": "é".encode("utf-8-sig"), "cls": b"7\n", "json": b'{"a": 1}'}
    sample |= {"npy": saved(np.save, [1, 2]), "npz": saved(np.savez, x=[3]), "txt.gz": gzip.compress(b"b"), "wav": b"?"}
    expected = {"__key__": "a", "left.PPM": [[[1, 2, 3]]], "txt": "é", "cls": 7, "json": {"a": 1}}
    expected |= {"npy": [1, 2], "npz": {"x": [3]}, "txt.gz": "b", "wav": b"?"}
    np.testing.assert_equal(decoded(sample), expected)


def test_pairs_of_path_and_bytes_are_decoded_and_resume():
    pipe = fl.items([("v1.0/a.b.cls", b"1"), ("b.cls", b"?"), ("c", b"2")]).decode(on_error="skip")
    assert check_pipe(pipe, workers=0) == [("v1.0/a.b.cls", 1), ("c", b"2")]


def test_size_and_own_decoders_apply():
    sample = decoded({"ppm": PIXEL, "mask.ppm": PIXEL, "wav": b"12"}, size=4, decoders={"mask.ppm": None, ".WAV": len})
    assert (sample["ppm"].shape, sample["mask.ppm"], sample["wav"]) == ((4, 4, 3), PIXEL, 2)


def test_nothing_is_unpickled_unless_asked():
    pickled, objects = pickle.dumps({1}), saved(np.save, np.array([{1}]))
    assert decoded({"pkl": pickled, "pyd": pickled, "pth": pickled}) == dict.fromkeys(["pkl", "pyd", "pth"], pickled)
    for field in ({"npy": objects}, {"npy": pickled}, {"npz": saved(np.savez, x=np.array([{1}]))}):
        with pytest.raises(fl.DataError, match="pickle"):
            decoded(field)
    sample = decoded({"pkl": pickled, "npy": objects}, allow_pickle=True)
    assert sample["pkl"] == sample["npy"][0] == {1}


@pytest.mark.parametrize("field", ["jpg", "txt", "cls", "json", "npy"])
def test_a_bad_field_names_itself_and_its_sample(field):
    with pytest.raises(fl.DataError, match=f"The field {field} cannot") as caught:
        decoded({"__key__": "0412", "__url__": "train.tar", field: b"\xe9?"})
    assert "train.tar, 0412" in caught.value.__notes__[0]


def test_an_image_field_can_be_named_without_its_extension():
    sample = decoded({"mask.ppm": PIXEL, "mask.txt": b"a", "ppm": PIXEL}, fields={"mask": {"size": 2}})
    assert (sample["mask.ppm"].shape, sample["mask.txt"], sample["ppm"].shape) == ((2, 2, 3), "a", (1, 1, 3))


def test_a_named_column_is_decoded_whatever_else_its_cells_hold():
    cell = {"bytes": b"abc", "path": None, "sampling_rate": 8000}
    sample = decoded({"audio": cell, "clips": (cell, cell), "other": cell}, decoders={"audio": len, "clips": len})
    assert sample == {"audio": 3, "clips": [3, 3], "other": cell}


def test_a_file_can_be_given_as_an_array_of_its_bytes():
    assert fl.decode_image(np.frombuffer(PIXEL, np.uint8)).tolist() == [[[1, 2, 3]]]
    with pytest.raises(TypeError, match="before that is decoded"):
        fl.decode_image(fl.decode_image(PIXEL))
