"""The datapipes that turn open files into values."""

from __future__ import annotations

import codecs
import csv
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.core.terminal import printable
from feedline.datapipes import pytorch
from feedline.datapipes.iter.archives import reading, runs
from feedline.datapipes.iter.files import in_caller
from feedline.datapipes.iter.mapping import light
from feedline.datapipes.planning import Input, Planned, Planner, datapipe
from feedline.datapipes.streams import named_stream
from feedline.io.fields import FieldDecoder
from feedline.pipe import Pipe
from feedline.stages.maps import Map


class _Parser(Planned[Any]):
    _reads_streams, _gives_streams = True, False


class _Text(NamedTuple):
    skip_lines: int
    decode: bool
    encoding: str
    errors: str

    def check(self) -> _Text:
        checks.non_negative("skip_lines", self.skip_lines)
        codecs.lookup(self.encoding)
        codecs.lookup_error(self.errors)
        return self

    def lines(self, path: Any, file: Any) -> Iterator[Any]:
        number = 0
        try:
            for number, line in islice(enumerate(file, 1), self.skip_lines, None):  # noqa: B007 - the error uses it
                yield line.decode(self.encoding, self.errors) if self.decode and type(line) is bytes else line
        except UnicodeDecodeError as error:
            # A text file decodes a block at a time, and so fails ahead of the line that is read.
            place = f"after line {number:,}" if hasattr(file, "encoding") else f"in line {number:,}"
            raise DataError(
                f"{path} is not valid {error.encoding} {place}.\n"
                'Pass its encoding, or open it in binary mode and pass errors="replace".'
            ) from error


def _lines(text: _Text, strip: bool, with_path: bool, path: Any, file: Any) -> Iterator[Any]:
    for line in text.lines(path, file):
        if strip:
            line = line.strip("\r\n" if type(line) is str else b"\r\n")
        yield (path, line) if with_path else line


@datapipe("readlines")
class LineReader(_Parser):
    """Each line of each open file, as `(path, line)` or with `return_path=False` alone.

    >>> import io
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a.txt", io.StringIO("one\\ntwo"))]).readlines())
    [('a.txt', 'one'), ('a.txt', 'two')]
    """

    source_datapipe: Input
    _: KW_ONLY
    skip_lines: int = 0
    strip_newline: bool = True
    decode: bool = False
    encoding: str = "utf-8"
    errors: str = "strict"
    return_path: bool = True

    def _plan(self, plan: Planner) -> Pipe[Any]:
        text = _Text(self.skip_lines, self.decode, self.encoding, self.errors).check()
        read = partial(_lines, text, self.strip_newline, self.return_path)
        return reading(plan(self.source_datapipe), read, "readlines")


def _rows(text: _Text, parse: Callable[[Any], Any], as_tuple: bool, with_path: bool, path: Any, file: Any) -> Any:
    rows = parse(text.lines(path, file))
    try:
        for row in map(tuple, rows) if as_tuple else rows:
            yield (path, row) if with_path else row
    except csv.Error as error:
        error.add_note(printable(f"In {path}, line {text.skip_lines + rows.line_num:,}."))
        raise


@datapipe("parse_csv")
class CSVParser(_Parser):
    """Each row of each open file, as `csv.reader(lines, **fmtparams)` gives it.

    >>> import io
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a.csv", io.StringIO("x;y\\n1;2"))]).parse_csv(skip_lines=1, delimiter=";"))
    [['1', '2']]
    """

    def __init__(
        self,
        source_datapipe: Input,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        as_tuple: bool = False,
        **fmtparams: Any,
    ) -> None:
        self.source_datapipe, self.fmtparams = source_datapipe, fmtparams
        self.return_path, self.as_tuple = return_path, as_tuple
        self._text = _Text(skip_lines, decode, encoding, errors).check()
        self._parser()([])
        self.__post_init__()

    def _parser(self) -> Callable[[Any], Any]:
        return partial(csv.reader, **self.fmtparams)

    def _plan(self, plan: Planner) -> Pipe[Any]:
        read = partial(_rows, self._text, self._parser(), self.as_tuple, self.return_path)
        return reading(plan(self.source_datapipe), read, "parse_csv")


@datapipe("parse_csv_as_dict")
class CSVDictParser(CSVParser):
    """Each row of each open file, as `csv.DictReader(lines, **fmtparams)` gives it.

    >>> import io
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a.csv", io.StringIO("x,y\\n1,2"))]).parse_csv_as_dict())
    [{'x': '1', 'y': '2'}]
    """

    def __init__(
        self,
        source_datapipe: Input,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        **fmtparams: Any,
    ) -> None:
        text: dict[str, Any] = _Text(skip_lines, decode, encoding, errors)._asdict()
        super().__init__(source_datapipe, return_path=return_path, as_tuple=False, **text, **fmtparams)

    def _parser(self) -> Callable[[Any], Any]:
        return partial(csv.DictReader, **self.fmtparams)


def _content(item: Any) -> tuple[Any, Any]:
    path, stream = named_stream(item)
    try:
        return path, stream.read()
    finally:
        stream.close()


def _json(options: Mapping[str, Any], item: tuple[Any, Any]) -> tuple[Any, Any]:
    try:
        return item[0], json.loads(item[1], **options)
    except ValueError as error:
        error.add_note(f"In {item[0]}.")
        raise


@datapipe("parse_json_files")
class JsonParser(_Parser):
    """Each path with what `json.loads(content, **kwargs)` gives.

    >>> import io
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a.json", io.StringIO("[1]"))]).parse_json_files())
    [('a.json', [1])]
    """

    def __init__(self, source_datapipe: Input, **kwargs: Any) -> None:
        self.source_datapipe, self.kwargs = source_datapipe, kwargs
        self.__post_init__()

    def _plan(self, plan: Planner) -> Pipe[Any]:
        contents = in_caller(plan(self.source_datapipe), _content, "read")
        return light(contents, partial(_json, self.kwargs), "parse_json_files", False)


def _chunks(size: int | None, path: Any, file: Any) -> Iterator[tuple[Any, Any]]:
    while chunk := file.read() if size is None else file.read(size):
        yield path, chunk


@datapipe("read_from_stream")
class StreamReader(_Parser):
    """Each path with the file's content, whole or in pieces of `chunk`. An empty file gives nothing.

    >>> import io
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a", io.BytesIO(b"abc"))]).read_from_stream(2))
    [('a', b'ab'), ('a', b'c')]
    """

    datapipe: Input
    chunk: int | None = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        size = None if self.chunk is None else checks.positive("chunk", self.chunk)
        return reading(plan(self.datapipe), partial(_chunks, size), "read_from_stream")


def _joined(joiner: Callable[[list[str]], Any], lines: list[tuple[Any, str]]) -> tuple[Any, Any]:
    return lines[0][0], joiner([line for _, line in lines])


def _paragraph_of(item: tuple[Any, str]) -> tuple[Any, bool]:
    return item[0], bool(item[1])


def _has_text(lines: list[tuple[Any, str]]) -> bool:
    return bool(lines[0][1])


@datapipe("lines_to_paragraphs")
class ParagraphAggregator(Planned[tuple[str, str]]):
    """Joins neighbouring `(path, line)` up to an empty line or the next file.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a", "x"), ("a", "y"), ("a", ""), ("a", "z")]).lines_to_paragraphs(" ".join))
    [('a', 'x y'), ('a', 'z')]
    """

    source_datapipe: Input
    joiner: Callable[[list[str]], str] = "\n".join

    def _plan(self, plan: Planner) -> Pipe[Any]:
        join = partial(_joined, checks.function("joiner", self.joiner))
        lines = runs(self, plan(self.source_datapipe), _paragraph_of, "lines_to_paragraphs")
        return light(lines.filter(_has_text, inline=True), join, "lines_to_paragraphs", False)


def _extension(path: str) -> str:
    return os.path.splitext(path)[1][1:]


def _by_extension(extension: str, data: bytes) -> Any:
    ((_, value),) = FieldDecoder()({extension: data}).items()
    is_image = extension.lower() not in ("npy", "npz") and getattr(value, "ndim", 0) == 3
    if is_image and (torch := pytorch.installed()) is not None:
        return torch.tensor(value).permute(2, 0, 1) / 255
    return value


def _routed(handlers: tuple[Any, ...], key_fn: Callable[[Any], Any], item: tuple[Any, Any]) -> tuple[Any, Any]:
    path, data = item
    results = (handler(key_fn(path), data) for handler in handlers)
    return path, next((result for result in results if result is not None), data)


@datapipe("routed_decode")
class RoutedDecoder(_Parser):
    """Each path with the first result of `handler(key_fn(path), bytes)` that is not `None`, or else the bytes.

    With no handlers it decodes by extension as `Pipe.decode` does, and gives images as float tensors, channels first.

    >>> import io
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a.cls", io.BytesIO(b"7"))]).routed_decode())
    [('a.cls', 7)]
    """

    def __init__(
        self, datapipe: Input, *handlers: Callable[[Any, bytes], Any], key_fn: Callable[[Any], Any] = _extension
    ) -> None:
        self.datapipe, self.key_fn = datapipe, checks.function("key_fn", key_fn)
        self.handlers: tuple[Any, ...] = () if handlers else (_by_extension,)
        self.add_handler(*handlers)
        self.__post_init__()

    def add_handler(self, *handlers: Callable[[Any, bytes], Any]) -> None:
        """Put handlers ahead of those that are there."""
        self.handlers = (*(checks.function("A handler", handler) for handler in handlers), *self.handlers)

    def _plan(self, plan: Planner) -> Pipe[Any]:
        contents = in_caller(plan(self.datapipe), _content, "read")
        return Pipe(Map(contents._stage, partial(_routed, self.handlers, self.key_fn), "routed_decode"))
