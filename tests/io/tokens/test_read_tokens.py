import gc
import os
import random
import shutil
import struct

import numpy as np
import pytest

import feedline as fl
from feedline.io.indexing import files
from feedline.io.tokens import format, megatron
from feedline.testing import check_pipe
from tests.io.tokens import references
from tests.io.tokens.references import read_megatron, write_megatron
from tests.resuming import cut, rest


def lists(pipe):
    return [tokens.tolist() for tokens in pipe]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("multimodal", [False, True])
def test_documents_are_those_that_megatron_wrote(tmp_path, monkeypatch, dtype, multimodal):
    monkeypatch.setattr(format, "_PAGE_DOCUMENTS", 3)
    monkeypatch.setattr(megatron, "_PIECE", 2)
    rng = random.Random(0)
    documents = [[rng.choices(range(99), k=rng.randrange(4)) for _ in range(rng.randrange(4))] for _ in range(20)]
    path = write_megatron(tmp_path / "a", documents, dtype, multimodal=multimodal)
    pipe = fl.read_tokens(path)
    assert lists(pipe) == [[token for sequence in document for token in sequence] for document in documents]
    assert (len(pipe), {tokens.dtype for tokens in pipe}) == (20, {np.dtype(dtype)})


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "a", "a.*", ""])
def test_a_pair_is_read_once_however_it_is_named(tmp_path, name):
    write_megatron(tmp_path / "a", [[[1, 2]], [[3]]])
    assert lists(fl.read_tokens(tmp_path / name)) == [[1, 2], [3]]


@pytest.mark.parametrize(("closed", "expected"), [(0, [[1], [2], [3], [4]]), (2, [[1, 2], [3], [4]])])
def test_sequences_that_no_document_closes_are_documents(tmp_path, closed, expected):
    import torch

    builder = references.megatron().IndexedDatasetBuilder(str(tmp_path / "a.bin"))
    for token in range(1, 5):
        builder.add_item(torch.tensor([token]))
        if token == closed:
            builder.end_document()
    builder.finalize(str(tmp_path / "a.idx"))
    assert lists(fl.read_tokens(tmp_path)) == expected


@pytest.mark.parametrize(("length", "overlap"), [(1, 0), (4, 0), (4, 1), (4, 3), (10, 2)])
def test_windows_are_whole_and_stay_within_a_file(tmp_path, length, overlap):
    parts = [list(range(10)), [], [50, 51, 52], list(range(100, 123))]
    for number, part in enumerate(parts):
        np.array(part, "uint32").tofile(tmp_path / f"{number}.bin")
    expected = [part[at : at + length] for part in parts for at in range(0, len(part) - length + 1, length - overlap)]
    assert lists(fl.read_tokens(tmp_path, dtype="uint32", length=length, overlap=overlap)) == expected


def test_headers_are_recognised_or_passed_over(put, tmp_path):
    tokens = np.arange(6, dtype="uint16")
    np.save(tmp_path / "a.npy", tokens)
    np.save(tmp_path / "rows.npy", tokens.astype(">i4").reshape(2, 3))
    llmc = put("b.bin", struct.pack("<III", 20240520, 1, 6).ljust(1024, b"\0") + tokens.tobytes())
    for pipe in (
        fl.read_tokens(tmp_path / "a.npy", length=3),
        fl.read_tokens(tmp_path / "rows.npy"),
        fl.read_tokens(llmc, length=3),
        fl.read_tokens(llmc, length=3, dtype="uint16"),
        fl.read_tokens(llmc, length=3, dtype="uint16", offset=1024),
        fl.read_tokens(put("olmo.npy", tokens.tobytes()), length=3, dtype=np.uint16),
        fl.read_tokens(put("c", b"abc" + tokens.tobytes()), length=3, dtype="uint16", offset=3),
    ):
        assert lists(pipe) == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("scan", [2, 3, 1000])
def test_end_token_ends_a_document_and_so_does_the_file(tmp_path, monkeypatch, scan):
    monkeypatch.setattr(format, "_SCAN_TOKENS", scan)
    np.save(tmp_path / "a.npy", np.array([0, 1, 2, 3, 4, 0, 0, 5], "int32"))
    np.save(tmp_path / "b.npy", np.array([6, 0], "uint16"))
    assert lists(fl.read_tokens(tmp_path, end_token=0)) == [[0], [1, 2, 3, 4, 0], [0], [5], [6, 0]]


def test_documents_shuffle_split_and_resume_on_workers(tmp_path):
    paths = fl.write_shards([[n] * (n % 4) for n in range(30)], tmp_path / "{}.bin", max_items=7)
    found = check_pipe(fl.read_tokens(paths).shuffle().map(np.ndarray.tolist), workers=2, lanes=2, cuts=3)
    assert found == [[n] * (n % 4) for n in fl.items(range(30)).shuffle()]


def test_an_item_names_its_file_and_document(tmp_path):
    paths = fl.write_shards([[1], [2], [3]], tmp_path / "{}.bin", max_items=2)
    with pytest.raises(ZeroDivisionError) as caught:
        list(fl.read_tokens(paths).map(lambda tokens: 1 / (int(tokens[0]) - 3)))
    assert "1.bin, record 0" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.bin", bytes(4), {"length": 1}, "no .idx beside it.*\n.*dtype="),
        ("a.npy", bytes(4), {"length": 1}, "no NumPy header"),
        ("a.bin", bytes(5), {"length": 1, "dtype": "uint16"}, "5 bytes, which is not a whole number of uint16"),
        ("a.bin", bytes(4), {"length": 1, "dtype": "uint16", "offset": 6}, "after offset=6"),
        ("a.bin", bytes(4), {"dtype": "uint16"}, "Pass end_token="),
        ("a.bin", bytes(4), {"dtype": "uint16", "end_token": 70_000}, "cannot occur"),
        ("a.bin", bytes(4), {"dtype": "float32", "length": 1}, "integer type"),
        ("a.bin", bytes(4), {"dtype": "uint16", "length": 2, "overlap": 2}, "overlap=2"),
        ("a.bin", bytes(4), {"dtype": "uint16", "length": 2, "end_token": 0}, "Pass one of them"),
        ("a.bin.gz", b"\x1f\x8b\x08\0", {"dtype": "uint16", "length": 1}, "compressed with gzip"),
        ("meta.json", b"{}", {"dtype": "uint16", "length": 1}, "does not look like a file of tokens"),
        ("a.idx", b"", {}, "has no .*a.bin beside it"),
    ],
)
def test_what_cannot_be_read_says_why(put, name, content, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError, fl.DataError), match=message):
        fl.read_tokens(put(name, content), **options)


def test_an_index_or_a_type_that_does_not_fit_the_data_is_refused(tmp_path):
    path = write_megatron(tmp_path / "a", [[[1, 2]], [[3]]])
    with pytest.raises(ValueError, match="holds uint16, and dtype is int32"):
        fl.read_tokens(path, dtype="int32")
    with pytest.raises(fl.DataError, match="more than max_record_bytes=3"):
        list(fl.read_tokens(path, max_record_bytes=3))
    os.truncate(path, 4)
    with pytest.raises(fl.DataError, match=r"a\.idx does not match .*a\.bin"):
        fl.read_tokens(path, length=1)


def test_a_length_that_no_file_reaches_is_pointed_out(put):
    with pytest.warns(UserWarning, match="no file has length=3 tokens"):
        fl.read_tokens(put("a", bytes(4)), dtype="uint16", length=3)


def test_a_state_follows_a_copy_and_notices_swapped_files(tmp_path):
    (old := tmp_path / "old").mkdir()
    for number in range(2):
        np.arange(number, 9000 + number, dtype="uint16").tofile(old / f"{number}.bin")

    def pipe(folder):
        return fl.read_tokens(folder, dtype="uint16", length=900).shuffle().map(np.ndarray.tolist)

    seen, state = cut(pipe(old), 5)
    new = shutil.copytree(old, tmp_path / "new", copy_function=shutil.copy)
    assert seen + rest(pipe(new), state) == list(pipe(old))
    shutil.copy(old / "0.bin", new / "1.bin")
    shutil.copy(old / "1.bin", new / "0.bin")
    with pytest.raises(fl.StateError):
        rest(pipe(new), state)


def test_a_touched_file_is_read_on_and_a_rewritten_one_is_not(put):
    pipe = fl.read_tokens(path := put("a", bytes([1, 2])), dtype="uint8", length=1)
    os.utime(path, (1, 1))
    assert lists(pipe) == [[1], [2]]
    put("a", bytes([2, 1]))
    os.utime(path, (2, 2))
    with pytest.raises(fl.DataError, match="has changed"):
        list(pipe)


def test_all_sources_together_keep_few_files_open(tmp_path, monkeypatch):
    monkeypatch.setattr(files.FileCaches.__init__, "__defaults__", (4,))
    for number in range(40):
        np.full(2, number, "uint8").tofile(tmp_path / f"{number // 10}-{number}")
    sources = [fl.read_tokens(tmp_path / f"{n}-*", dtype="uint8", length=1).shuffle() for n in range(4)]
    gc.collect()  # What earlier tests left open must not close in the middle of this one.
    before = len(os.listdir("/dev/fd"))
    found = [(int(item[0]), len(os.listdir("/dev/fd")) - before) for item in sources[0].mux(*sources[1:])]
    assert sorted(token for token, _ in found) == sorted(2 * list(range(40)))
    assert (max(more for _, more in found), len(os.listdir("/dev/fd"))) == (4, before)


def test_a_damaged_index_gives_the_right_documents_or_an_error(tmp_path):
    """Only a boundary between documents can change unnoticed, since nothing else in the files says where it was."""
    documents = [[[1, 2], [3]], [[4]], [[5, 6, 7]], [[8], [9]]]
    path, idx = write_megatron(tmp_path / "a", documents), tmp_path / "a.idx"
    sound, expected = idx.read_bytes(), read_megatron(path)
    boundaries = len(sound) - 8 * 5
    edits = [(at, sound[:at]) for at in range(len(sound))]
    edits += [
        (at, sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :]) for at in range(len(sound)) for bit in (1, 128)
    ]
    refused = 0
    for at, content in edits:
        idx.write_bytes(content)
        try:
            found = lists(fl.read_tokens(path))
        except fl.DataError as error:
            assert "a.idx" in str(error)
            refused += 1
        else:
            assert found == expected or (at >= boundaries and found == read_megatron(path))
    assert refused > 0.95 * len(edits)


def test_a_damaged_npy_header_gives_what_numpy_reads_or_an_error(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(12, dtype="uint16").reshape(3, 4))
    sound, rng = path.read_bytes(), random.Random(0)
    for _ in range(300):
        at = rng.randrange(6, 80)
        path.write_bytes(sound[:at] + bytes([rng.choice(b"0129-(),'<>iuf \0\xff")]) + sound[at + 1 :])
        try:
            found = lists(fl.read_tokens(path, length=1))
        except fl.DataError as error:
            assert "a.npy" in str(error)
        else:
            assert found == np.load(path).reshape(-1, 1).tolist()


def test_a_pair_that_does_not_match_can_be_skipped(tmp_path):
    paths = fl.write_shards([[1], [2], [3]], tmp_path / "{}.bin", max_items=1)
    os.truncate(paths[1], 2)
    loader = fl.Loader(fl.read_tokens(tmp_path, on_error="skip"))
    assert (lists(loader), loader.stats()["skips"]) == ([[1], [3]], 1)


def test_an_end_token_that_never_comes_is_pointed_out(put):
    with pytest.warns(UserWarning, match="end_token=7 ends no document"):
        list(fl.read_tokens(put("a", bytes(2**20 + 1)), dtype="uint8", end_token=7))
