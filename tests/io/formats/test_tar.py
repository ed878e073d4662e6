import io
import logging
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.io.formats.tar import Tar, WebDataset
from tests.io.sample_files import by_rank, read_until_error, tar_bytes

SAMPLES = [("a.txt", b"A" * 600), ("a.cls", b"1"), ("b.txt", b"B" * 600), ("b.cls", b"2")]
_PART = st.text("abé☃_- ", min_size=1, max_size=40)
_MEMBERS = st.lists(
    st.tuples(st.lists(_PART, min_size=1, max_size=4).map("/".join), st.binary(max_size=1100)), max_size=5
)
_FORMATS = st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])


def _written(members, format):
    try:
        return tar_bytes(members, format)
    except ValueError:  # USTAR has no room for some names.
        return tar_bytes(members, tarfile.PAX_FORMAT)


@settings(max_examples=100)
@given(_MEMBERS, _FORMATS)
def test_members_are_those_that_tarfile_wrote(members, format):
    found = Tar().records(io.BytesIO(_written(members, format)), "t")
    assert list(found) == [(f"t/{name}", data) for name, data in members]


@settings(max_examples=150)
@given(_MEMBERS, _FORMATS, st.data())
def test_a_changed_byte_gives_an_error_or_what_tarfile_reads(members, format, data):
    content = bytearray(_written(members, format))
    content[data.draw(st.integers(0, len(content.rstrip(b"\0")) + 1023))] ^= data.draw(st.integers(1, 255))
    found, error = read_until_error(Tar().records(io.BytesIO(content), "t"))
    read_until_error(WebDataset().records(io.BytesIO(content), "t"))
    if error is None:
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            expected = [archive.extractfile(member).read() for member in archive if member.isfile()]
        assert [data for _, data in found] == expected
    else:
        assert "byte" in str(error)


def test_every_cut_is_an_error_and_no_sample_comes_in_part():
    content = tar_bytes(SAMPLES)
    for cut in [*range(0, 6144, 64), 6143]:
        samples, error = read_until_error(WebDataset().records(io.BytesIO(content[:cut]), "t"))
        assert error is not None
        assert [(s["txt"], s["cls"]) for s in samples] == [(b"A" * 600, b"1")][: cut >= 3072]


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        (3100, "ends inside member b.txt, at byte 3,100"),
        (2600, "ends inside a header, at byte 2,600"),
        (2560, "ends at byte 2,560, with no end marker"),
    ],
)
def test_a_cut_archive_names_file_and_offset_or_is_skipped(put, cut, message):
    paths = [put("cut.tar", tar_bytes(SAMPLES)[:cut]), put("next.tar", tar_bytes([("z.txt", b"")]))]
    with pytest.raises(fl.DataError, match=f"cut.tar {message}"):
        list(fl.read_webdataset(paths))
    assert [data for _, data in fl.read_tar(paths, on_error="skip")] == [b"A" * 600, b"1", b""]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tar: tar[:2560] + b"c" + tar[2561:], "damaged header at byte 2,560"),
        (lambda tar: tar[:2560] + bytes(1536) + tar[4096:], "zeros in place of a header at byte 2,560"),
        (lambda tar: tar[:2560] + bytes(3 << 20), "only zeros for a long way from byte 2,560"),
        (lambda tar: b"<html>Not found</html>" * 50, "is not a tar archive"),
    ],
)
def test_damage_is_never_taken_for_the_end(put, change, message):
    with pytest.raises(fl.DataError, match=message):
        list(fl.read_tar(put("a.tar", change(tar_bytes(SAMPLES)))))


def test_joined_archives_are_read_to_the_end(put):
    path = put("a.tar", tar_bytes(SAMPLES[:2]) + tar_bytes(SAMPLES[2:]))
    assert [sample["__key__"] for sample in fl.read_webdataset(path)] == ["a", "b"]


def test_sizes_in_base_256_and_in_pax_headers_are_read(put):
    plain = bytearray(tar_bytes([("a", b"123")]))
    plain[124:136], plain[148:156] = b"\x80" + (3).to_bytes(11, "big"), b" " * 8
    plain[148:156] = b"%06o\0 " % sum(plain[:512])
    member = tarfile.TarInfo("b")
    member.pax_headers = {"size": "2"}
    extended = member.tobuf(tarfile.PAX_FORMAT) + b"45".ljust(1536, b"\0")
    assert [data for _, data in fl.read_tar([put("a", plain), put("b", extended)])] == [b"123", b"45"]


@pytest.mark.parametrize("format", ["v7", "ustar", "gnu", "posix"])
def test_what_the_tar_program_writes_is_read(put, tmp_path, format, caplog):
    name = "d" * (5 if format == "v7" else 95) + "/sample.txt"
    put(f"tree/{name}", "text")
    (tmp_path / "tree/link.txt").symlink_to("elsewhere")
    subprocess.run(["tar", f"--format={format}", "-cf", "a.tar", "tree"], cwd=tmp_path, check=True)
    with caplog.at_level(logging.WARNING):
        assert list(fl.read_tar(tmp_path / "a.tar")) == [(f"{tmp_path}/a.tar/tree/{name}", b"text")]
    assert "holds links, such as tree/link.txt" in caplog.text


def test_samples_are_grouped_as_webdataset_groups_them(put):
    import webdataset.tariterators as theirs

    names = ["v1.0/a.JPG", "v1.0/a.seg.png", "README", "__meta__/x.txt", "./b.txt", "./b.cls", "_c.txt", "v1.0/a.txt"]
    path = put("a.tar", tar_bytes((name, name.encode()) for name in names))
    with open(path, "rb") as file:
        expected = list(theirs.group_by_keys(theirs.tar_file_expander([{"url": path, "stream": file}])))
    assert len(expected) == 4
    assert list(fl.read_webdataset(path)) == expected


def test_a_shard_whose_members_make_no_sample_is_pointed_out(put, caplog):
    assert list(fl.read_webdataset(put("a.tar", tar_bytes([("0001", b"x")])))) == []
    assert "a.tar has no sample, only members such as 0001" in caplog.text


def test_the_hidden_files_of_macos_do_not_break_a_sample_up(put):
    path = put("a.tar", tar_bytes([("d/._a.jpg", b""), ("d/a.jpg", b"1"), ("d/._a.cls", b""), ("d/a.cls", b"2")]))
    assert list(fl.read_webdataset(path)) == [{"__key__": "d/a", "__url__": path, "jpg": b"1", "cls": b"2"}]


@pytest.mark.parametrize(("extra", "message"), [(("a.TXT", b""), "second member"), (("a.x", bytes(701)), "max_record")])
def test_a_bad_member_costs_its_whole_sample_and_no_more(put, extra, message):
    path = put("a.tar", tar_bytes([SAMPLES[0], extra, *SAMPLES[1:]]))
    with pytest.raises(fl.DataError, match=message):
        list(fl.read_webdataset(path, max_record_bytes=700))
    assert [s["__key__"] for s in fl.read_webdataset(path, max_record_bytes=700, on_error="skip")] == ["b"]


def test_a_member_s_path_stays_below_its_archive(put):
    path = put("a.tar", tar_bytes([("../../x", b""), ("/etc/y", b""), ("./d/../z", b"")]))
    assert [name for name, _ in fl.read_tar(path)] == [f"{path}/x", f"{path}/etc/y", f"{path}/z"]


def test_lanes_do_not_mistake_archives_inside_members_for_members(put):
    inner = tar_bytes((f"inner{n}", bytes(40_000)) for n in range(4))
    path = put("a.tar", tar_bytes((f"{n}.tar", inner) for n in range(9)))
    names = [name for part in by_rank(fl.read_tar(path), 4) for name, _ in part]
    assert names == [f"{path}/{n}.tar" for n in range(9)]


def test_a_boundary_that_turns_out_false_is_an_error_that_cannot_be_skipped(put):
    path = put("a.tar", tar_bytes([("only.tar", tar_bytes((f"inner{n}", bytes(10_000)) for n in range(150)))]))
    with pytest.raises(fl.FeedlineError, match="sharding_filter"):
        by_rank(fl.read_tar(path, on_error="skip"), 2)
    assert list(map(len, by_rank(fl.read_tar(path).sharding_filter(), 2))) == [1, 0]
