"""The datapipes that unpack open files."""

from __future__ import annotations

import enum
import importlib
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.datapipes.iter.files import in_caller
from feedline.datapipes.iter.mapping import light
from feedline.datapipes.planning import Input, Nominal, Planned, Planner, datapipe, in_block
from feedline.datapipes.stages import GroupNeighbours, GroupNeighboursInBlock, ReadOpenFiles
from feedline.datapipes.streams import StreamWrapper, named_stream
from feedline.io.formats.format import MAX_MEMBER_BYTES, Format
from feedline.io.formats.member_names import member_path
from feedline.io.formats.tar import Tar
from feedline.io.formats.zip import Zip
from feedline.pipe import Pipe

Opened = tuple[str, StreamWrapper]


def _read_and_close(read: Callable[[Any, Any], Iterable[Any]], item: Any) -> Iterator[Any]:
    path, stream = named_stream(item)
    with closing(stream):
        yield from read(path, stream.file_obj if isinstance(stream, StreamWrapper) else stream)


def _archive_file(file: Any) -> Any:
    """The file that a `TarFile` or `ZipFile` reads, as `decompress` gives them, or else `file` itself."""
    inner = file.fileobj if hasattr(file, "getmembers") else file.fp if hasattr(file, "infolist") else None
    if inner is None:
        return file
    if not getattr(inner, "seekable", bool)():
        return None
    inner.seek(0)
    return inner


def _tar_members(tar: Any, name: str, limit: int) -> Iterator[tuple[str, bytes]]:
    """Read on in a `TarFile` whose own file cannot go back to its start."""
    for member in tar:
        if member.size > limit:
            raise DataError(
                f"{name}: {member.name} is larger than max_record_bytes={limit:,}.\nRaise it if it is sound."
            )
        if member.isfile():
            yield member_path(name, member.name), tar.extractfile(member).read()


def reading(files: Pipe[Any], read: Callable[[Any, Any], Iterable[Any]], title: str) -> Pipe[Any]:
    """The items that `read(path, file)` gives for each open file."""
    return Pipe(ReadOpenFiles(files._stage, title=f"{title}()", read=partial(_read_and_close, read)))


def runs(source: Input, pipe: Pipe[Any], key_fn: Callable[[Any], Any], title: str) -> Pipe[Any]:
    return Pipe((GroupNeighboursInBlock if in_block(source) else GroupNeighbours)(pipe._stage, key_fn, title))


def _members(kind: Format, path: Any, file: Any) -> Iterator[Opened]:
    path, whole = os.fspath(path), _archive_file(file)
    for name, data in _tar_members(file, path, kind.max_record_bytes) if whole is None else kind.records(whole, path):
        name = os.path.normpath(name)
        yield name, StreamWrapper(io.BytesIO(data), name=name)


@datapipe("load_from_tar")
class TarArchiveLoader(Nominal[Opened]):
    """Each file in each tar archive, as `(path, binary file in memory)`. Compression is recognised whatever `mode` is.

    >>> from feedline.datapipes.iter import FileLister
    >>> _ = fl.write_shards(fl.items([{"__key__": "a", "txt": "hello"}]), "{}.tar")
    >>> [(path, file.read()) for path, file in FileLister(".", "*.tar").open_files("b").load_from_tar()]
    [('0.tar/a.txt', b'hello')]
    """

    datapipe: Input
    mode: str = "r:*"
    length: int = -1
    _: KW_ONLY
    max_record_bytes: int = MAX_MEMBER_BYTES

    _reads_streams, _gives_streams = True, False

    def _plan(self, plan: Planner) -> Pipe[Any]:
        tar = Tar(max_record_bytes=checks.positive("max_record_bytes", self.max_record_bytes))
        return reading(plan(self.datapipe), partial(_members, tar), "load_from_tar")


@datapipe("load_from_zip")
class ZipArchiveLoader(Nominal[Opened]):
    """Each file in each zip archive, as `(path, binary file in memory)`.

    >>> import zipfile
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> with zipfile.ZipFile("all.zip", "w") as archive:
    ...     archive.writestr("a.txt", "hello")
    >>> [(path, file.read()) for path, file in IterableWrapper(["all.zip"]).open_files("b").load_from_zip()]
    [('all.zip/a.txt', b'hello')]
    """

    datapipe: Input
    length: int = -1
    _: KW_ONLY
    max_record_bytes: int = MAX_MEMBER_BYTES

    _reads_streams, _gives_streams = True, False

    def _plan(self, plan: Planner) -> Pipe[Any]:
        archive = Zip(max_record_bytes=checks.positive("max_record_bytes", self.max_record_bytes))
        return reading(plan(self.datapipe), partial(_members, archive), "load_from_zip")


class CompressionType(enum.Enum):
    GZIP = "gzip"
    LZMA = "lzma"
    TAR = "tar"
    ZIP = "zip"
    BZIP2 = "bz2"


_BY_ENDING = {
    ".tar": CompressionType.TAR,
    ".tgz": CompressionType.TAR,
    ".tar.gz": CompressionType.TAR,
    ".tar.xz": CompressionType.TAR,
    ".tar.bz2": CompressionType.TAR,
    ".zip": CompressionType.ZIP,
    ".gz": CompressionType.GZIP,
    ".xz": CompressionType.LZMA,
    ".bz2": CompressionType.BZIP2,
}


def _unpacked(kind: CompressionType | None, ending: str, item: Any) -> Opened:
    """The standard library's file objects, which programs seek in and call `getmembers` or `namelist` on."""
    path, stream = named_stream(item)
    name = os.fspath(path)
    if kind is None and (kind := next((_BY_ENDING[end] for end in _BY_ENDING if name.endswith(end)), None)) is None:
        raise RuntimeError(f"The name {name} does not tell how it is compressed.\nPass file_type.")
    outer = stream if isinstance(stream, StreamWrapper) else StreamWrapper(stream)
    if kind is CompressionType.TAR:
        file = importlib.import_module("tarfile").open(fileobj=outer, mode="r:*" if outer.seekable() else "r|*")
    elif kind is CompressionType.ZIP:
        file = importlib.import_module("zipfile").ZipFile(outer)
    else:
        file = importlib.import_module(kind.value).open(outer)
    inner = StreamWrapper(file, outer, name=name.removesuffix(ending))
    outer.autoclose()
    return inner.name if ending else path, inner  # type: ignore[return-value]


@datapipe("decompress")
class Decompressor(Planned[Opened]):
    """Each `(path, file)` with the file unpacked as `file_type` says, or else its extension.

    >>> import gzip
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> _ = open("a.gz", "wb").write(gzip.compress(b"hello"))
    >>> list(IterableWrapper(["a.gz"]).open_files("b").decompress().read_from_stream())
    [('a.gz', b'hello')]
    """

    source_datapipe: Input
    file_type: str | CompressionType | None = None

    types = CompressionType
    _reads_streams = _gives_streams = True

    def _plan(self, plan: Planner) -> Pipe[Any]:
        kind = self.file_type
        if isinstance(kind, str):
            kind = CompressionType(checks.one_of("file_type", kind.lower(), [each.value for each in CompressionType]))
        return in_caller(plan(self.source_datapipe), partial(_unpacked, kind, ""), "decompress")


@datapipe("extract")
class Extractor(Decompressor):
    """The older name of `Decompressor`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([]).extract())
    []
    """


@datapipe("load_from_xz")
class XzFileLoader(Nominal[Opened]):
    """Each xz file unpacked, under its path without `.xz`.

    >>> import lzma
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> _ = open("a.xz", "wb").write(lzma.compress(b"hello"))
    >>> list(IterableWrapper(["a.xz"]).open_files("b").load_from_xz().read_from_stream())
    [('a', b'hello')]
    """

    datapipe: Input
    length: int = -1

    _reads_streams = _gives_streams = True

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return in_caller(plan(self.datapipe), partial(_unpacked, CompressionType.LZMA, ".xz"), "load_from_xz")


@datapipe("load_from_bz2")
class Bz2FileLoader(Nominal[Opened]):
    """Each bzip2 file unpacked, under its path without `.bz2`.

    >>> import bz2
    >>> from feedline.datapipes.iter import IterableWrapper
    >>> _ = open("a.bz2", "wb").write(bz2.compress(b"hello"))
    >>> list(IterableWrapper(["a.bz2"]).open_files("b").load_from_bz2().read_from_stream())
    [('a', b'hello')]
    """

    datapipe: Input
    length: int = -1

    _reads_streams = _gives_streams = True

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return in_caller(plan(self.datapipe), partial(_unpacked, CompressionType.BZIP2, ".bz2"), "load_from_bz2")


def _stem(item: Any) -> str:
    path: str = item[0]
    dot = path.find(".", path.rfind("/") + 1)
    return path if dot < 0 else path[:dot]


def _has_extension(item: Any) -> bool:
    return bool(_stem(item) != item[0])


def _sample(files: list[Any]) -> dict[str, Any]:
    stem = _stem(files[0])
    return {"__key__": stem} | {path[len(stem) :]: data for path, data in files}


@datapipe("webdataset")
class WebDataset(Planned[dict[str, Any]]):
    """Neighbouring `(path, data)` whose paths agree up to the first dot of the file name, as one dict by extension.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a.jpg", 1), ("a.cls", 2), ("b.jpg", 3)]).webdataset())
    [{'__key__': 'a', '.jpg': 1, '.cls': 2}, {'__key__': 'b', '.jpg': 3}]
    """

    source_datapipe: Input

    def _plan(self, plan: Planner) -> Pipe[Any]:
        files = plan(self.source_datapipe).filter(_has_extension, inline=True)
        return light(runs(self, files, _stem, "webdataset"), _sample, "webdataset", plan.inline(self))
