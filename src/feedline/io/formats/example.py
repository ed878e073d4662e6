"""TensorFlow's `Example` and `SequenceExample` messages, parsed by protobuf from a description of their wire form."""

from collections.abc import Callable
from functools import cache
from typing import Any

from feedline.core.extras import require
from feedline.io.formats.format import MAX_MEMBER_BYTES

# For each message, its fields in the order of their numbers: (name, type, repeated). A map is a list of entries on
# the wire, and an Example is a SequenceExample without the second field.
_MESSAGES = {
    "Bytes": [("value", "TYPE_BYTES", True)],
    "Floats": [("value", "TYPE_FLOAT", True)],
    "Integers": [("value", "TYPE_INT64", True)],
    "Feature": [("bytes", "Bytes", False), ("float32", "Floats", False), ("int64", "Integers", False)],
    "NamedFeature": [("name", "TYPE_STRING", False), ("feature", "Feature", False)],
    "Features": [("entries", "NamedFeature", True)],
    "Steps": [("features", "Feature", True)],
    "NamedSteps": [("name", "TYPE_STRING", False), ("steps", "Steps", False)],
    "Sequences": [("entries", "NamedSteps", True)],
    "Example": [("features", "Features", False), ("sequences", "Sequences", False)],
}


# An integer can be one byte on the wire, and a string or a feature two. Parsed, they take 30 to 100 times that. So a
# record may have one of them for so many bytes of `max_record_bytes`. A lower limit leaves the default's counts.
_BYTES_FOR_AN_INTEGER = 16
_BYTES_FOR_A_FIELD = 512
_CONTINUED = bytes(range(128, 256))


class TooManyValues(ValueError):
    pass


@cache
def example_parser() -> Callable[..., dict[str, Any]]:
    """Return `parse(data, limit)`, which gives a record's features by name, or raises `ValueError`.

    A feature is a list of bytes, or a NumPy array of float32 or int64. A sequence is a list of such features.
    """
    import numpy as np

    from_bytes = _example_class().FromString
    decode_error = require("google.protobuf.message", "tfrecord", "TFRecord").DecodeError

    def values(feature: Any) -> Any:
        kind = feature.WhichOneof("kind")
        if kind is None:
            return []
        stored = getattr(feature, kind).value[:]
        return stored if kind == "bytes" else np.array(stored, kind)

    def parse(data: bytes, limit: int) -> dict[str, Any]:
        budget = max(limit, MAX_MEMBER_BYTES)
        if len(data) * _BYTES_FOR_A_FIELD > 2 * budget and _spend(memoryview(data), "Example", budget) < 0:
            most = (
                f"{budget // _BYTES_FOR_AN_INTEGER:,} integers or {budget // _BYTES_FOR_A_FIELD:,} strings and features"
            )
            raise TooManyValues(f"the record holds more than {most}, the most that max_record_bytes allows")
        try:
            example = from_bytes(data)
        except decode_error as error:
            raise ValueError(str(error)) from None
        if data and not example.ListFields():
            raise ValueError("The message has none of an Example's fields.")
        record = {entry.name: values(entry.feature) for entry in example.features.entries}
        for entry in example.sequences.entries:
            if entry.name in record:
                raise ValueError(f"{entry.name} is both a feature and a sequence.")
            record[entry.name] = list(map(values, entry.steps.features))
        return record

    return parse


def _spend(data: memoryview, message: str, budget: int) -> int:
    """Walk a message without building it, and return what is left of the budget, or less than 0 once that is spent."""
    fields, at = _MESSAGES[message], 0
    while at < len(data) and budget >= 0:
        tag, at = _varint(data, at)
        budget -= _BYTES_FOR_A_FIELD
        if tag & 7 == 0:
            at = _varint(data, at)[1]
        elif tag & 7 != 2:
            at += {1: 8, 5: 4}.get(tag & 7, 0)
        else:
            length, at = _varint(data, at)
            kind = fields[(tag >> 3) - 1][1] if 0 < tag >> 3 <= len(fields) else None
            if kind in _MESSAGES:
                budget = _spend(data[at : at + length], kind, budget)
            elif kind == "TYPE_INT64":
                budget -= _BYTES_FOR_AN_INTEGER * len(bytes(data[at : at + length]).translate(None, _CONTINUED))
            at += length
    return budget


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise ValueError("A number in the message is cut.")


def _example_class() -> Any:
    descriptors, pools, factory = (
        require(f"google.protobuf.{module}", "tfrecord", "TFRecord")
        for module in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (name, kind, repeated) in enumerate(fields, 1):
            typed = {"type": "TYPE_MESSAGE", "type_name": f".{kind}"} if kind in _MESSAGES else {"type": kind}
            message.field.add(
                name=name, number=number, label=f"LABEL_{'REPEATED' if repeated else 'OPTIONAL'}", **typed
            )
        if message_name == "Feature":
            message.oneof_decl.add(name="kind")
            for field in message.field:
                field.oneof_index = 0
    # A pool of its own, so that nothing clashes with TensorFlow's definitions in the same process.
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
