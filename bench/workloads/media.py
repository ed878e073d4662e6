"""Images, audio and video. Every rate is for a second of CPU time, summed over all processes and threads.

`make bench` puts FFmpeg's libraries, which SPDL's decoders need, and DALI into folders of the environment. The first
takes micromamba, and the second Linux. A peer whose folder is missing is left out, with a line that says so.
"""

import logging
import os
import sys
import time
from collections import deque
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np

import feedline as fl
from bench.harness import Bench, Race, dataset, workload
from bench.processes import call_beside
from feedline.io.media.geometry import random_box
from feedline.io.media.jpeg import decode_rows, size_of

FFMPEG, DALI = Path(sys.prefix, "ffmpeg"), Path(sys.prefix, "dali")
SCALE, RATIO, BATCH = (0.08, 1.0), (3 / 4, 4 / 3), 32
FILTERS = ("BILINEAR", "BICUBIC")


def cpu_seconds():
    import psutil

    me = psutil.Process()
    # The third and fourth times are those of children that have ended.
    others = sum(me.cpu_times()[2:4]) + sum(sum(child.cpu_times()[:4]) for child in me.children(recursive=True))
    return time.process_time() + others


def cpu_race(bench, sides, unit, rounds):
    """`Bench.race` by CPU time. The sides keep their processes between rounds, and round 0 is a warm-up."""
    rates = {name: [] for name in sides}
    for turn in range(2 if bench.quick else rounds + 1):
        done = {}
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            began = cpu_seconds()
            done[name] = sides[name]()
            rates[name].append(done[name][0] / max(cpu_seconds() - began, 0.001))
        if len(set(done.values())) > 1:
            raise ValueError(f"The sides did unequal work: {done}")
    for name, samples in rates.items():
        del samples[0]
        bench.value(name, samples, f"{unit}/CPU-s")
    return Race(bench, rates)


def warm_up(loader):
    """A loader starts some workers only once its function has proved slow, which can take several short epochs."""
    until = time.monotonic() + 2
    while time.monotonic() < until:
        deque(loader, maxlen=0)


def write_image_folder(folder, pictures, count):
    """One file in a hundred is cut short."""
    from bench.photographs import jpeg

    files = [jpeg(picture) for picture in pictures]
    for number in range(count):
        (folder / str(number % 10)).mkdir(exist_ok=True)
        data = files[number % len(files)]
        (folder / str(number % 10) / f"{number}.jpg").write_bytes(data[:100] if number % 100 == 5 else data)


def tally(batches):
    count = total = 0
    for images, labels in batches:
        assert tuple(images.shape[1:]) == (224, 224, 3)
        count, total = count + len(images), total + int(labels.sum())
    return count, total


def crop_with_feedline(sample, rng):
    return fl.random_resized_crop(sample["image"], rng, 224), sample["label"]


def crop_with_pillow(file, rng, resampling="BILINEAR"):
    """The calls that torchvision's loader, `RandomResizedCrop` and `RandomHorizontalFlip` make."""
    from PIL import Image

    image, mirrored = Image.open(file).convert("RGB"), rng.random() < 0.5
    top, left, height, width = random_box((image.height, image.width), rng, SCALE, RATIO)
    image = image.crop((left, top, left + width, top + height)).resize((224, 224), Image.Resampling[resampling])
    return np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else image)


class PillowDataset:
    def __init__(self, samples):
        self.samples, self.rng = samples, np.random.default_rng(0)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        try:
            return crop_with_pillow(path, self.rng), label
        except OSError:
            return None


def collate_the_rest(samples):
    from torch.utils.data import default_collate

    return default_collate([sample for sample in samples if sample is not None])


def with_spdl(samples):
    """Two threads decode with FFmpeg, whose filters crop, resize and flip."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    logging.getLogger("spdl").setLevel(logging.CRITICAL)
    spdl.io.utils.set_ffmpeg_log_level(-8)
    rng = np.random.default_rng(0)

    def decode(sample):
        packets = spdl.io.demux_image(sample[0])
        top, left, height, width = random_box((packets.height, packets.width), rng, SCALE, RATIO)
        filters = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=bilinear," + "hflip," * (rng.random() < 0.5)
        return spdl.io.decode_packets(packets, filter_desc=filters + "format=rgb24"), sample[1]

    def collate(batch):
        frames, labels = zip(*batch, strict=True)
        return spdl.io.to_numpy(spdl.io.convert_frames(list(frames))), np.array(labels)

    builder = PipelineBuilder().add_source(samples).pipe(decode, concurrency=2).aggregate(BATCH).pipe(collate)
    pipeline = builder.add_sink(2).build(num_threads=2)
    with pipeline.auto_stop():
        return tally(pipeline.get_iterator(timeout=60))


@cache
def dali_pipeline(samples):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=2, device_id=None, seed=0, exec_async=False, exec_pipelined=False)
    def pipeline():
        paths, labels = zip(*samples, strict=True)
        files, labels = fn.readers.file(files=list(paths), labels=list(labels), pad_last_batch=True)
        images = fn.decoders.image_random_crop(files, device="cpu", random_area=SCALE, random_aspect_ratio=RATIO)
        return fn.flip(fn.resize(images, size=[224, 224]), horizontal=fn.random.coin_flip()), labels

    return pipeline()


def with_dali(samples):
    """DALI on the CPU. It cannot skip a bad file, so it is given only the good ones."""
    pipeline = dali_pipeline(samples)
    lefts = range(len(samples), 0, -BATCH)
    return tally([part.as_array()[:left] for part in pipeline.run()] for left in lefts)


def huffman_codes_alone(samples):
    """A limit: the files at an eighth of their size, down to a crop's last row, with no resizing and no batches.

    That is little more than reading their Huffman codes, which no decoder can pass over to reach a crop.
    """
    rng = np.random.default_rng(0)
    for path, _ in samples:
        size = size_of(data := Path(path).read_bytes())
        box = random_box(size, rng, SCALE, RATIO)
        decode_rows(data, size, 0, box.top + box.height - 32, 8)  # At that scale it reads 32 rows more.
    return len(samples), sum(label for _, label in samples)


def race_crops(bench, name, pictures, count, at_least, rounds):
    from torch.utils.data import DataLoader

    folder = dataset(f"photos-{name}-{count}", lambda folder: write_image_folder(folder, pictures(), count))
    images = fl.image_folder(folder)
    samples = [(str(sample["image"]), sample["label"]) for sample in images]
    peer = DataLoader(
        PillowDataset(samples), BATCH, shuffle=True, num_workers=2, collate_fn=collate_the_rest, persistent_workers=True
    )
    pipe = images.shuffle().random_map(crop_with_feedline, on_error="skip").batch(BATCH).collate()
    logging.getLogger("feedline").setLevel(logging.ERROR)
    with fl.Loader(pipe, workers=2) as loader:
        warm_up(loader)
        sides = {"feedline": lambda: tally(loader), "DataLoader with Pillow": lambda: tally(peer)}
        good = tuple(sample for sample in samples if os.path.getsize(sample[0]) > 100)
        for peer_name, home, fn, files in ("SPDL", FFMPEG, with_spdl, samples), ("DALI", DALI, with_dali, good):
            if home.is_dir():
                with mock.patch.dict(os.environ, LD_LIBRARY_PATH=str(home / "lib")):
                    call_beside(home, os.getpid)  # Its process starts here, and looks for libraries there.
                sides[peer_name] = partial(call_beside, home, fn, files)
            else:
                print(f"  {peer_name} is left out: there is no {home}")
        race = cpu_race(bench, sides | {"Huffman codes alone": partial(huffman_codes_alone, good)}, "images", rounds)
    race.rate("feedline", "DataLoader with Pillow", at_least=at_least)
    for other in list(sides)[2:]:
        race.rate("feedline", other)
    race.rate("Huffman codes alone", "DataLoader with Pillow")


@workload("Random resized crop to 224 with a flip and skips, from 500x375, 2 workers")
def crops(bench: Bench) -> None:
    """Class folders of JPEGs of quality 90, one in a hundred cut short, into batches of 32 as bytes."""
    from bench.photographs import fitted

    race_crops(bench, "small", partial(fitted, (500, 375)), bench.size(384, quick=64), 3, rounds=3)


@workload("The same from 2048x1536, enlarged photographs")
def large_crops(bench: Bench) -> None:
    """No photograph at hand is that large. Enlarged ones are smoother than a camera's, which favours feedline."""
    from bench.photographs import fitted

    race_crops(bench, "enlarged", partial(fitted, (2048, 1536)), bench.size(64, quick=8), 5, rounds=2)


@workload("The same from 2048x1536, tiled photographs")
def sharp_large_crops(bench: Bench) -> None:
    """These are sharp down to the pixel, so that more time goes into Huffman codes, which no decoder can pass over."""
    from bench.photographs import tiled

    race_crops(bench, "tiled", partial(tiled, (2048, 1536)), bench.size(32, quick=8), 5, rounds=2)


def centre_with_pillow(file, resampling="BILINEAR"):
    from PIL import Image

    image = Image.open(file).convert("RGB")
    width, height = (256 * side // min(image.size) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    return np.array(
        image.resize((width, height), Image.Resampling[resampling]).crop((left, top, left + 224, top + 224))
    )


@workload("How far the crops are from Pillow's, and whether ResNet-50 agrees")
def agreement(bench: Bench) -> None:
    """The same boxes and flips on both sides, from seven photographs at 500x375, and tiled to 2048x1536.

    Distances are in levels of 255. The classifier is microsoft/resnet-50, which is downloaded. Many random crops show
    no clear object, and there the first class is a toss-up, so those that it is sure of are also counted apart.
    Pillow's bicubic filter against its bilinear one shows how much a harmless change moves the classes.
    """
    import io

    import torch
    from transformers import ResNetForImageClassification

    from bench.photographs import fitted, jpeg, tiled

    def random_crops(data, seed):
        with_pillow = (crop_with_pillow(io.BytesIO(data), np.random.default_rng(seed), name) for name in FILTERS)
        return fl.random_resized_crop(data, np.random.default_rng(seed)), *with_pillow

    def central_crops(data):
        return fl.center_crop(data), *(centre_with_pillow(io.BytesIO(data), name) for name in FILTERS)

    model, triples = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval(), []
    for name, pictures, each in ("500x375", fitted((500, 375)), 5), ("2048x1536", tiled((2048, 1536)), 1):
        files = [jpeg(picture) for picture in pictures[: bench.size(7, quick=1)]]
        random = [random_crops(data, seed) for seed, data in enumerate(files * each)]
        for kind, crops in ("random", random), ("central", [*map(central_crops, files)]):
            distances = np.abs(np.diff(np.array(crops, np.int16)[:, :2], axis=1))
            bench.value(f"mean distance, {kind} crops of {name}", distances.mean(), "levels")
            bench.value(f"99th percentile, {kind} crops of {name}", np.percentile(distances, 99), "levels")
            triples += crops

    def chances(images):
        with torch.inference_mode():
            batches = fl.normalize(np.stack(images), dtype=torch.float32, layout="channels_last").split(8)
            return torch.cat([model(batch).logits.softmax(1) for batch in batches])

    ours, bilinear, bicubic = map(chances, zip(*triples, strict=True))
    sure = bilinear.amax(1) > 0.5
    for side, found in ("feedline", ours), ("Pillow's bicubic", bicubic):
        same = 100 * (found.argmax(1) == bilinear.argmax(1)).float()
        bench.value(f"same first class, {side}, {len(same)} crops", same.mean(), "%")
        bench.value(f"same first class, {side}, {sure.sum()} over 50% sure", same[sure].mean(), "%")


def write_recordings(folder, seconds):
    import soundfile

    rng, time = np.random.default_rng(0), np.arange(44_100 * seconds) / 44_100
    for number in range(2):
        voice = np.sin(2 * np.pi * (150 + 50 * number) * time + 40 * np.sin(3 * time)) * np.sin(5 * time) ** 2
        soundfile.write(folder / f"{number}.flac", 0.3 * voice + 0.01 * rng.standard_normal(len(time)), 44_100)


def load_segment(segment):
    path, offset, duration = segment
    return fl.decode_audio(path, 16_000, offset=offset, duration=duration)[0]


def tally_samples(batches):
    """The number of segments, and of samples with the padding."""
    return tuple(map(sum, zip(*((len(batch), int(np.prod(batch.shape))) for batch in batches), strict=True)))


def in_buckets(segments):
    durations = sorted({duration for *_, duration in segments})
    buckets = [[segment for segment in segments if segment[2] == duration] for duration in durations]
    return [bucket[first : first + 8] for bucket in buckets for first in range(0, len(bucket), 8)]


def with_soundfile(segments):
    import soundfile
    import soxr

    def load(path, offset, duration):
        samples, rate = soundfile.read(path, duration * 44_100, round(offset * 44_100), dtype="float32")
        return soxr.resample(samples, rate, 16_000)

    return tally_samples(np.stack([load(*segment) for segment in batch]) for batch in in_buckets(segments))


def with_lhotse(segments):
    from lhotse import CutSet, Recording
    from lhotse.dataset.collation import collate_audio

    whole = {path: Recording.from_file(path).resample(16_000).to_cut() for path in {path for path, *_ in segments}}
    batches = (
        CutSet.from_cuts(whole[path].truncate(offset=offset, duration=duration) for path, offset, duration in batch)
        for batch in in_buckets(segments)
    )
    return tally_samples(collate_audio(cuts)[0] for cuts in batches)


@workload("Segments of 10 s from long FLAC files to 16 kHz, batched by duration, 2 workers")
def audio(bench: Bench) -> None:
    """Segments of 9, 10 and 11 s, in batches of 8, from 10 minutes of a synthetic voice with noise at 44.1 kHz.

    The bare loop and Lhotse run in one process, on batches that are sorted out beforehand. Without torchaudio, Lhotse
    resamples with SciPy.
    """
    seconds, rng = bench.size(600, quick=30), np.random.default_rng(0)
    folder = dataset(f"flac-{seconds}", lambda folder: write_recordings(folder, seconds))
    segments = [
        (str(folder / f"{n % 2}.flac"), int(rng.integers(100 * (seconds - 12))) / 100, 9 + n % 3)
        for n in range(bench.size(72, quick=12))
    ]
    batches = fl.items(segments).shuffle().bucket_by(lambda segment: segment[2], 8)
    with fl.Loader(batches.map_each(load_segment, on_error="skip").collate(pad=0), workers=2) as loader:
        warm_up(loader)
        sides = {
            "feedline": lambda: tally_samples(loader),
            "soundfile and soxr": partial(with_soundfile, segments),
            "Lhotse": partial(with_lhotse, segments),
        }
        race = cpu_race(bench, sides, "segments", rounds=3)
    race.rate("feedline", "soundfile and soxr", at_least=0.9)
    race.rate("feedline", "Lhotse")


def write_videos(folder, frames):
    from bench.photographs import tiled, write_pan

    for number, picture in enumerate(tiled((960, 560))[:2]):
        write_pan(folder / f"{number}.mp4", picture, frames)


def load_clip(clip):
    return fl.decode_video(clip[0], 8, stride=4, start=clip[1], size=224)


def clip_with_pyav(path, start):
    """It takes a frame's number from its time, which is right only at a constant rate."""
    import av

    with av.open(path) as container:
        stream, frames = container.streams.video[0], []
        stream.thread_count, to_rgb = 1, av.video.reformatter.VideoReformatter()
        ticks = int(1 / (stream.average_rate * stream.time_base))
        container.seek(start * ticks, stream=stream)
        for frame in container.decode(stream):
            if frame.pts == (start + 4 * len(frames)) * ticks:
                frames.append(to_rgb.reformat(frame, 224, 224, "rgb24", threads=1).to_ndarray())
                if len(frames) == 8:
                    return np.stack(frames)


def tally_pixels(batches):
    return tuple(map(sum, zip(*((len(batch), int(batch[:, :, ::16, ::16].sum())) for batch in batches), strict=True)))


@workload("Clips of 8 frames from 360p H.264, 2 workers")
def video(bench: Bench) -> None:
    """Every fourth frame from a random start, at 224x224, in batches of 4, from videos of 10 s. Pixels are equal."""
    frames, rng = bench.size(300, quick=40), np.random.default_rng(0)
    folder = dataset(f"pans-{frames}", lambda folder: write_videos(folder, frames))
    clips = [(str(folder / f"{n % 2}.mp4"), int(rng.integers(frames - 28))) for n in range(bench.size(24, quick=4))]

    def bare():
        starts = range(0, len(clips), 4)
        return tally_pixels(np.stack([clip_with_pyav(*clip) for clip in clips[at : at + 4]]) for at in starts)

    with fl.Loader(fl.items(clips).map(load_clip, on_error="skip").batch(4).collate(), workers=2) as loader:
        warm_up(loader)
        race = cpu_race(bench, {"feedline": lambda: tally_pixels(loader), "PyAV": bare}, "clips", rounds=3)
    race.rate("feedline", "PyAV", at_least=0.9)


@workload("Normalizing a batch of 64 images into NCHW floats")
def normalizing(bench: Bench) -> None:
    import torch

    images = np.random.default_rng(0).integers(0, 256, (bench.size(64), 224, 224, 3), np.uint8)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    def with_torch():
        return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().float().div_(255).sub_(mean).div_(std)

    def work(normalize):
        return lambda: (4 * len(images), round(sum(float(normalize()[:, :, 0, 0].mean()) for _ in range(4)), 3))

    race = cpu_race(bench, {"feedline": work(partial(fl.normalize, images)), "torch": work(with_torch)}, "images", 5)
    race.rate("feedline", "torch")
