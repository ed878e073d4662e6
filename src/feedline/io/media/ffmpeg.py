"""Opening a file with FFmpeg, through PyAV, so that it reads that file alone and reports all damage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from feedline.core.errors import DataError
from feedline.core.extras import require
from feedline.io.media.files import NamelessFile, read_at

MAX_DECODED_BYTES = 1 << 32
MAX_FRAME_PIXELS = 1 << 26

# FFmpeg also knows playlists and scripts (hls, concat, sdp and more), which name other files and URLs to open.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ivf,gif,h264,hevc,ogg,mp3,aac,flac,wav,w64,aiff,caf,amr,ac3,eac3,wv"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "max_pixels": str(MAX_FRAME_PIXELS)}


@contextmanager
def container_of(file: Any, kind: str) -> Iterator[Any]:
    """Open `file`, and turn FFmpeg's errors within the block into `DataError`s. `kind` is "audio" or "video"."""
    av = require("av", kind, f"Decoding this {kind}")
    try:
        container = av.open(NamelessFile(file), "r", options=_OPTIONS, metadata_errors="replace")
    except (av.FFmpegError, OverflowError) as error:
        raise DataError(
            f"The data is cut, damaged, or not {kind} of a known format: it starts with {read_at(file, 0, 16)!r}."
        ) from error
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise DataError(f"The {kind} is cut or damaged ({error.strerror}).") from error


def decoder_of(stream: Any) -> Any:
    """Return a stream's decoder, set to one thread, since the workers fill the cores."""
    if (decoder := stream.codec_context) is None:
        raise DataError(f"The {stream.type} is in an encoding that FFmpeg has no decoder for.")
    # A video decoder marks the frames that it has patched up. Made to raise, it would also do so after some seeks.
    decoder.options = {"err_detect": "explode"} if stream.type == "audio" else {"max_pixels": str(MAX_FRAME_PIXELS)}
    decoder.thread_count = 1
    return decoder


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    """The stream's packets from where the container stands, without the empty one that PyAV ends with."""
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise DataError(f"The file is cut or damaged at byte {packet.pos or 0:,}.")
        if packet.size:
            yield packet


def check_decoded_size(nbytes: int, advice: str) -> None:
    if nbytes > MAX_DECODED_BYTES:
        raise DataError(f"Decoding takes {nbytes:,} bytes or more, over the limit of {MAX_DECODED_BYTES:,}.\n{advice}")
