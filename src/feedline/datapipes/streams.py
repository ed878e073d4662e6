"""Open files as items."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self


class StreamWrapper:
    """A file that closes when the last reference to it goes. It has the methods of the file.

    Pickling it, as on the way to a worker, reads what is left of the file into memory.

    >>> import io
    >>> stream = StreamWrapper(io.BytesIO(b"ab"))
    >>> stream.read(1)
    b'a'

    Args:
        parent_stream: The stream that this one is a part of. `autoclose` waits for its parts.
    """

    session_streams: ClassVar[dict[StreamWrapper, int]] = {}
    """While `debug_unclosed_streams` is set, the streams that are open."""
    debug_unclosed_streams = False

    file_obj: Any = None
    closed = True

    def __init__(self, file_obj: Any, parent_stream: StreamWrapper | None = None, name: str | None = None) -> None:
        if parent_stream is not None:
            if not isinstance(parent_stream, StreamWrapper):
                raise TypeError(f"parent_stream must be a StreamWrapper, not a {type(parent_stream).__name__}.")
            parent_stream.child_counter += 1
        self.file_obj, self.parent_stream, self.name = file_obj, parent_stream, name
        self.child_counter: int = 0
        self.closed = self.close_on_last_child = False
        if self.debug_unclosed_streams:
            self.session_streams[self] = 1

    @classmethod
    def close_streams(cls, v: Any, depth: int = 0) -> None:
        """Close the streams in a nest of lists, tuples and dicts."""
        if isinstance(v, StreamWrapper):
            v.close()
        elif isinstance(v, list | tuple | Mapping) and depth < 10:
            for part in v.values() if isinstance(v, Mapping) else v:
                cls.close_streams(part, depth + 1)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.session_streams.pop(self, None)
        with suppress(AttributeError):
            self.file_obj.close()
        if (parent := self.parent_stream) is not None:
            parent.child_counter -= 1
            if parent.close_on_last_child:
                parent.autoclose()

    def autoclose(self) -> None:
        """Close now, or as soon as every part of this stream is closed."""
        self.close_on_last_child = True
        if not self.child_counter:
            self.close()

    def __del__(self) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file_obj, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.file_obj)})

    def __iter__(self) -> Iterator[Any]:
        for line in self.file_obj:  # noqa: UP028 - `yield from` would close the file when a loop is left early
            yield line

    def __next__(self) -> Any:
        return next(self.file_obj)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"StreamWrapper<{'' if self.name is None else f'{self.name},'}{self.file_obj!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.closed:
            return _closed, (self.name,)
        if isinstance(self.file_obj, io.IOBase) and not isinstance(self.file_obj, io.BytesIO | io.StringIO):
            # Kept here too, since an item is sent again when its worker dies.
            with self.file_obj as file:
                rest = file.read()
            self.file_obj = io.StringIO(rest, newline="") if isinstance(rest, str) else io.BytesIO(rest)
        return StreamWrapper, (self.file_obj, None, self.name)


def _closed(name: str | None) -> StreamWrapper:
    with StreamWrapper(io.BytesIO(), name=name) as stream:
        return stream


def _is_open_file(value: Any) -> bool:
    return hasattr(value, "read") or hasattr(value, "getmembers")  # A `TarFile` has no `read`.


def named_stream(item: Any) -> tuple[Any, Any]:
    """Check an item that is to be read."""
    if not (isinstance(item, tuple | list) and len(item) == 2 and _is_open_file(item[1])):
        raise TypeError(f"Expected a path and an open file, and got {item!r:.80}.\nPut open_files before this step.")
    return item[0], item[1]
