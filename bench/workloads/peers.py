"""Grain and SPDL on the JPEG workload. Every side decodes with the same Pillow function, on two cores.

SPDL's own decoders are not measured: they need FFmpeg's libraries, which pip does not install.
"""

import tarfile
import time
from contextlib import ExitStack, closing
from itertools import islice

import feedline as fl
from bench.harness import Bench, dataset, stopwatch, workload
from bench.workloads.workers import decode, tally, write_jpeg_shards


class TarSource:
    """Grain wants random access. The offsets are found before the clock starts."""

    def __init__(self, paths):
        self.samples = []
        for path in paths:
            with tarfile.open(path) as tar:
                places = [(member.offset_data, member.size) for member in tar]
            self.samples += [(path, {"jpg": a, "cls": b}) for a, b in zip(places[::2], places[1::2], strict=True)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, places = self.samples[index]
        with open(path, "rb") as file:
            return {name: (file.seek(offset), file.read(size))[1] for name, (offset, size) in places.items()}


def stack_up(pairs):
    import numpy as np

    images, labels = zip(*pairs, strict=True)
    return np.stack(images), np.array(labels)


def with_spdl(paths):
    from spdl.io import iter_tarfile
    from spdl.pipeline import PipelineBuilder

    def samples():
        for path in paths:
            with open(path, "rb") as file:
                members = iter_tarfile(file)
                yield from ({"jpg": jpg, "cls": cls} for (_, jpg), (_, cls) in zip(members, members, strict=True))

    # The best of a sweep over concurrency (2 to 16) and threads (2 to 8). Images come in the order that they finish.
    builder = PipelineBuilder().add_source(samples()).pipe(decode, concurrency=8)
    pipeline = builder.aggregate(32).pipe(stack_up).add_sink(4).build(num_threads=2)
    with pipeline.auto_stop():
        return tally(pipeline.get_iterator(timeout=60))


@workload("Shards of 500x375 JPEGs, Pillow decode and resize to 224, batch 32, beside Grain and SPDL")
def jpegs(bench: Bench) -> None:
    import grain

    count = bench.size(768, quick=128)
    folder = dataset(f"jpeg-shards-{count}", lambda folder: write_jpeg_shards(folder, count))
    paths = sorted(map(str, folder.glob("*.tar")))
    samples = fl.read_webdataset(paths)
    decoded = grain.MapDataset.source(TarSource(paths)).map(decode)

    with ExitStack() as stack:
        on_workers = stack.enter_context(fl.Loader(samples.map(decode).batch(32).collate(), workers=2))
        on_threads = stack.enter_context(fl.Loader(samples.threadpool_map(decode, max_workers=2).batch(32).collate()))
        grain_threads = decoded.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=128)).batch(32)
        # Grain's workers last as long as its iterator, so one endless iterator serves all the rounds.
        endless = decoded.repeat().to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)).batch(32)
        grain_workers = iter(endless.mp_prefetch(grain.MultiprocessingOptions(num_workers=2)))
        stack.enter_context(closing(grain_workers))

        def with_grain_workers():
            tally(islice(grain_workers, 6))  # what it prepared while other sides had their turn
            with stopwatch():
                work = tally(islice(grain_workers, count // 32))
            time.sleep(0.5)  # for it to fill up again, and leave the cores to the next side
            return work

        sides = {
            "feedline, workers": lambda: tally(on_workers),
            "feedline, threads": lambda: tally(on_threads),
            "Grain, workers": with_grain_workers,
            "Grain, threads": lambda: tally(grain_threads),
            "SPDL, threads": lambda: with_spdl(paths),
        }
        race = bench.race(sides, unit="images", rounds=3)
    race.rate("feedline, workers", "Grain, workers")
    race.rate("feedline, threads", "Grain, threads")
    race.rate("feedline, threads", "SPDL, threads")
    race.rate("feedline, workers", "SPDL, threads")
