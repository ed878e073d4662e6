"""DataPipe programs, written against whichever package they are given. They run in an empty folder."""

import bz2
import gzip
import importlib
import io
import lzma
import os
import random
import tarfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tests.differential.outcomes import outcome, surface

MODULES = [
    "datapipes",
    "datapipes.iter",
    "datapipes.map",
    "datapipes.utils",
    "dataloader2",
    "dataloader2.adapter",
    "dataloader2.graph",
    "dataloader2.random",
]
RANDOM_PIPELINES = 600

SAME = (Path(__file__).parent / "same.txt").read_text().splitlines()
"""One program a line. After a `~`, the order of its items is left open."""

DIFFERENT = dict(line.split("  ->  ") for line in (Path(__file__).parent / "different.txt").read_text().splitlines())
"""Programs whose outcome differs on purpose, each with feedline's."""


def write_files():
    from PIL import Image

    os.makedirs("d/s")
    texts = {"a.txt": "x\r\ny\n\nz", "b.csv": 'h,i\n1,"a\nb"\n\n3,4,5\n6\n', "s/c.json": '{"a":1}', "empty.txt": ""}
    for name, text in texts.items():
        Path("d", name).write_bytes(text.encode())
    Path("latin.txt").write_bytes(b"ok\ncaf\xe9\n")
    Image.new("RGB", (2, 1), (255, 0, 0)).save("red.png")
    with tarfile.open("t.tar.gz", "w:gz") as archive:
        archive.add("d")
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.write("d")
        archive.write("d/a.txt")
    for ending, module in {"gz": gzip, "xz": lzma, "bz2": bz2}.items():
        Path(f"a.txt.{ending}").write_bytes(module.compress(b"hi\nho"))


async def double(x):
    return 2 * x


class Backwards:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return reversed(list(self.source))


class Draws:
    def __iter__(self):
        return (random.random() for _ in range(4))


def draws(item):
    return random.random(), np.random.rand(), torch.rand(()).item()


def seed_random(datapipe, worker, *seed_generator):
    random.seed(42 + worker.worker_id)
    return datapipe


def seeding(*seeds):
    """A function that seeds torch with the next of these on each call."""
    return partial(next, map(torch.manual_seed, seeds))


def namespace(package):
    names = {"M": importlib.import_module(f"{package}.datapipes.map"), "io": io, "os": os}
    for name in ("datapipes.iter", "datapipes.utils", "dataloader2", "dataloader2.adapter", "dataloader2.graph"):
        module = importlib.import_module(f"{package}.{name}")
        names |= {export: getattr(module, export) for export in module.__all__}
    wrap = names["IterableWrapper"]

    class Doubled(names["IterDataPipe"]):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            for item in self.source:
                yield from (item, item)

        def __len__(self):
            return 2 * len(self.source)

    class Serving(names["ReadingServiceInterface"]):
        def __init__(self, wrap):
            self.wrap = wrap

        def initialize(self, datapipe):
            return self.wrap(datapipe)

    def drawing():
        return wrap(range(12)).sharding_filter().map(draws)

    def epochs(datapipe, workers, seed=None, before=lambda: None, **functions):
        service = names["MultiProcessingReadingService"](workers, "fork", **functions)
        with names["DataLoader2"](datapipe, reading_service=service) as loader:
            if seed is not None:
                loader.seed(seed)
            return [(before(), list(loader))[1] for _ in range(2)]

    def changed(last, change):
        ((root, _),) = change(names["traverse_dps"](last)).values()
        return root

    return names | {
        "W": wrap,
        "R": lambda n=5: wrap(range(n)),
        "F": lambda *paths, mode="b": wrap(list(paths)).open_files(mode),
        "S": names["M"].SequenceWrapper,
        "Doubled": Doubled,
        "Draws": Draws,
        "Serving": Serving,
        "Backwards": Backwards,
        "drawing": drawing,
        "epochs": epochs,
        "seed_random": seed_random,
        "seeding": seeding,
        "random": random,
        "torch": torch,
        "double": double,
        "changed": changed,
    }


def total(item):
    return sum(map(total, item)) if isinstance(item, list | tuple) else item


def mapped(a, x):
    return (total(x) * a + 1) % 23


def divides(k, x):
    return total(x) % k == 0


def random_pipeline(names, seed):
    """A datapipe over integers and nests of them, and whether its order is fixed."""
    rng = random.Random(seed)

    def n(low=1, high=4):
        return rng.randint(low, high)

    def source():
        size = n(0, 14)
        return names["W"](rng.choice([range(size), [n(0, 9) for _ in range(size)], dict.fromkeys(range(size))]))

    def other():
        return rng.choice(steps[:4])(source())

    def rejoined(branches, method):
        first, *others = branches
        return getattr(first.map(total), method)(*others)

    steps = [
        lambda dp: dp.map(partial(mapped, n())),
        lambda dp: dp.filter(partial(divides, n())),
        lambda dp: dp.flatmap(lambda x: [x] * (total(x) % 3)),
        lambda dp: dp.batch(n(), rng.random() < 0.5),
        lambda dp: dp.batch(n()).unbatch(),
        lambda dp: dp.batch(n()).collate(total),
        lambda dp: dp.header(n(0, 9)),
        lambda dp: dp.cycle(n(1, 3)),
        lambda dp: dp.repeat(n(2, 3)),
        lambda dp: dp.enumerate(n()),
        lambda dp: dp.enumerate().map(total, input_col=1, output_col=rng.choice([None, 0, -1])),
        lambda dp: dp.enumerate().drop(n(0, 1)),
        lambda dp: dp.enumerate().flatten().slice(0, n()),
        lambda dp: dp.threadpool_map(total, scheduled_tasks=n(), max_workers=2),
        lambda dp: dp.map_batches(reversed, n()),
        lambda dp: dp.concat(other()),
        lambda dp: dp.zip(other()),
        lambda dp: dp.zip_longest(other(), fill_value=0),
        lambda dp: dp.mux(other()),
        lambda dp: dp.mux_longest(other()),
        lambda dp: rejoined(dp.fork(n(2, 3)), rng.choice(["zip", "mux", "concat"])),
        lambda dp: rejoined(dp.demux(2, lambda x: total(x) % 2), rng.choice(["mux_longest", "concat"])),
        lambda dp: rejoined(dp.enumerate().unzip(2), "zip"),
        lambda dp: dp.groupby(lambda x: total(x) % 3, group_size=rng.choice([None, 2, 3])),
        lambda dp: dp.sharding_filter(),
        lambda dp: dp.set_length(n()),
        lambda dp: names["Doubled"](dp),
        lambda dp: dp.shuffle().set_shuffle(False),
    ]
    unordered = [
        lambda dp: dp.shuffle(buffer_size=n()),
        lambda dp: dp.shuffle().map(total),
        lambda dp: dp.batch(n()).in_batch_shuffle().unbatch(),
        lambda dp: dp.batch(n()).shuffled_flatmap(list, buffer_size=n()),
        lambda dp: dp.map(total).bucketbatch(n(), batch_num=n(), sort_key=sorted).unbatch(),
        lambda dp: dp.map(total).max_token_bucketize(12, abs, min_len=n(), buffer_size=n()).unbatch(),
        lambda dp: names["SampleMultiplexer"]({dp: n(), other(): n()}, seed=n()),
    ]
    datapipe = source()
    for _ in range(n(1, 5)):
        datapipe = rng.choice(steps)(datapipe)
    return (rng.choice(unordered)(datapipe), False) if rng.random() < 0.3 else (datapipe, True)


def run(package):
    write_files()
    names = namespace(package)
    drawn = [random_pipeline(names, seed) for seed in range(RANDOM_PIPELINES)]
    return {
        "surface": surface(package, MODULES),
        "written": {
            line: outcome(partial(eval, line.lstrip("~"), names), line[0] != "~") for line in [*SAME, *DIFFERENT]
        },
        "random": [outcome(lambda datapipe=datapipe: datapipe, ordered) for datapipe, ordered in drawn],
    }
