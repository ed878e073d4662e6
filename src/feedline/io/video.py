"""Decoding clips of a video, with or without their sound."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.io.audio import read_segment
from feedline.io.media import ffmpeg
from feedline.io.media.completeness import check_whole
from feedline.io.media.files import Media, opened
from feedline.io.media.frames import VideoFrames
from feedline.io.media.geometry import Size, check_size
from feedline.io.media.tracks import FFmpegTrack

if TYPE_CHECKING:
    from numpy.random import Generator

_FEWER = "Ask for fewer frames, or pass size=."


def decode_video(
    data: Media,
    frames: int | Sequence[int] | None = None,
    *,
    stride: int = 1,
    start: int | Sequence[int] | None = None,
    offset: float | None = None,
    rng: Generator | None = None,
    clips: int | None = None,
    size: int | Size | None = None,
    audio: bool = False,
    rate: int | None = None,
    mono: bool = True,
) -> Any:
    """Decode a clip, from bytes, a path or an open file, into a `(frames, height, width, 3)` array of RGB bytes.

    The clip is `whole[start::stride][:frames]`, and is found by seeking. A video that is cut, damaged or too short for
    the clip raises `DataError`.

    >>> from PIL import Image
    >>> first, *rest = [Image.new("RGB", (6, 4), (10 * n, 0, 0)) for n in range(20)]
    >>> first.save("fade.gif", append_images=rest, save_all=True, duration=100)
    >>> clip = fl.decode_video("fade.gif", frames=3, stride=2, start=5)
    >>> clip.shape, clip[:, 0, 0, 0].tolist()
    ((3, 4, 6, 3), [50, 70, 90])

    Args:
        frames: How many frames, by default all to the end. Or a list of their numbers, counted from the clip's start.
        stride: Take one frame in so many.
        start: The number of the first frame. A list of numbers gives a list of clips, from one opening of the file.
        offset: Start at the frame that is shown after so many seconds.
        rng: Start at a random frame, drawn from the generator that `random_map` gives.
        clips: Give a list of this many clips: random ones with `rng`, and else evenly spread.
        size: Resize to `(height, width)`, or one number for both.
        audio: Give `(frames, samples, rate)` for each clip. `rate` and `mono` are as in `decode_audio`.
    """
    steps = _steps(frames, checks.positive("stride", stride))
    starts = _check_starts(start, offset, rng, clips, steps)
    target = None if size is None else check_size(size)
    rate = None if rate is None else checks.positive("rate", rate)
    if rate is not None and not audio:
        raise ValueError("rate is the rate of the sound.\nPass audio=True too, or use stride to take fewer frames.")

    with opened(data, "decode_video") as file, ExitStack() as stack:
        check_whole(file, "video")
        video = VideoFrames(lambda: stack.enter_context(ffmpeg.container_of(file, "video")))
        span = 1 if steps is None else (steps[-1] if isinstance(steps, range) else max(steps)) + 1
        if offset:
            starts = [video.number_at(offset)]
        elif not starts:
            starts = _choose_starts(max(0, video.count - span), rng, clips)
        if max(starts) + span > video.count:
            raise DataError(
                f"The video has {video.count:,} frames, too few for a clip that spans {span:,} from frame "
                f"{max(starts):,}.\nAsk for less, or skip such videos with on_error."
            )
        if steps is None:
            numbers: list[Sequence[int]] = [range(first, video.count, stride) for first in starts]
        else:
            numbers = [[first + step for step in steps] for first in starts]
        results, times = _decode_clips(video, numbers, target)
        if audio:
            for index, clip in enumerate(numbers):
                (begins, _), (last, shown_for) = times[min(clip)], times[max(clip)]
                sound = _sound(file, begins, last + stride * shown_for, rate, mono)
                results[index] = (results[index], *sound)
    return results if clips is not None or _is_list(start) else results[0]


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def _numbers(name: str, values: Any) -> list[int]:
    if not len(values):
        raise ValueError(f"{name} is an empty list.")
    return [checks.non_negative(name, value) for value in values]


def _steps(frames: Any, stride: int) -> Sequence[int] | None:
    """How far each frame of a clip is from the clip's start."""
    if frames is None:
        return None
    if not _is_list(frames):
        return range(0, checks.positive("frames", frames) * stride, stride)
    if stride != 1:
        raise ValueError("stride does not go with a list of frames.\nPut the steps into the list.")
    return _numbers("frames", frames)


def _check_starts(start: Any, offset: Any, rng: Any, clips: Any, steps: Sequence[int] | None) -> list[int]:
    """Return the starts, if they are given as numbers."""
    chosen = rng is not None or clips is not None
    if (start is not None) + (offset is not None) + chosen > 1:
        raise ValueError("start, offset, and rng or clips each say where a clip starts.\nPass only one of them.")
    if chosen and steps is None:
        raise ValueError("With rng or clips, pass frames too: the length of a clip.")
    if rng is not None and not hasattr(rng, "bit_generator"):
        raise TypeError(f"rng must be a NumPy Generator, not {type(rng).__name__}.\nCall this from random_map.")
    if clips is not None:
        checks.positive("clips", clips)
    if offset:
        checks.seconds("offset", offset)
    if isinstance(start, float):
        raise TypeError(f"start is the number of a frame, not {start!r}.\nUse offset for seconds.")
    return [] if start is None else _numbers("start", start if _is_list(start) else [start])


def _choose_starts(latest: int, rng: Any, clips: int | None) -> list[int]:
    if rng is not None:
        return [int(draw * (latest + 1)) for draw in rng.random(clips or 1)]
    if clips is None:
        return [0]
    return [latest // 2] if clips == 1 else [latest * clip // (clips - 1) for clip in range(clips)]


def _decode_clips(
    video: VideoFrames, clips: list[Sequence[int]], target: Size | None
) -> tuple[list[Any], dict[int, tuple[float, float]]]:
    """Decode each frame once, however many clips it is in. Also give when each is shown, and for how long."""
    import av
    import numpy as np

    places: dict[int, list[tuple[int, int]]] = {}
    for index, clip in enumerate(clips):
        for place, number in enumerate(clip):
            places.setdefault(number, []).append((index, place))
    arrays: list[Any] = []
    times = {}
    to_rgb, usual_duration = av.video.reformatter.VideoReformatter(), 1 / float(video.stream.guessed_rate or 25)
    for number, frame in video.decode(sorted(places)):
        if not arrays:
            # A phone stores its frames as the sensor gives them, and notes how to turn them.
            turns = round(frame.rotation / 90) % 4
            stored = (frame.height, frame.width) if target is None else target[:: -1 if turns % 2 else 1]
            ffmpeg.check_decoded_size(sum(map(len, clips)) * stored[0] * stored[1] * 3, _FEWER)
            arrays = [np.empty((len(clip), *stored[:: -1 if turns % 2 else 1], 3), np.uint8) for clip in clips]
        pixels = to_rgb.reformat(frame, stored[1], stored[0], "rgb24", threads=1).to_ndarray()
        for index, place in places[number]:
            arrays[index][place] = np.rot90(pixels, turns) if turns else pixels
        tick = float(video.stream.time_base)
        shown = frame.pts * tick if video.has_times else number * usual_duration
        times[number] = shown, frame.duration * tick or usual_duration
    return arrays, times


def _sound(file: Any, begins: float, ends: float, rate: int | None, mono: bool) -> tuple[Any, int]:
    """The samples between two times, with silence where the sound track starts later or ends sooner."""
    import numpy as np

    with ffmpeg.container_of(file, "video") as container:
        track = FFmpegTrack(container, exact=False)
        rate = rate or track.rate
        start, count = round((begins - (track.start_time or 0)) * rate), max(0, round((ends - begins) * rate))
        ffmpeg.check_decoded_size(4 * count * track.channels, _FEWER)
        before = min(count, max(0, -start))
        found = read_segment(track, rate, mono, max(0, start), count - before)
    samples = np.zeros((count, *found.shape[1:]), np.float32)
    samples[before : before + len(found)] = found
    return samples, rate
