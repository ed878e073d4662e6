"""Batches after a filter or skips, in a lane that stays in the trainer's process."""

import json
import os
import signal
import zlib

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline.workers.pickling import Parcel
from tests.resuming import rest
from tests.workers.probes import is_shared

SIDE = 400
"""Eight such images make 5 MB."""


def decode(n, side=SIDE):
    if n % 11 == 5:
        raise ValueError("damaged")
    return {"image": np.arange(n, n + side * side, dtype=np.int32).reshape(side, side), "n": n}


def decode_tensor(n):
    import torch  # Each worker imports this module, and torch would take it longer than the rest of a test.

    return {"n": n, "image": torch.from_numpy(decode(n)["image"])}


def generated(count=120):
    return fl.items(lambda: iter(range(count)))


def digest(batch):
    return batch["n"].tolist(), type(batch["image"]), zlib.crc32(np.ascontiguousarray(batch["image"]))


def digests(batches):
    return list(map(digest, batches))


@pytest.fixture
def copied(monkeypatch):
    """The sizes of the payloads that this process has written into shared memory."""
    sizes, lay_out = [], Parcel.lay_out
    monkeypatch.setattr(
        Parcel, "lay_out", lambda parcel, target: sizes.append(parcel.nbytes) or lay_out(parcel, target)
    )
    return sizes


def skipping(source, fn=decode):
    return source.map(fn, on_error="skip")


PIPES = {
    "skips in a generator": lambda: skipping(generated()).batch(8).collate(),
    "a filter in an array": lambda: (
        fl.items(np.arange(120)).shuffle().filter(lambda n: n % 11 != 5).map(decode).batch(8).collate()
    ),
    "a list of dicts": lambda: (
        skipping(fl.items([{"n": n} for n in range(120)]), lambda row: decode(row["n"])).batch(8).collate()
    ),
    "a mix": lambda: fl.mix({"a": skipping(generated(60)), "b": skipping(generated(60))}).batch(8).collate(),
    "padding": lambda: skipping(generated(), lambda n: decode(n) | {"ids": [n] * (n % 3 + 1)}).batch(8).collate(pad=0),
    "tensors": lambda: skipping(generated(), decode_tensor).batch(8).collate(),
    "a function of the user's": lambda: (
        skipping(generated()).batch(8).collate(lambda rows: {k: np.stack([row[k] for row in rows]) for k in rows[0]})
    ),
}


@pytest.mark.parametrize("name", PIPES)
def test_workers_stack_large_batches_and_the_trainer_copies_no_pixels(name, copied):
    pipe = PIPES[name]()
    with fl.Loader(pipe, workers=2, prefetch=0) as loader:
        found = [(digest(batch), is_shared(np.asarray(batch["image"]))) for batch in loader]
    assert [each for each, _ in found] == digests(fl.Loader(pipe))
    assert len(found) > 10 and all(shared for _, shared in found[1:-1])  # The first shows that they are large.
    assert copied == []


def test_only_the_large_batches_of_a_pass_leave_the_trainer():
    pipe = generated(320).filter(bool).map(lambda n: decode(11 * n, SIDE if 160 < n <= 240 else 100)).batch(8).collate()
    with fl.Loader(pipe, workers=2, prefetch=0) as loader:
        found = [(digest(batch), is_shared(batch["image"])) for batch in loader]
    assert [each for each, _ in found] == digests(pipe)
    sent = [at for at, (_, shared) in enumerate(found) if shared]
    assert sent[:9] == list(range(21, 30)) and len(sent) <= 10


def test_batches_that_are_large_in_bytes_objects_stay_in_the_trainer(copied):
    pipe = skipping(generated(), lambda n: decode(n) | {"raw": bytes(500_000)}).batch(8).collate()
    with fl.Loader(pipe, workers=2) as loader:
        assert not any(is_shared(batch["image"]) for batch in loader)
    assert copied == []


@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"lanes": 3, "uneven": "keep"}, {"max_bytes": 1}], ids=str)
def test_states_skips_and_origins_are_those_of_no_workers(options):
    pipe = skipping(generated().shuffle(buffer_size=16)).batch(8).collate()

    def watched(workers):
        with fl.Loader(pipe, workers=workers, **options) as loader:
            steps, states = [], []
            for batch in loader:
                steps.append((digest(batch), loader.stats()["skips"], [origin.index for origin in loader.origins()]))
                states.append(json.loads(json.dumps(loader.state_dict())))
        return steps, states

    (steps, states), (expected, _) = watched(2), watched(0)
    assert steps == expected and all(numbers == indices for (numbers, *_), _, indices in steps)
    for at, state in list(enumerate(states[:-1]))[::2]:
        resumed = rest(pipe, state, workers=2 if at == 4 else 0, **options)
        assert digests(resumed) == [step[0] for step in steps[at + 1 :]]


@pytest.mark.filterwarnings("ignore:A world size of 2")
def test_ranks_that_share_a_lane_get_their_own_batches():
    pipe = skipping(generated(200)).batch(8).collate()
    for rank in range(2):
        options = {"rank": rank, "world_size": 2, "lanes": 1, "uneven": "keep"}
        with fl.Loader(pipe, workers=2, **options) as loader:
            assert digests(loader) == digests(fl.Loader(pipe))[rank::2]


def test_a_batch_that_cannot_be_stacked_gives_the_error_of_no_workers():
    pipe = skipping(generated(), lambda n: decode(n, SIDE + (n == 70))).batch(8).collate()

    def until_error(workers):
        seen = []
        with fl.Loader(pipe, workers=workers) as loader, pytest.raises(Exception, match="image") as caught:
            seen.extend(map(digest, loader))
        return seen, caught.type, str(caught.value), caught.value.__notes__

    assert until_error(2) == until_error(0) and len(until_error(0)[0]) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "images",
    [skipping(generated()), generated(5).map(decode), fl.items(range(5)).shuffle(buffer_size=2).map(decode)],
    ids=["after skips", "with the maps", "in a lane"],
)
def test_a_workers_import_of_torch_does_not_count_towards_the_timeout(images):
    pipe = images.batch(8).collate(to="torch")
    with fl.Loader(pipe, workers=1, timeout=0.7) as loader:
        assert digests(loader) == digests(pipe)


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_images_outlast_the_worker_that_made_them(start_method):
    pipe = skipping(generated(400), lambda n: decode(n) | {"pid": os.getpid()}).batch(8).collate()
    found, killed = [], set()
    with fl.Loader(pipe, workers=2, prefetch=0, start_method=start_method) as loader:
        for batch in loader:
            found.append(digest(batch))
            if len(found) in (5, 30):
                killed.add(pid := int(batch["pid"][0]))
                os.kill(pid, signal.SIGKILL)
        assert loader.stats()["worker_restarts"] == len(killed) == 2
    assert found == digests(pipe)


def test_no_descriptor_is_left_open_after_a_pass_that_was_broken_off():
    before = psutil.Process().num_fds()
    with fl.Loader(PIPES["skips in a generator"](), workers=2) as loader:
        kept = [batch for batch, _ in zip(loader, range(5), strict=False)]
    assert psutil.Process().num_fds() <= before
    assert digests(kept) == digests(PIPES["skips in a generator"]().header(5))


@pytest.mark.parametrize("side", [10, SIDE])
def test_explain_and_profile_show_the_collation_once(side):
    with fl.Loader(skipping(generated(), lambda n: decode(n, side)).batch(8).collate(), workers=2) as loader:
        assert "2 processes if large, else prefetch thread" in loader.explain()
        (row,) = (stage for stage in fl.profile(loader, seconds=30).stages if stage.label.startswith("collate"))
    assert (row.items_in, row.items_out) == (14, 14) and row.seconds > 0
