import io
from functools import cache

import av
import numpy as np
import pytest

import feedline as fl
from feedline.io.media import ffmpeg
from tests.io.media_files import all_frames, audio_file, write_video

H264 = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}
OPEN_GOP = {"x264-params": "keyint=10:min-keyint=10:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
HEVC = {"x265-params": "keyint=10:bframes=3:b-adapt=0:log-level=none:pools=none", "preset": "ultrafast"}
KINDS = {
    "B-frames": (("mp4", "libx264", H264), {"sound": True}),
    "variable rate": (("mp4", "libx264", H264), {"variable": True}),
    "open groups": (("mp4", "libx264", OPEN_GOP), {}),
    "gradual refresh": (("mp4", "libx264", {"x264-params": "keyint=12:intra-refresh=1:scenecut=0"}), {}),
    "edit list": (("mp4", "libx264", H264), {"first": -17}),
    "fragments": (("mp4", "libx264", H264), {"muxing": {"movflags": "frag_keyframe"}}),
    "HEVC": (("mp4", "libx265", HEVC), {}),
    "Matroska": (("matroska", "libx264", OPEN_GOP), {"variable": True}),
    "VP9": (("webm", "libvpx-vp9", {"g": "12", "cpu-used": "8"}), {}),
    "transport stream": (("mpegts", "libx264", H264), {"first": 500}),
    "program stream": (("mpeg", "mpeg2video", {"g": "12", "bf": "2"}), {}),
    "FLV": (("flv", "libx264", H264), {}),
    "AVI": (("avi", "mpeg4", {"g": "12"}), {}),
    "AVI with B-frames": (("avi", "libx264", H264), {}),
    "bare H.264": (("h264", "libx264", H264), {}),
}


@cache
def video(kind):
    arguments, options = KINDS[kind]
    write_video(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[] if kind in ("variable rate", "Matroska") else pytest.mark.slow) for kind in KINDS],
)
def test_a_clip_is_that_slice_of_all_the_frames(kind):
    whole, _ = all_frames(video(kind))
    assert np.array_equal(fl.decode_video(video(kind)), whole)
    for start in range(len(whole) - 4):
        clip = fl.decode_video(video(kind), 3, stride=2, start=start)
        assert np.array_equal(clip, whole[start : start + 5 : 2]), start
    numbers = [len(whole) - 1, 9, 0, 29, 9]
    assert np.array_equal(fl.decode_video(video(kind), numbers), whole[numbers])
    with pytest.raises(fl.DataError, match=f"has {len(whole)} frames, too few for a clip that spans 5"):
        fl.decode_video(video(kind), 3, stride=2, start=len(whole) - 4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["variable rate", "open groups", "edit list", "Matroska", "transport stream", "AVI"])
def test_an_offset_gives_the_frame_that_is_on_the_screen_then(kind):
    whole, times = all_frames(video(kind))
    for number in range(0, len(whole), 3):
        for late in (0, 0.039):
            (frame,) = fl.decode_video(video(kind), 1, offset=times[number] - times[0] + late)
            assert np.array_equal(frame, whole[number]), number
    with pytest.raises(fl.DataError, match="too few"):
        fl.decode_video(video(kind), 1, offset=100)


def test_an_offset_before_keyframes_that_are_decoded_early_gives_its_own_frame():
    write_video(
        file := io.BytesIO(),
        "mp4",
        "libx264",
        {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0"},
        count=70,
        variable=True,
        first=-5,
    )
    whole, times = all_frames(file.getvalue())
    clips = [fl.decode_video(file, 1, offset=time - times[0] + 0.01) for time in times[55:]]
    assert np.array_equal(np.concatenate(clips), whole[55:])


@pytest.mark.slow
def test_a_late_clip_of_an_mp4_file_is_found_without_reading_up_to_it():
    class Counting(io.BytesIO):
        count = 0

        def read(self, length):
            self.count += len(data := super().read(length))
            return data

    with av.open(file := Counting(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 25, width=128, height=128, bit_rate=10**8, options={"g": "10"})
        for pixels in np.random.default_rng(0).integers(0, 256, (400, 128, 128, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
    fl.decode_video(file, 4, start=300)
    assert 0 < file.count < len(file.getvalue()) / 4


def test_several_clips_come_from_one_call():
    data, (whole, _) = video("B-frames"), all_frames(video("B-frames"))

    def starts(clips):
        return [next(n for n in range(60) if np.array_equal(clip, whole[n : n + 4])) for clip in clips]

    assert starts(fl.decode_video(data, 4, start=[50, 2, 3])) == [50, 2, 3]
    assert starts(fl.decode_video(data, 4, clips=3)) == [0, 28, 56]
    assert starts(fl.decode_video(data, 4, clips=1)) == [28]
    assert set(starts(fl.decode_video(data, 4, clips=500, rng=np.random.default_rng(0)))) == set(range(57))
    assert starts(fl.items([data] * 3).random_map(lambda data, rng: fl.decode_video(data, 4, rng=rng))) == [10, 4, 56]


@pytest.mark.parametrize("rate", [None, 8000])
def test_a_clips_sound_is_what_plays_during_it(rate):
    whole, found_rate = fl.decode_audio(video("B-frames"), rate)
    clips = fl.decode_video(video("B-frames"), 5, stride=2, start=[0, 35], audio=True, rate=rate)
    for (frames, samples, clip_rate), first in zip(clips, [0, 35], strict=True):
        assert (len(frames), clip_rate) == (5, found_rate)
        assert np.allclose(samples, whole[first * found_rate // 25 : (first + 10) * found_rate // 25], atol=1e-4)


def test_a_missing_track_is_an_error():
    with pytest.raises(fl.DataError, match="no sound track"):
        fl.decode_video(video("HEVC"), 1, audio=True)
    with pytest.raises(fl.DataError, match="no video track"):
        fl.decode_video(audio_file("m4a"))


def test_frames_are_resized_and_stood_upright():
    write_video(file := io.BytesIO(), "mp4", "libx264", H264, count=3, turn=90)
    assert np.array_equal(fl.decode_video(file), np.rot90(all_frames(file.getvalue())[0], axes=(1, 2)))
    assert fl.decode_video(file, size=(10, 20)).shape == (3, 10, 20, 3)
    assert fl.decode_video(video("AVI"), 2, size=(10, 20)).shape == (2, 10, 20, 3)


@pytest.mark.parametrize("share", [0, 0.01, 0.6, 0.97])
@pytest.mark.parametrize("kind", ["B-frames", "fragments", "Matroska", "VP9", "AVI", "FLV", "transport stream"])
def test_a_cut_video_is_an_error_even_if_the_clip_is_whole(kind, share, tmp_path):
    (tmp_path / "cut").write_bytes(video(kind)[: int(len(video(kind)) * share) // 2 * 2 + 1])
    with pytest.raises(fl.DataError, match=r"cut: The .*cut"):
        fl.decode_video(tmp_path / "cut", 2)


@pytest.mark.parametrize("kind", ["open groups", "Matroska", "VP9", "transport stream", "AVI"])
def test_a_hole_in_a_video_is_an_error_and_not_other_frames(kind):
    data = bytearray(video(kind))
    with av.open(io.BytesIO(data)) as container:
        at = list(container.demux(video=0))[25].pos
    data[at - 20 : at + 200] = bytes(220)
    with pytest.raises(fl.DataError, match="damaged"):
        fl.decode_video(data)


def test_too_many_frames_or_pixels_are_refused(monkeypatch):
    monkeypatch.setattr(ffmpeg, "MAX_DECODED_BYTES", 100_000)
    with pytest.raises(fl.DataError, match="552,960 bytes or more, over the limit"):
        fl.decode_video(video("B-frames"))
    monkeypatch.setattr(ffmpeg, "MAX_FRAME_PIXELS", 1000)
    with pytest.raises(fl.DataError, match="64 x 48 pixels, which is over the limit"):
        fl.decode_video(video("B-frames"), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "1 or more"),
        ({"frames": []}, "empty list"),
        ({"frames": [1], "stride": 2}, "stride does not go"),
        ({"start": 1.5}, "Use offset for seconds"),
        ({"start": 1, "rng": np.random.default_rng()}, "only one of them"),
        ({"clips": 2}, "pass frames too"),
        ({"rate": 8}, "rate of the sound"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_file_is_opened(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.decode_video("missing.mp4", **options)
