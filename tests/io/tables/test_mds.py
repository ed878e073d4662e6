import gzip
import io
import json
import os
import random
from decimal import Decimal

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.testing import check_pipe
from tests.io.tokens.references import mosaic, write_mds

both_ways = pytest.mark.parametrize("indexed", [False, True], ids=["streamed", "indexed"])

COLUMNS = {"n": "int", "text": "str"}
SAMPLES = [{"n": n, "text": "é" * (n % 7)} for n in range(30)]


def mosaic_reads(folder):
    shards = json.loads((folder / "index.json").read_text())["shards"]
    return [sample for shard in shards for sample in mosaic().reader_from_json(str(folder), None, shard)]


@both_ways
def test_every_encoding_gives_what_mosaic_reads(tmp_path, indexed):
    image = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
    image.save(jpeg := io.BytesIO(), "JPEG")
    values = {
        "bytes": b"\0a",
        "str": "é",
        "int": -(2**40),
        "json": {"a": [1, None]},
        "pkl": {1, 2},
        "str_int": 10**30,
        "str_float": 0.1,
        "str_decimal": Decimal("1.10"),
        **{f"{kind}{bits}": 7 for kind in ("int", "uint", "float") for bits in (16, 32, 64)},
        "int8": -1,
        "uint8": 255,
        "ndarray": np.arange(600, dtype="float16").reshape(2, 300),
        "ndarray:int32": np.arange(3, dtype="int32"),
        "ndarray:uint8:2,2": np.eye(2, dtype="uint8"),
        "pil": image,
        "png": image,
        "jpeg": image,
        "jpeg_array": [jpeg.getvalue()] * 2,
        **{f"list[{kind}]": [image, image] for kind in ("pil", "png", "jpeg")},
    }
    write_mds(tmp_path, {name: name for name in values}, [values])
    (found,), (expected,) = fl.read_mds(tmp_path, indexed=indexed, allow_pickle=True), mosaic_reads(tmp_path)

    def plain(name, value):
        if isinstance(value, list):
            return [plain(name, each) for each in value]
        if isinstance(value, bytes) and name != "bytes":
            value = Image.open(io.BytesIO(value))
        if isinstance(value, Image.Image | np.ndarray):
            return np.asarray(value).dtype, np.asarray(value).tolist()
        return type(value), value

    assert list(found) == list(expected)
    assert [plain(*pair) for pair in found.items()] == [plain(*pair) for pair in expected.items()]


@both_ways
@pytest.mark.parametrize("compression", [None, "zstd", "gz", "bz2", "br:1", "snappy"])
def test_shards_are_read_by_their_folder_their_index_or_their_names(tmp_path, indexed, compression):
    write_mds(tmp_path, COLUMNS, SAMPLES, compression=compression, size_limit=500)
    assert len(os.listdir(tmp_path)) > 3
    for name in ("", "index.json", "shard.*"):
        assert list(fl.read_mds(tmp_path / name, indexed=indexed)) == SAMPLES


@both_ways
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_lanes_share_the_shards_and_resume(tmp_path, indexed, compression):
    write_mds(tmp_path, COLUMNS, SAMPLES, compression=compression, size_limit=700)
    assert check_pipe(fl.read_mds(tmp_path, indexed=indexed), workers=0, lanes=3, cuts=5) == SAMPLES


def test_a_shard_kept_packed_and_unpacked_or_listed_by_two_indexes_is_read_once(tmp_path):
    for part, samples in enumerate((SAMPLES[:10], SAMPLES[10:])):
        write_mds(tmp_path / str(part), COLUMNS, samples, compression="gz")
    import gzip

    (tmp_path / "0/shard.00000.mds").write_bytes(gzip.decompress((tmp_path / "0/shard.00000.mds.gz").read_bytes()))
    assert list(fl.read_mds(tmp_path)) == SAMPLES
    shards = [json.loads((tmp_path / f"{part}/index.json").read_text())["shards"][0] for part in range(2)]
    for part, shard in enumerate(shards):
        for data in ("raw_data", "zip_data"):
            shard[data]["basename"] = f"{part}/{shard[data]['basename']}"
    (tmp_path / "index.json").write_text(json.dumps({"shards": shards, "version": 2}))
    assert list(fl.read_mds(tmp_path)) == SAMPLES


@both_ways
def test_pickles_are_refused_unless_allowed_or_left_out(tmp_path, indexed):
    write_mds(tmp_path, {"n": "int", "thing": "pkl"}, [{"n": 1, "thing": {2}}])
    with pytest.raises(fl.DataError, match="allow_pickle=True"):
        list(fl.read_mds(tmp_path, indexed=indexed))
    assert list(fl.read_mds(tmp_path, indexed=indexed, columns=["n"])) == [{"n": 1}]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda shard: shard["raw_data"].update(basename="../other.mds"), "not a plain name within its folder"),
        (lambda shard: shard["raw_data"].update(basename="gone.mds"), "gone.mds is missing"),
        (lambda shard: shard.update(samples=29), "has 30 samples, where index.json says 29"),
        (lambda shard: shard.update(format="csv"), "in the format 'csv'"),
        (lambda shard: shard.pop("samples"), "lacks 'samples'"),
    ],
)
@both_ways
def test_an_index_that_does_not_fit_is_refused(tmp_path, indexed, edit, message):
    path = write_mds(tmp_path, COLUMNS, SAMPLES) / "index.json"
    edit((index := json.loads(path.read_text()))["shards"][0])
    path.write_text(json.dumps(index))
    with pytest.raises((fl.DataError, FileNotFoundError), match=message):
        list(fl.read_mds(tmp_path, indexed=indexed))


def test_a_bad_sample_costs_only_itself_and_a_cut_shard_only_its_own(tmp_path):
    write_mds(tmp_path, COLUMNS, [{"n": 0, "text": "a"}, {"n": 1, "text": b"\xff"}, {"n": 2, "text": "c"}])
    assert [sample["n"] for sample in fl.read_mds(tmp_path, on_error="skip")] == [0, 2]
    with pytest.raises(fl.DataError, match="sample 1: its column 'text'") as caught:
        list(fl.read_mds(tmp_path, on_error="skip", indexed=True))
    assert "cannot skip" in "".join(caught.value.__notes__)
    os.truncate(tmp_path / "shard.00000.mds", 100)
    assert len(fl.read_mds(tmp_path, on_error="skip", indexed=True)) == 0


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("compression", [None, "zstd", "br:1", "snappy"])
def test_a_damaged_shard_gives_what_mosaic_reads_or_an_error(tmp_path, indexed, compression):
    columns = COLUMNS | {"ids": "ndarray"}
    samples = [sample | {"ids": np.arange(1, 3, dtype="uint8")} for sample in SAMPLES[:5]]
    (path,) = write_mds(tmp_path, columns, samples, compression=compression).glob("shard*")
    sound, rng = path.read_bytes(), random.Random(0)
    for _ in range(300):
        at = rng.randrange(len(sound))
        flipped = sound[:at] + bytes([sound[at] ^ 1 << rng.randrange(8)]) + sound[at + 1 :]
        path.write_bytes(content := rng.choice([flipped, flipped, sound[:at]]))
        try:
            found = list(fl.read_mds(tmp_path, indexed=indexed))
        except fl.DataError as error:
            assert path.name in str(error)
            continue
        if repr(found) != repr([dict(sorted(sample.items())) for sample in samples]):
            from streaming.base.compression import decompress

            (raw := tmp_path / "shard.00000.mds").write_bytes(decompress(compression, content))
            assert repr(found) == repr(mosaic_reads(tmp_path))
            raw.unlink()


def test_a_shuffled_listing_of_a_folder_shuffles_the_shards_that_its_index_names(tmp_path):
    write_mds(tmp_path, COLUMNS, SAMPLES, size_limit=300)
    found = list(fl.read_mds(fl.files(tmp_path).shuffle()))
    assert found != SAMPLES and sorted(found, key=lambda sample: sample["n"]) == SAMPLES


@pytest.mark.parametrize("indexed", [False, True])
def test_a_compressed_shard_that_unpacks_to_more_than_its_samples_is_refused(tmp_path, indexed):
    (shard,) = write_mds(tmp_path, {"n": "int"}, [{"n": 1}], compression="gz").glob("shard*")
    shard.write_bytes(gzip.compress(gzip.decompress(shard.read_bytes()) + b"more"))
    with pytest.raises(fl.DataError, match="goes on after its last sample"):
        list(fl.read_mds(tmp_path, indexed=indexed))
