"""Finding and decoding a video's frames by their numbers.

A file stores frames in the order of decoding, which with B-frames is not the order of showing, and at a variable rate
a frame's time does not follow from its number. But all that is stored before a keyframe is shown before all that is
stored from it on. So the frames can be numbered from any keyframe by sorting the times of the packets after it, and
only the count of frames before each keyframe has to be known. An MP4 file's index has that. Other files are read
through once, without decoding.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

from feedline.core.errors import DataError
from feedline.io.media import ffmpeg
from feedline.io.media.geometry import check_pixels

_MOST_REORDERED = 40
"""A frame is stored within this many places of where it is shown. H.264 and H.265 encoders stop at 16."""
_KEYFRAMES_TRIED = 3
_SKIPS_UNUSED_FRAMES = ("h264",)
"""The decoders that can safely pass over a frame that no other refers to."""


class _Keyframe(NamedTuple):
    frames_before: int
    time: int


class VideoFrames:
    """The frames of a container's first video stream. `reopen` gives a new container on the same file."""

    def __init__(self, reopen: Callable[[], Any]) -> None:
        self._reopen = reopen
        self._open()
        self._keyframes: list[_Keyframe] = []
        self._time_of: Callable[[Any], Any] = attrgetter("dts")
        self.count = self._count_from_index() or self._count_by_reading()

    @property
    def has_times(self) -> bool:
        return bool(self._keyframes)

    def _open(self) -> None:
        self._container = self._reopen()
        streams = [s for s in self._container.streams.video if not s.disposition & type(s.disposition).attached_pic]
        if not streams:
            raise DataError("The file has no video track.")
        self.stream = streams[0]
        self._decoder = ffmpeg.decoder_of(self.stream)
        check_pixels(self._decoder.height, self._decoder.width, ffmpeg.MAX_FRAME_PIXELS)

    def _packets(self) -> Iterator[Any]:
        return ffmpeg.packets_of(self._container, self.stream)

    def _count_from_index(self) -> int:
        stream = self.stream
        if "mp4" not in self._container.format.name or self._decoder.name == "vp8":
            return 0
        entries = stream.index_entries
        if not (len(entries) > 1 and stream.duration and entries[0].is_keyframe):
            return 0
        # The index of a fragmented file may hold only its first part.
        if (stream.duration - entries[-1].timestamp + entries[0].timestamp) * stream.time_base > 1:
            return 0
        # A file that was cut out of another can start with frames that refer to what is gone.
        first = list(islice(self._packets(), 2))
        if len(first) < 2 or (not first[1].is_discard and (first[1].pts or 0) < (first[0].pts or 0)):
            self._open()
            return 0
        count = 0
        for entry in entries:
            if entry.is_keyframe:
                self._keyframes.append(_Keyframe(count, entry.timestamp))
            count += not entry.is_discard  # An edit list hides it.
        return count

    def _count_by_reading(self) -> int:
        self._keyframes, self._time_of = [], attrgetter("pts")
        timed = not (self._container.format.name == "avi" and self._decoder.has_b_frames)
        times: list[int] = []
        for packet in self._packets():
            if packet.pts is None or not timed:
                timed = False
                break
            if packet.is_keyframe:
                self._keyframes.append(_Keyframe(len(times), packet.pts))
            if self._keyframes and self._is_shown(packet):
                times.append(packet.pts)
        if timed and times and len(set(times)) == len(times):
            return len(times)
        # Without times that tell the frames apart, only decoding can number them.
        self._keyframes = []
        return sum(1 for _ in self._all_frames())

    def _is_shown(self, packet: Any) -> bool:
        if packet.is_discard or (self._decoder.name == "vp8" and not memoryview(packet)[0] & 0x10):
            return False
        return bool(packet.pts >= self._keyframes[0].time)

    def _all_frames(self) -> Iterator[Any]:
        self._open()
        for packet in chain(self._packets(), [None]):
            yield from self._decoder.decode(packet)

    def _packets_from(self, keyframe: _Keyframe) -> Iterator[Any]:
        """Seeking can land before the keyframe, which costs only reading, or after it, which means starting over."""
        for seeks in (True, False):
            if seeks:
                self._container.seek(keyframe.time, stream=self.stream)
            else:
                self._open()
            packets = self._packets()
            for packet in packets:
                if packet.is_keyframe and (time := self._time_of(packet)) is not None and time >= keyframe.time:
                    if time == keyframe.time:
                        return chain([packet], packets)
                    break
        raise DataError(f"The video is damaged: the keyframe at frame {keyframe.frames_before:,} cannot be found.")

    def _keyframe_before(self, number: int) -> int:
        return bisect_right(self._keyframes, number, key=attrgetter("frames_before")) - 1

    def _read(self, group: int, last: int) -> tuple[list[Any], dict[int, int]]:
        """The packets from keyframe `group` that frame `last` may need, and by number the times of their frames."""
        keyframe = self._keyframes[group]
        packets, times = [], []
        for packet in self._packets_from(keyframe):
            if packet.pts is None:
                raise DataError(f"The video is damaged: a frame after frame {keyframe.frames_before:,} has no time.")
            packets.append(packet)
            if self._is_shown(packet):
                times.append(packet.pts)
                if keyframe.frames_before + len(times) > last + _MOST_REORDERED:
                    break
        return packets, dict(enumerate(sorted(times), keyframe.frames_before))

    def decode(self, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Yield each of the frames with its number. `numbers` must rise."""
        if not self.has_times:
            wanted = set(numbers)
            frames = zip(range(numbers[-1] + 1), self._all_frames(), strict=False)
            yield from ((number, _whole(frame, number)) for number, frame in frames if number in wanted)
            return
        run = [numbers[0]]
        for number in numbers[1:]:
            if self._keyframes[self._keyframe_before(number)].frames_before > run[-1] + 1:  # Seeking saves work.
                yield from self._decode_run(run)
                run = []
            run.append(number)
        yield from self._decode_run(run)

    def _decode_run(self, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        """Decoding from the nearest keyframe may not give a frame, so earlier ones are tried before that is damage.

        The frame may be shown before the keyframe that it is stored after. Or the encoder may refresh the picture
        bit by bit, as is done for live video, so that it is whole only some frames after a keyframe.
        """
        left, nearest = dict.fromkeys(numbers), self._keyframe_before(numbers[0])
        for group in range(nearest, max(-1, nearest - _KEYFRAMES_TRIED), -1):
            for number, frame in self._decode_from(group, list(left)):
                del left[number]
                yield number, frame
            if not left:
                return
        raise DataError(f"The video is cut or damaged: frame {min(left):,} of {self.count:,} cannot be decoded.")

    def _decode_from(self, group: int, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        """Yield those of the frames that come out whole when decoding starts at keyframe `group`."""
        packets, times = self._read(group, numbers[-1])
        if numbers[-1] not in times or times[numbers[0]] < packets[0].pts:
            return
        wanted = {times[number]: number for number in numbers}
        end = max(at for at, packet in enumerate(packets) if packet.pts in wanted) + 1
        decoder = self._decoder
        for packet in [*(packet for packet in packets[:end] if packet.pts >= packets[0].pts), None]:
            if packet is not None and decoder.name in _SKIPS_UNUSED_FRAMES:
                decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            for frame in decoder.decode(packet):
                _whole(frame, numbers[-1])
                if frame.pts in wanted:
                    yield wanted.pop(frame.pts), frame

    def number_at(self, seconds: float) -> int:
        """The frame that is on the screen this long after the first one. It is `count` after the end."""
        if not self.has_times:
            return min(self.count, int(seconds * (self.stream.guessed_rate or 25) + 1e-6))
        time = self._read(0, 0)[1][0] + (seconds + 1e-6) / self.stream.time_base
        later = bisect_right(self._keyframes, time, key=attrgetter("time"))
        last = self._keyframes[later].frames_before if later < len(self._keyframes) else self.count
        # An MP4 index has the times of decoding, which come earlier. So the nearest keyframes may be shown too late.
        for group in reversed(range(later)):
            packets, times = self._read(group, last)
            if last == self.count and time >= max(packet.pts + (packet.duration or 1) for packet in packets):
                return self.count
            if shown := [number for number, begins in times.items() if begins <= time]:
                return shown[-1]
        return 0


def _whole(frame: Any, number: int) -> Any:
    if frame.is_corrupt:
        raise DataError(f"The video is damaged at or before frame {number:,}.")
    return frame
