import io
import socket
import sys

import numpy as np
import pytest
import soundfile
import soxr

import feedline as fl
from feedline.io.media import ffmpeg
from tests.io.media_files import audio_file, sweep

KINDS = ["wav", "flac", "aiff", "mp3", "ogg", "opus", "oga", "m4a", "webm"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_gives_the_sound_that_was_written_with_no_delay(kind):
    samples, rate = fl.decode_audio(audio_file(kind), mono=False)
    written = sweep(4, rate, 2)
    assert samples.dtype == np.float32
    assert 0 <= len(samples) - len(written) < (1024 if kind == "m4a" else 1)
    assert np.abs(samples[: len(written)] - written).mean() < 0.02
    assert np.allclose(fl.decode_audio(audio_file(kind))[0], samples.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize("rate", [16_000, *(pytest.param(rate, marks=pytest.mark.slow) for rate in (None, 50_001))])
@pytest.mark.parametrize("kind", KINDS)
def test_a_segment_is_that_slice_of_the_whole(kind, rate):
    whole, own_rate = fl.decode_audio(audio_file(kind))
    whole = whole if rate is None else soxr.resample(whole, own_rate, rate)
    for offset in [0, 0.001, 0.61, 1.2345, 3.7, 3.99] if rate else np.arange(0, 4, 0.13):
        segment, found_rate = fl.decode_audio(audio_file(kind), rate, offset=offset, duration=0.2)
        expected = whole[round(offset * found_rate) :][: round(0.2 * found_rate)]
        assert (found_rate, len(segment)) == (rate or own_rate, len(expected))
        assert np.abs(segment - expected).max() < 1e-4, offset


@pytest.mark.parametrize("kind", ["wav", "flac"])
def test_a_segment_of_a_long_file_is_found_without_reading_up_to_it(kind):
    class Counting(io.BytesIO):
        count = 0

        def read(self, length):
            self.count += len(data := super().read(length))
            return data

    file = Counting(audio_file(kind, seconds=60))
    assert len(fl.decode_audio(file, offset=50, duration=1)[0]) == 22_050
    assert 0 < file.count < len(file.getvalue()) / 5


@pytest.mark.parametrize("kind", KINDS)
def test_an_offset_beyond_the_end_is_an_error(kind):
    with pytest.raises(fl.DataError, match="ends before offset=9 seconds"):
        fl.decode_audio(audio_file(kind), offset=9)


@pytest.mark.parametrize("share", [0, 0.002, 0.5, 0.97])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_an_error_that_names_it(kind, share, tmp_path):
    data = audio_file(kind)
    (tmp_path / "cut").write_bytes(data[: int(len(data) * share)])
    with pytest.raises(fl.DataError, match=r"cut: The .*cut"):
        fl.decode_audio(tmp_path / "cut")


@pytest.mark.parametrize("kind", ["flac", "mp3", "ogg", "opus", "m4a"])
def test_a_hole_in_a_file_is_an_error(kind):
    data = bytearray(audio_file(kind))
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    with pytest.raises(fl.DataError, match="damaged"):
        fl.decode_audio(data)


def test_a_wav_file_that_was_written_to_a_pipe_is_whole():
    data = bytearray(audio_file("wav"))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert len(fl.decode_audio(data)[0]) == 4 * 22_050


def test_a_rate_that_cannot_be_right_is_not_resampled():
    soundfile.write(file := io.BytesIO(), np.zeros(1000), 2, format="wav")
    with pytest.raises(fl.DataError, match="states a rate of 2,"):
        fl.decode_audio(file, 16_000)
    assert fl.decode_audio(file)[1] == 2


def test_mp3_in_a_wav_file_is_whole():
    assert 0 <= len(fl.decode_audio(audio_file("mp3 in wav"))[0]) - 4 * 22_050 < 2304


@pytest.mark.parametrize("tail", [b"TAG" + bytes(125), bytes(700), b"LYRICSBEGIN" + b"la" * 300 + b"LYRICS200"])
def test_tags_and_padding_after_an_mp3_files_sound_are_no_damage(tail):
    assert np.array_equal(fl.decode_audio(audio_file("mp3") + tail)[0], fl.decode_audio(audio_file("mp3"))[0])


def test_a_file_with_no_samples_gives_none():
    soundfile.write(file := io.BytesIO(), np.zeros(0), 8000, format="wav")
    assert [fl.decode_audio(file, rate)[0].shape for rate in (None, 16_000)] == [(0,), (0,)]


@pytest.mark.parametrize("kind", ["flac", "opus", "m4a"])
def test_too_much_sound_is_refused_and_a_segment_of_it_is_not(kind, monkeypatch):
    monkeypatch.setattr(ffmpeg, "MAX_DECODED_BYTES", 200_000)
    with pytest.raises(fl.DataError, match="over the limit of 200,000"):
        fl.decode_audio(audio_file(kind))
    fl.decode_audio(audio_file(kind), offset=2, duration=0.1)


@pytest.mark.parametrize("decode", [fl.decode_audio, fl.decode_video])
def test_a_playlist_opens_no_other_file_and_no_url(decode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(audio_file("mp3"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n"
        for text in ["ffconcat version 1.0\nfile other.mp3\n", playlist.format("other.mp3"), playlist.format(url)]:
            (tmp_path / "list.m3u8").write_text(text)
            for given in ("list.m3u8", text.encode()):
                with pytest.raises(fl.DataError, match="of a known format"):
                    decode(given)
        with pytest.raises(ValueError, match="does not fetch"):
            decode(url)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_damaged_file_is_skipped_and_decode_alone_leaves_audio_as_bytes():
    samples = fl.items([{"flac": audio_file("flac")[:5000]}, {"flac": audio_file("flac")}])
    (sample,) = samples.decode(decoders={"flac": fl.decode_audio}, on_error="skip")
    assert sample["flac"][1] == 22_050
    assert list(samples.decode()) == list(samples)


def test_a_missing_extra_is_named_and_is_not_skipped(monkeypatch):
    files = fl.items([audio_file("flac")])
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ImportError, match=r"feedline\[audio\]"):
        list(files.map(fl.decode_audio, on_error="skip"))
