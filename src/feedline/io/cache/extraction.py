"""Unpacking an archive into a draft. Members stream through, so they may be larger than memory."""

import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from feedline.core.errors import DataError
from feedline.core.terminal import log
from feedline.io.cache.entry import Draft
from feedline.io.compression import MAGIC_BYTES, compression_of
from feedline.io.source import Source

_CHUNK = 1 << 20
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def extract(archive: str, target: str, draft: Draft) -> bool:
    """Add a tar or zip file's members below `target`, or one compressed file as `target`. False if it is neither."""
    with open(archive, "rb") as file:
        source = Source(file, archive, seekable=True)
        if compression := compression_of(source.head(MAGIC_BYTES)):
            source.unpack(compression)
        head = source.head(tarfile.BLOCKSIZE)
        try:
            if head[257:262] == b"ustar":
                _untar(source, target, draft)
            elif not compression and head[:4] in (b"PK\x03\x04", b"PK\x05\x06"):
                _unzip(source, target, draft)
            elif compression:
                draft.add(target, _chunks(source.stream))
            else:
                return False
            source.check_end()
        except (*_DAMAGE, DataError) as error:
            reason = str(error).partition("\n")[0].removeprefix(f"{archive} ").rstrip(".")
            raise DataError(
                f"{archive} cannot be extracted: {reason}. Nothing of it was kept.\n"
                "Delete it to download it again, or check its source."
            ) from None
    return True


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(stream.read, _CHUNK), b"")


def _below(target: str, name: str) -> str:
    path = posixpath.normpath(name.lstrip("/"))
    if path == "." or path.split("/")[0] == "..":
        raise DataError(f"its member {name!r} would lie outside the folder")
    return f"{target}/{path}"


def _unzip(source: Source, target: str, draft: Draft) -> None:
    with zipfile.ZipFile(source.stream) as archive:
        for entry in archive.infolist():
            name = entry.filename.replace("\\", "/")
            if not name.endswith("/"):
                with archive.open(entry) as member:
                    draft.add(_below(target, name), _chunks(member))


def _untar(source: Source, target: str, draft: Draft) -> None:
    """Links are never made, so no later member can be written through one. A link to a member becomes a copy."""
    links = []
    with tarfile.open(fileobj=source.stream, mode="r|", tarinfo=_strict_headers(), ignore_zeros=True) as archive:
        for member in archive:
            if member.isfile() and (stream := archive.extractfile(member)):
                draft.add(_below(target, member.name), _chunks(stream))
            elif not member.isdir():
                links.append(member)
    for link in links:
        folder = posixpath.dirname(link.name) if link.issym() else ""
        name = posixpath.normpath(posixpath.join(folder, link.linkname))
        if original := draft.scratch(f"{target}/{name}"):
            with open(original, "rb") as copied:
                if (path := _below(target, link.name)) != f"{target}/{name}":
                    draft.add(path, _chunks(copied))
        else:
            log.warning("%s: left out %s, which is neither a file nor a link to one.", source.name, link.name)


def _strict_headers() -> type[tarfile.TarInfo]:
    """`tarfile` takes a cut or damaged header for the end of the archive."""
    after_end_marker = False

    class Strict(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal after_end_marker
            try:
                member = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                if kind == "EOFHeaderError" or (after_end_marker and kind != "InvalidHeaderError"):
                    after_end_marker = True
                    raise
                raise DataError(f"it is cut or damaged at byte {archive.offset:,}") from None
            after_end_marker = False
            return member

    return Strict
