"""How items become the content of a tar, JSON Lines or Parquet file."""

import base64
from collections.abc import Mapping
from typing import Any, BinaryIO

from feedline.core.buffers import size_of
from feedline.core.extras import require
from feedline.io.fields import encode_field, to_json
from feedline.io.formats.tar import split_name
from feedline.io.formats.tar_members import HEADER_BYTES, RECORD_BYTES

_GROUP_BYTES = 1 << 25
_GROUP_ROWS = 1 << 16


class Encoder:
    """Writes the shards of one call, one after the other."""

    overhead = 0
    """The bytes that a shard needs beyond its items."""
    companion: str | None = None
    """The extension of a second file that each shard has."""

    def prepare(self, item: Any, number: int) -> tuple[Any, int]:
        """Check and encode an item, and say how many bytes it takes."""
        raise NotImplementedError

    def write(self, file: BinaryIO, prepared: Any, size: int) -> None:
        file.write(prepared)

    def finish(self, file: BinaryIO, size: int, room: float) -> None:
        """End a shard that has `size` bytes so far, its overhead included, and room for `room` more."""

    def write_companion(self, file: BinaryIO) -> None:
        """Write the second file of the shard that was just finished."""

    def abandon(self) -> None:
        """Let go of the file, which will not be kept."""

    def learned(self) -> str | None:
        """What earlier shards have settled for the later ones, such as a type. A resumed job hands it to `recall`."""
        return None

    def recall(self, learned: str) -> None:
        pass


class JsonLinesEncoder(Encoder):
    def prepare(self, item: Any, number: int) -> tuple[Any, int]:
        line = to_json(item) + b"\n"
        return line, len(line)


class TarEncoder(Encoder):
    """Members have no time or owner, so the same samples always give the same bytes."""

    overhead = 2 * HEADER_BYTES

    def __init__(self) -> None:
        self._last_key: str | None = None

    def prepare(self, item: Any, number: int) -> tuple[Any, int]:
        import tarfile

        fields = _fields(item)
        key = str(item.get("__key__", f"{number:09d}"))
        if key == self._last_key:
            raise ValueError(f"Two samples in a row have the key {key!r}, and would be read as one.\nMake keys unique.")
        self._last_key = key
        pieces = []
        for extension, value in fields.items():
            member = tarfile.TarInfo(_member_name(key, extension))
            data = encode_field(extension, value)
            member.size = len(data)
            pieces += [member.tobuf(tarfile.PAX_FORMAT, "utf-8"), data, bytes(-len(data) % HEADER_BYTES)]
        sample = b"".join(pieces)
        return sample, len(sample)

    def finish(self, file: BinaryIO, size: int, room: float) -> None:
        padding = -size % RECORD_BYTES
        file.write(bytes(self.overhead + (padding if padding <= room else 0)))


def _fields(item: Any) -> dict[str, Any]:
    if not isinstance(item, Mapping) or not all(isinstance(name, str) for name in item):
        raise TypeError(f'A tar shard holds dicts by extension, such as {{"txt": "..."}}, not {type(item).__name__}.')
    fields = {name: value for name, value in item.items() if not (name.startswith("__") and name.endswith("__"))}
    if not fields:
        raise ValueError("The sample has no field, so nothing of it would be stored.")
    if len({name.lower() for name in fields}) < len(fields):
        raise ValueError(f"The fields {list(fields)} differ only in case, which readers ignore.\nRename one.")
    return fields


def _member_name(key: str, extension: str) -> str:
    name = f"{key}.{extension}"
    folders = name.replace("\\", "/").split("/")
    if ".." in folders or not folders[0] or name[1:2] == ":" or "\0" in name:
        raise ValueError(f"The member {name!r} would be unpacked outside its folder.\nUse a relative key without '..'.")
    if split_name(name) != (key, extension):
        raise ValueError(
            f"The member {name!r} would not be read back as the field {extension!r} of the sample {key!r}.\n"
            "The last part of a key must not be empty or hold a dot, and a field's name must not hold a slash."
        )
    return name


class ParquetEncoder(Encoder):
    """Without a schema, a shard's first row group sets it, and earlier shards fill in what that leaves open."""

    def __init__(self, schema: Any) -> None:
        self._arrow = require("pyarrow", "parquet", "Parquet")
        self._parquet = require("pyarrow.parquet", "parquet", "Parquet")
        self._schema = schema
        self._given = None if schema is None else set(schema.names)
        self._writer: Any = None
        self._rows: list[dict[str, Any]] = []
        self._bytes = 0

    def prepare(self, item: Any, number: int) -> tuple[Any, int]:
        if not isinstance(item, Mapping) or not item:
            raise TypeError(f"A Parquet shard holds dicts by column, not {type(item).__name__} like this one.")
        if self._given is not None and not self._given.issuperset(item):
            raise ValueError(f"The schema has no column {min(set(item) - self._given)!r}.\nAdd it, or drop the field.")
        # A copy, since rows wait for their group and a source may reuse its arrays.
        row = {name: _column_value(value) for name, value in item.items()}
        return row, sum(map(size_of, item.values()))

    def write(self, file: BinaryIO, prepared: Any, size: int) -> None:
        self._rows.append(prepared)
        self._bytes += size
        if self._bytes >= _GROUP_BYTES or len(self._rows) >= _GROUP_ROWS:
            self._flush(file)

    def finish(self, file: BinaryIO, size: int, room: float) -> None:
        if self._rows:
            self._flush(file)
        writer, self._writer = self._writer, None
        writer.close()

    def abandon(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def learned(self) -> str | None:
        return None if self._schema is None else base64.b64encode(self._schema.serialize()).decode()

    def recall(self, learned: str) -> None:
        if self._given is None:
            self._schema = self._arrow.ipc.read_schema(self._arrow.py_buffer(base64.b64decode(learned)))

    def _flush(self, file: BinaryIO) -> None:
        rows, self._rows, self._bytes = self._rows, [], 0
        try:
            if self._given is None:
                self._widen_schema(self._arrow.schema(self._arrow.array(rows).type))
            else:
                self._check_nothing_is_lost(rows)
            table = self._arrow.Table.from_pylist(rows, self._schema)
        except (self._arrow.ArrowException, OverflowError) as error:
            raise ValueError(f"The rows do not fit one Parquet schema: {error}\n{_SCHEMA_ADVICE}") from error
        if self._writer is None:
            self._writer = self._parquet.ParquetWriter(file, self._schema, write_page_checksum=True)
        self._writer.write_table(table)

    def _check_nothing_is_lost(self, rows: list[dict[str, Any]]) -> None:
        """Without a word, PyArrow cuts a fraction to fit an integer, and drops the keys that a struct lacks."""
        for column in self._schema:
            if self._arrow.types.is_integer(column.type) or self._arrow.types.is_nested(column.type):
                try:
                    values = self._arrow.array([row.get(column.name) for row in rows])
                except (self._arrow.ArrowException, OverflowError):
                    continue  # Some values, such as a map's pairs, have a type only by the schema.
                if self._loses(values, column.type):
                    raise ValueError(
                        f"The column {column.name!r} holds {values.type}, which {column.type} would not keep whole.\n"
                        "Widen its type in the schema, or convert the values first."
                    )

    def _loses(self, values: Any, kind: Any) -> bool:
        types = self._arrow.types
        if types.is_struct(values.type) and types.is_struct(kind):
            kinds = {part.name: part.type for part in kind}
            parts = zip(values.type, values.flatten(), strict=True)
            return any(part.name not in kinds or self._loses(inner, kinds[part.name]) for part, inner in parts)
        if types.is_list(values.type) and hasattr(kind, "value_type"):
            return self._loses(values.flatten(), kind.value_type)
        is_cut = types.is_floating(values.type) and types.is_integer(kind)
        return is_cut and any(value % 1 for value in values.drop_null().to_pylist())

    def _widen_schema(self, found: Any) -> None:
        schemas = [found] if self._schema is None else [self._schema, found]
        wider = self._arrow.unify_schemas(schemas, promote_options="permissive")
        if self._writer is not None and wider != self._schema:
            new = next(column for column in wider if column not in list(self._schema))
            raise ValueError(
                f"The column {new.name!r} turns out to need the type {new.type}, after rows were written without it.\n"
                + _SCHEMA_ADVICE
            )
        self._schema = wider


_SCHEMA_ADVICE = "Give each column one type, or pass schema=pyarrow.schema(...)."


def _column_value(value: Any) -> Any:
    """Arrow takes arrays of one dimension. Others become lists of those, which keeps their element type."""
    if not hasattr(value, "__array__") or not hasattr(value, "ndim"):
        return value
    import numpy as np

    array = np.asarray(value)
    if array.ndim > 1:
        return list(map(_column_value, array))
    return array.copy() if array.ndim else array[()]
