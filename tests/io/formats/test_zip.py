import io
import zipfile

import pytest

import feedline as fl
from feedline.io.formats.zip import Zip
from tests.io.sample_files import read_until_error, zip_bytes


def test_files_come_in_order_without_folders_and_below_the_archive(put):
    members = [("z.txt", b"1"), ("d/", b""), ("__MACOSX/._z.txt", b""), ("../é.txt", b"2")]
    path = put("a.zip", zip_bytes(members, zipfile.ZIP_DEFLATED))
    assert list(fl.read_zip(path)) == [(f"{path}/z.txt", b"1"), (f"{path}/é.txt", b"2")]


def test_a_damaged_or_oversized_member_is_skipped_alone(put):
    path = put("a.zip", zip_bytes([("a", b"one"), ("b", b"two"), ("c", bytes(99)), ("d", b"")]).replace(b"two", b"TWO"))
    with pytest.raises(fl.DataError, match=r"a\.zip, member b at byte 34: .*CRC"):
        list(fl.read_zip(path))
    assert [data for _, data in fl.read_zip(path, on_error="skip", max_record_bytes=9)] == [b"one", b""]


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_any_cut_or_changed_byte_gives_sound_data_or_a_data_error(compression):
    content = zip_bytes([("a", b"abc" * 20)], compression)
    for at in range(len(content)):
        assert read_until_error(Zip().records(io.BytesIO(content[:at])))[1] is not None
        found, error = read_until_error(Zip().records(io.BytesIO(content[:at] + b"\xf7" + content[at + 1 :])))
        assert [data for _, data in found] == ([] if error else [b"abc" * 20])
