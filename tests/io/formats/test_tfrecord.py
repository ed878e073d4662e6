import io
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tfrecord import TFRecordWriter

import feedline as fl
from feedline.io.formats.tfrecord import TFRecord
from tests.io.sample_files import read_until_error, tfrecord_bytes

_FEATURE = st.one_of(
    st.tuples(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4), st.just("int")),
    st.tuples(st.lists(st.floats(width=32, allow_nan=False), max_size=4), st.just("float")),
    st.tuples(st.lists(st.binary(max_size=9), max_size=3), st.just("byte")),
)


@settings(max_examples=60)
@given(st.lists(st.dictionaries(st.text(max_size=4), _FEATURE, max_size=3), max_size=3))
def test_examples_are_those_that_another_writer_wrote(examples):
    content = tfrecord_bytes(map(TFRecordWriter.serialize_tf_example, examples))
    found = [
        {name: (list(values), getattr(values, "dtype", None)) for name, values in example.items()}
        for example in TFRecord().records(io.BytesIO(content))
    ]
    types = {"int": np.int64, "float": np.float32, "byte": None}
    assert found == [{name: (values, types[kind]) for name, (values, kind) in e.items()} for e in examples]


@settings(max_examples=150)
@given(st.lists(st.binary(max_size=20), min_size=1, max_size=4), st.data())
def test_a_changed_byte_or_a_cut_never_gives_a_wrong_record(records, data):
    content = bytearray(tfrecord_bytes(records))
    at = data.draw(st.integers(0, len(content) - 1))
    ends = [len(tfrecord_bytes(records[:count])) for count in range(len(records) + 1)]
    sound = records[: sum(end <= at for end in ends) - 1]

    found, error = read_until_error(TFRecord(raw=True).records(io.BytesIO(content[:at])))
    assert (found, error is None) == (sound, at in ends)
    content[at] ^= data.draw(st.integers(1, 255))
    found, error = read_until_error(TFRecord(raw=True).records(io.BytesIO(content)))
    assert (found, "byte" in str(error)) == (sound, True)


def test_a_sequence_example_gives_a_list_for_each_sequence(put):
    record = TFRecordWriter.serialize_tf_sequence_example({"id": (b"a", "byte")}, {"steps": ([[1, 2], [3]], "int")})
    (example,) = fl.read_tfrecord(put("a", tfrecord_bytes([record])))
    assert (example["id"], [step.tolist() for step in example["steps"]]) == ([b"a"], [[1, 2], [3]])


def test_a_bad_or_oversized_record_is_skipped_alone(put):
    content = tfrecord_bytes([b"one", b"two", bytes(99), b"four"]).replace(b"two", b"TWO")
    assert list(fl.read_tfrecord(put("a", content), raw=True, on_error="skip", max_record_bytes=9)) == [b"one", b"four"]


@pytest.mark.parametrize("record", [b"plain text", b"\x18\x01"])
def test_a_record_that_is_no_example_names_the_option(put, record):
    with pytest.raises(fl.DataError, match="raw=True"):
        list(fl.read_tfrecord(put("a", tfrecord_bytes([record]))))


def test_zlib_is_recognised_and_a_length_that_looks_like_gzip_is_not(put):
    assert list(fl.read_tfrecord(put("a", zlib.compress(tfrecord_bytes([b"one"]))), raw=True)) == [b"one"]
    assert list(fl.read_tfrecord(put("b", tfrecord_bytes([bytes(0x088B1F)])), raw=True)) == [bytes(0x088B1F)]
