"""TensorFlow's `Example` and `SequenceExample` messages, parsed by protobuf from a description of their wire form."""

from collections.abc import Callable
from functools import cache
from typing import Any

from feedline.core.extras import require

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


@cache
def example_parser() -> Callable[[bytes], dict[str, Any]]:
    """Return a function that gives a record's features by name, or raises `ValueError`.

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

    def parse(data: bytes) -> dict[str, Any]:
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
