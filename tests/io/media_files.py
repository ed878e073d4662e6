"""Audio and video files for tests, and the plain way to decode them: all of it, from the start."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np
import soundfile

_MUXED = {"opus": ("ogg", "libopus"), "oga": ("ogg", "flac"), "webm": ("webm", "libopus"), "m4a": ("ipod", "aac")}
_MUXED["mp3 in wav"] = "wav", "libmp3lame"


def sweep(seconds, rate, channels=1):
    """A rising tone with clicks, so that no two stretches are alike and lossy encoders change their block sizes."""
    time = np.arange(int(seconds * rate)) / rate
    tones = [0.4 * np.sin(2 * np.pi * (200 + 150 * channel + 60 * time) * time) for channel in range(channels)]
    return (np.stack(tones, axis=1) + 0.4 * (np.arange(len(time)) % (rate // 7) < 3)[:, None]).astype(np.float32)


def _add_sound(container, codec, samples, rate):
    layout = "mono" if samples.shape[1] == 1 else "stereo"
    # Noise substitution is the one part of AAC that a decoder does not repeat after a seek.
    stream = container.add_stream(codec, rate, layout=layout, options={"aac_pns": "0", "aac_coder": "fast"})
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    return stream, frame


@cache
def audio_file(kind, seconds=4, channels=2):
    file = io.BytesIO()
    rate = 48_000 if kind in ("opus", "webm") else 22_050
    samples = sweep(seconds, rate, channels)
    if kind in ("wav", "flac", "aiff", "ogg", "mp3"):
        with soundfile.SoundFile(file, "w", rate, channels, format=kind) as sound:
            for start in range(0, len(samples), rate):
                sound.write(samples[start : start + rate])
    else:
        format, codec = _MUXED[kind]
        with av.open(file, "w", format) as container:
            stream, frame = _add_sound(container, codec, samples, rate)
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def write_video(file, format, codec, options, *, count=60, variable=False, first=0, sound=False, muxing=None, turn=0):
    """Frames of 64x48 at 25 a second, of a bar that moves. With `variable`, some are shown for longer."""
    with av.open(file, "w", format, options=muxing or {}) as container:
        stream = container.add_stream(codec, 25, options=options, width=64, height=48, pix_fmt="yuv420p")
        stream.codec_context.thread_count = 1
        if turn:
            stream.set_display_rotation(turn)
        if sound:
            track, samples = _add_sound(container, "aac", sweep(count / 25, 16_000), 16_000)
            container.mux([*track.encode(samples), *track.encode(None)])
        time = first
        for number in range(count):
            pixels = np.full((48, 64, 3), 3 * number % 256, np.uint8)
            pixels[:20, number % 60 : number % 60 + 4] = 255, 0, 0
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = time, Fraction(1, 25)
            time += 1 + (number * number % 5 if variable else 0)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def all_frames(data):
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(video=0))
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), [frame.time for frame in frames]
