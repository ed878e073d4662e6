"""Reading a range of samples from a sound track, with libsndfile or FFmpeg.

libsndfile is the faster, and seeks exactly in lossless formats. In lossy ones it can land on the wrong sample, so those
go to FFmpeg.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any, Protocol

from feedline.core.errors import DataError
from feedline.core.extras import require
from feedline.io.media import ffmpeg
from feedline.io.media.completeness import check_whole
from feedline.io.media.files import NamelessFile, read_at

SHORTER = "Decode a part of it, with offset= and duration=."

_LOSSLESS = (b"fLaC", b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"NIST", b".snd")
_SIZE_IN_LOG = re.compile(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_OPEN_SIZES = (range(0x7FFF_0000, 0x8000_1000), range(0xFFFF_0000, 1 << 32))
"""What programs put for the size of a WAV file when they write to a pipe."""
_WARM_UP_SECONDS = 0.6
"""A lossy decoder needs some of what came before a sample to decode it right."""
_SLACK_SECONDS = 0.05


class AudioTrack(Protocol):
    rate: int
    channels: int

    def read(self, start: int, stop: int | None) -> Any:
        """Float32 of shape `(samples, channels)`. There are fewer where the track ends before `stop`."""


@contextmanager
def open_track(file: Any) -> Iterator[AudioTrack]:
    with ExitStack() as stack:
        if sound := _with_libsndfile(file):
            yield _LosslessTrack(stack.enter_context(sound))
        else:
            check_whole(file, "audio")
            yield FFmpegTrack(stack.enter_context(ffmpeg.container_of(file, "audio")))


def _with_libsndfile(file: Any) -> Any:
    if read_at(file, 0, 4) not in _LOSSLESS:
        return None
    soundfile = require("soundfile", "audio", "Decoding audio")
    file.seek(0)
    try:
        sound = soundfile.SoundFile(
            file.fileno() if type(file) is io.FileIO else NamelessFile(file), "r", closefd=False
        )
    except soundfile.LibsndfileError:
        return None
    # A FLAC file that was streamed does not state its length, and that of MP3 in a WAV file is a guess.
    if sound.seekable() and 0 < sound.frames < 1 << 62 and not sound.subtype.startswith("MPEG"):
        return sound
    _check_stated_size(sound)
    sound.close()
    return None


def _check_stated_size(sound: Any) -> None:
    """libsndfile reads what there is of a cut WAV file, and says so only in its log."""
    for stated, found in (map(int, sizes) for sizes in _SIZE_IN_LOG.findall(sound.extra_info)):
        if stated > found + 8 and not any(stated in sizes for sizes in _OPEN_SIZES):
            raise DataError(f"The audio is cut: it has {found:,} bytes of {stated:,}.")


class _LosslessTrack:
    def __init__(self, sound: Any) -> None:
        _check_stated_size(sound)
        self._sound = sound
        self.rate: int = sound.samplerate
        self.channels: int = sound.channels

    def read(self, start: int, stop: int | None) -> Any:
        import numpy as np

        sound = self._sound
        count = max(0, min(sound.frames, sound.frames if stop is None else stop) - start)
        ffmpeg.check_decoded_size(4 * count * self.channels, SHORTER)
        if not count:
            return np.empty((0, self.channels), np.float32)
        try:
            if start != sound.tell():
                sound.seek(start)
            samples = sound.read(count, "float32", always_2d=True)
        except RuntimeError as error:
            raise DataError(f"The audio is cut or damaged ({error}).") from error
        if len(samples) < count:
            raise DataError(f"The audio is cut: it ends at sample {start + len(samples):,} of {sound.frames:,}.")
        return samples


class FFmpegTrack:
    """Sample 0 is the first that the decoder gives, which is after the silence that an encoder puts in front."""

    def __init__(self, container: Any, *, exact: bool = True) -> None:
        if not container.streams.audio:
            raise DataError("The file has no sound track.")
        self._container, self._stream = container, container.streams.audio[0]
        self._decoder = ffmpeg.decoder_of(self._stream)
        frames = self._decoded()
        first = next(frames, None)
        self._from_start: Iterator[Any] | None = chain([first] if first else [], frames)
        self.rate: int = first.sample_rate if first else self._decoder.sample_rate
        self.channels: int = first.layout.nb_channels if first else self._decoder.channels
        if not (self.rate and self.channels):
            raise DataError("The audio is cut or damaged: it has no sample that can be decoded.")
        self.start_time = first.pts * self._stream.time_base if first and first.pts is not None else None
        """When sample 0 is played, in seconds on the container's clock."""
        # Matroska's times are in milliseconds, which do not tell a sample, and FFmpeg's times for FLAC in Ogg are
        # wrong after a seek. There, samples are counted from the start.
        precise = self._stream.time_base * self.rate <= 1
        is_ogg_flac = (container.format.name, self._decoder.name) == ("ogg", "flac")
        self._seeks = self.start_time is not None and (precise or not exact) and not is_ogg_flac

    def _decoded(self) -> Iterator[Any]:
        import av

        for packet in (packets := ffmpeg.packets_of(self._container, self._stream)):
            try:
                frames = self._decoder.decode(packet)
            except av.InvalidDataError:
                # The tags and padding that many MP3 files end with come as a last packet.
                if self._container.format.name != "mp3" or next(packets, None) is not None:
                    raise
            else:
                yield from frames
        yield from self._decoder.decode(None)

    def _stated_position(self, frame: Any) -> int:
        position: int = round((frame.pts * self._stream.time_base - self.start_time) * self.rate)
        return position

    def _frames_near(self, start: int) -> tuple[int, Iterator[Any]]:
        """Frames from some way before sample `start`, and the number of their first sample."""
        unread, self._from_start = self._from_start, None
        seconds = start / self.rate - _WARM_UP_SECONDS
        if unread is not None and not (self._seeks and seconds > 0):
            return 0, unread
        for back in (0, 2, 16, max(seconds, 0) + 1):
            time = max(seconds - back, -1) + (self.start_time or 0)
            self._container.seek(min(int(time / self._stream.time_base), 1 << 62), stream=self._stream)
            frames = self._decoded()
            # FFmpeg gives a Vorbis frame too late a time where the size of the blocks changes. So go by several.
            first = list(islice(frames, 8))
            position, guesses = 0, []
            for frame in first:
                guesses += [] if frame.pts is None else [self._stated_position(frame) - position]
                position += frame.samples
            if guesses and min(guesses) <= max(seconds + _WARM_UP_SECONDS / 2, _SLACK_SECONDS) * self.rate:
                return min(guesses), chain(first, frames)
        raise DataError(f"The audio is damaged: sample {start:,} cannot be found in it.")

    def read(self, start: int, stop: int | None) -> Any:
        import av
        import numpy as np

        stated, estimate = self._stated_length(), (self._container.duration or 0) * self.rate // av.time_base
        ffmpeg.check_decoded_size(4 * self.channels * (min(estimate, stop or estimate) - start), SHORTER)
        position, frames = self._frames_near(start if stated is None else min(start, stated))
        to_floats, is_ogg = av.AudioResampler("flt"), self._container.format.name == "ogg"
        parts: list[Any] = [np.zeros((max(0, position - start), self.channels), np.float32)]
        for frame in frames:
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                raise DataError(f"The audio changes its rate or its channels at sample {position:,}, or is damaged.")
            # FFmpeg passes over an Ogg page with a wrong checksum, which shows only as a jump in time.
            if is_ogg and frame.pts is not None and self._stated_position(frame) - position > self._slack:
                raise DataError(f"The audio is damaged: a part is missing before sample {position:,}.")
            if position + frame.samples > start:
                (floats,) = to_floats.resample(frame)
                samples = floats.to_ndarray().reshape(-1, self.channels)
                parts.append(samples[max(0, start - position) : None if stop is None else stop - position])
                ffmpeg.check_decoded_size(4 * self.channels * (position - start), SHORTER)
            position += frame.samples
            if stop is not None and position >= stop:
                break
        else:
            if stated is not None and position < stated - self._slack:
                raise DataError(f"The audio is cut or damaged: it ends at sample {position:,} of {stated:,}.")
        return np.concatenate(parts)

    @property
    def _slack(self) -> float:
        return max(_SLACK_SECONDS * self.rate, 2048)

    def _stated_length(self) -> int | None:
        """In samples, where that is no guess. An MP3 file states it in the header that also gives its start."""
        stream, name = self._stream, self._container.format.name
        if stream.duration and (name in ("ogg", "flac") or (name == "mp3" and stream.start_time)):
            return int(stream.duration * stream.time_base * self.rate) - (self.rate // 10 if name == "ogg" else 0)
        return None
