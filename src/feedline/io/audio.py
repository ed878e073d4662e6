"""Decoding audio, or a segment of it, at the rate that a model takes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.core.extras import require
from feedline.io.media.ffmpeg import check_decoded_size
from feedline.io.media.files import Media, opened
from feedline.io.media.tracks import SHORTER, AudioTrack, open_track

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_FILTER_REACH = 200
"""How far the resampler looks to each side of a sample, in samples of the lower of the two rates."""
_MOST_UPSAMPLING = 256


def decode_audio(
    data: Media, rate: int | None = None, *, mono: bool = True, offset: float = 0, duration: float | None = None
) -> tuple[NDArray[np.float32], int]:
    """Decode wav, flac, mp3, ogg, opus or m4a, from bytes, a path or an open file, into `(samples, rate)`.

    A segment is found by seeking. It is `whole[round(offset * rate):][:round(duration * rate)]`, to the sample. A cut
    or damaged file raises `DataError`, and so does an offset beyond the end.

    >>> import numpy as np, soundfile
    >>> soundfile.write("quiet.flac", np.zeros((44_100, 2)), 44_100)
    >>> samples, rate = fl.decode_audio("quiet.flac", rate=16_000, offset=0.25, duration=0.5)
    >>> samples.shape, samples.dtype.name, rate
    ((8000,), 'float32', 16000)

    Args:
        rate: Resample to this many samples a second. By default the file's own rate is kept.
        mono: Average the channels. Otherwise the shape is `(samples, channels)`.
        offset: Where the segment starts, in seconds.
        duration: Its length in seconds. It is shorter if the file ends first.
    """
    rate = None if rate is None else checks.positive("rate", rate)
    offset = 0 if offset == 0 else checks.seconds("offset", offset)
    duration = None if duration is None else checks.seconds("duration", duration)
    with opened(data, "decode_audio") as file, open_track(file) as track:
        rate = rate or track.rate
        start, count = round(offset * rate), None if duration is None else round(duration * rate)
        samples = read_segment(track, rate, mono, start, count)
        if start and count != 0 and not len(samples):
            raise DataError(f"The audio ends before offset={offset:g} seconds.")
    return samples, rate


def read_segment(track: AudioTrack, rate: int, mono: bool, start: int, count: int | None) -> Any:
    """`count` samples from `start`, both counted at `rate`, as resampling the whole track would give them."""
    if rate == track.rate:
        return _mixed(track.read(start, None if count is None else start + count), mono)
    if rate > _MOST_UPSAMPLING * track.rate:  # A few wrong bytes in a small file would otherwise cost gigabytes.
        raise DataError(
            f"The audio states a rate of {track.rate:,}, so it is taken for damaged.\nLeave rate out to read it."
        )
    # The two rates have a sample at the same instant once in each period. Reading starts at such an instant, and takes
    # a margin on both sides for the resampler's filter.
    common = math.gcd(rate, track.rate)
    margin = math.ceil(_FILTER_REACH * max(1, rate / track.rate))
    periods = max(0, start - margin) // (rate // common)
    stop = None if count is None else (start + count + margin) * track.rate // rate + 1
    samples = _mixed(track.read(periods * (track.rate // common), stop), mono)
    check_decoded_size(samples.nbytes * rate // track.rate, SHORTER)
    resampled = require("soxr", "audio", "Resampling audio").resample(samples, track.rate, rate)
    return resampled[start - periods * (rate // common) :][:count]


def _mixed(samples: Any, mono: bool) -> Any:
    if not mono:
        return samples
    channels = samples.shape[1]
    # NumPy's `mean` over a short last axis is ten times slower.
    return samples[:, 0] if channels == 1 else sum(samples.T[1:], samples[:, 0]) / channels
