import os
import pickle
import shutil

import pytest

import feedline as fl
from feedline.testing import check_pipe

NAMES = ["b/2.pgm", "b/10.PGM", "b/deep/0.pgm", "a/é.pgm", "a/.hidden.pgm", "c/folder.jpg/1.pgm", ".trash/1.pgm"]


@pytest.fixture
def root(tmp_path):
    for number, name in enumerate(NAMES):
        (path := tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"P5 1 1 255 " + bytes([number]))
    return tmp_path / "train"


def listed(pipe, root):
    return [(os.path.relpath(item["image"], root), item["label"], item["class"]) for item in pipe]


def test_classes_and_files_come_sorted(root):
    pipe = fl.image_folder(root)
    assert (pipe.classes, len(pipe)) == (["a", "b", "c"], 5)
    assert listed(pickle.loads(pickle.dumps(pipe)), root) == [
        ("a/é.pgm", 0, "a"),
        ("b/10.PGM", 1, "b"),
        ("b/2.pgm", 1, "b"),
        ("b/deep/0.pgm", 1, "b"),
        ("c/folder.jpg/1.pgm", 2, "c"),
    ]


def test_given_classes_set_the_labels(root):
    pipe = fl.image_folder(root, classes=["c", "missing", "a"])
    assert listed(pipe, root) == [("c/folder.jpg/1.pgm", 0, "c"), ("a/é.pgm", 2, "a")]
    with pytest.raises(ValueError, match="each of them once"):
        fl.image_folder(root, classes={"a", "b"})


def test_it_shuffles_splits_and_resumes(root):
    pipe = fl.image_folder(root).shuffle().decode(mode="raw").map(lambda item: item["image"].item())
    assert sorted(check_pipe(pipe, workers=0, lanes=2)) == [0, 1, 2, 3, 5]


def test_a_state_follows_a_moved_folder_and_refuses_a_moved_file(root):
    state = fl.Loader(fl.image_folder(root)).state_dict()
    moved = shutil.move(root, root.with_name("moved"))
    fl.Loader(fl.image_folder(moved)).load_state_dict(state)
    os.rename(moved / "b/2.pgm", moved / "a/2.pgm")
    with pytest.raises(fl.StateError, match="names and labels"):
        fl.Loader(fl.image_folder(moved)).load_state_dict(state)


def test_a_bad_or_missing_file_is_named_and_can_be_skipped(root, caplog):
    pipe = fl.image_folder(root)
    (root / "b/2.pgm").write_bytes(b"P5 9 9 255 ")
    (root / "b/10.PGM").unlink()
    assert len(list(pipe.decode(on_error="skip"))) == 3
    assert ["b/10.PGM" in caplog.messages[0], "b/2.pgm: The image is cut" in caplog.messages[1]] == [True, True]


def test_links_are_followed_but_not_in_circles(root):
    (root / "d").symlink_to(root / "a")
    (root / "a/again").symlink_to(root / "a")
    (root / "a/z.pgm").symlink_to(root / "b/2.pgm")
    assert [name for name, _, _ in listed(fl.image_folder(root, classes=["d"]), root)] == ["d/z.pgm", "d/é.pgm"]


def test_files_that_are_left_out_are_reported(root, caplog):
    (root / "a/1.heic").touch()
    (root / "loose.jpg").touch()
    fl.image_folder(root)
    assert "left out 2 files" in caplog.text
    with pytest.raises(FileNotFoundError, match="no image in any folder of a class"):
        fl.image_folder(root / "a")


def test_origins_name_the_files(tmp_path):
    for name in "cat/1.jpg", "cat/2.jpg", "dog/1.jpg":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    loader = fl.Loader(fl.image_folder(tmp_path).shuffle().batch(3))
    batch = next(iter(loader))
    assert [(origin.path, origin.read()) for origin in loader.origins()] == [(item["image"], item) for item in batch]


def test_a_decoder_for_an_extension_applies_to_the_files_that_have_it(tmp_path):
    (tmp_path / "cat").mkdir()
    for name in "1.PGM", "2.ppm", "3.pbm":
        (tmp_path / "cat" / name).write_bytes(b"P5 1 1 255 x")
    own, resized, plain = fl.image_folder(tmp_path).decode(decoders={"pgm": len}, fields={"ppm": {"size": 2}})
    assert (own["image"], resized["image"].shape, plain["image"].shape) == (12, (2, 2, 3), (1, 1, 3))
