"""Every record once over the ranks, in even shares, at a cost that does not grow with their number."""

import gzip
import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from tests.io.sample_files import KINDS, by_rank
from tests.run.lanes.test_order import in_turn, merged, ranks_of


def write(folder, kind, sizes, pad=0, compress=False):
    paths, start = [], 0
    for number, size in enumerate(sizes):
        content = KINDS[kind].content(range(start, start + size), pad)
        paths.append(folder / f"{number:04}.{kind}{'.gz' * compress}")
        paths[-1].write_bytes(gzip.compress(content) if compress else content)
        start += size
    return paths


def together(parts):
    return sorted(item for part in parts for item in part)


@pytest.mark.parametrize("sizes", [[23], [2], [9, 1, 14], [5] * 6], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_gives_each_record_once_and_resumes_on_other_ranks(tmp_path, kind, sizes):
    read, _, number = KINDS[kind]
    pipe = read(fl.files(write(tmp_path, kind, sizes, pad=8)).shuffle(), interleave=2).map(number)
    assert together(by_rank(pipe, 4)) == list(range(sum(sizes)))
    loaders = ranks_of(pipe, 4, uneven="keep")
    given = in_turn(loaders, 2) + in_turn(ranks_of(pipe, 2, merged(loaders), uneven="keep"))
    assert sorted(given[: sum(sizes)]) == list(range(sum(sizes)))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "webdataset", "tfrecord"])
def test_ranks_that_share_a_compressed_file_give_each_record_once(tmp_path, kind):
    read, _, number = KINDS[kind]
    assert together(by_rank(read(write(tmp_path, kind, [30, 7], compress=True)).map(number), 3)) == list(range(37))


class Stateful:
    at = 0

    def __iter__(self):
        while self.at < 11:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize(
    "source",
    [list(range(11)), np.arange(11), dict.fromkeys(range(11)), lambda: iter(range(11)), Stateful()],
    ids=["list", "array", "mapping", "function", "stateful"],
)
def test_every_kind_of_source_gives_each_item_once(source):
    pipe = fl.items(source).map(int)
    loaders = ranks_of(pipe, 2, lanes=4, uneven="keep")
    assert in_turn(loaders, 3) + in_turn(ranks_of(pipe, 1, merged(loaders), uneven="keep")) == list(range(11))


def test_paths_and_whole_files_come_once(tmp_path):
    paths = write(tmp_path, "lines", [1] * 5)
    assert together(by_rank(fl.files(paths).shuffle(), 3)) == [str(path) for path in paths]
    assert together(by_rank(fl.read_bytes(paths).map(lambda file: int(file[1])), 8)) == list(range(5))


def test_one_file_keeps_four_ranks_busy_and_maps_each_row_once(tmp_path):
    mapped = []
    parts = by_rank(fl.read_lines(write(tmp_path, "lines", [400])).map(int).map(mapped.append), 4)
    assert ([len(part) for part in parts], sorted(mapped)) == ([100] * 4, list(range(400)))


def test_a_hundred_equal_shards_on_64_ranks_leave_out_at_most_one_percent(tmp_path):
    parts = by_rank(fl.read_lines(fl.files(write(tmp_path, "lines", [200] * 100)).shuffle()).map(int), 64)
    assert together(parts) == list(range(20_000))
    assert 64 * min(map(len, parts)) >= 19_800


def test_a_rank_gets_other_shards_in_the_next_epoch(tmp_path):
    classes = fl.read_lines(fl.files(write(tmp_path, "lines", [10] * 8)).shuffle()).map(lambda row: int(row) // 10)
    epochs = [set(by_rank(classes, 2, epoch)[0]) for epoch in range(2)]
    assert epochs[0] != epochs[1]
    assert [len(shards) for shards in epochs] == [4, 4]


if sys.platform == "linux":

    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    @pytest.mark.parametrize("kind", ["lines", "jsonl", "webdataset", "tfrecord", "zip"])
    def test_a_rank_reads_little_more_than_its_share_of_one_file(tmp_path, kind):
        (path,) = write(tmp_path, kind, [400], pad=60_000)
        loader = fl.Loader(KINDS[kind].read(path), rank=2, world_size=4, uneven="keep")
        before = bytes_read()
        assert sum(1 for _ in loader) == pytest.approx(100, abs=2)
        assert bytes_read() - before < 0.4 * path.stat().st_size


def calls_to_start(pipe, world_size, **options):
    """The function calls that the last rank makes up to its first item, and the size of its state then."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        loader = fl.Loader(pipe, rank=world_size - 1, world_size=world_size, **options)
        next(iter(loader))
    finally:
        sys.setprofile(None)
    return calls, len(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("source", ["indexed", "files", "one file"])
def test_start_up_and_state_do_not_grow_up_to_1024_ranks(tmp_path, source):
    if source == "indexed":
        pipe, options = fl.items(range(10**9)).shuffle(), {}
    else:
        paths = write(tmp_path, "lines", [20] * 1100 if source == "files" else [30_000])
        pipe, options = fl.read_lines(fl.files(paths).shuffle()), {"uneven": "keep"}
    pipe = pipe.shuffle(buffer_size=8).batch(2)
    calls_to_start(pipe, 2, **options)
    (few_calls, small), (many_calls, large) = (calls_to_start(pipe, size, **options) for size in (8, 1024))
    # Dealing files looks at each in the listing, and at more of them when they have to be divided.
    assert many_calls <= 1.1 * few_calls + (3 * 1100 if source == "files" else 0)
    assert large <= small + 40


def test_1024_ranks_merge_and_go_on_as_one_process_and_as_256():
    pipe = fl.items(range(5000)).shuffle()
    loaders = ranks_of(pipe, 1024, uneven="keep")
    given = in_turn(loaders, 2)
    (alone,) = ranks_of(pipe, 1, merged(loaders), uneven="keep")
    given += islice(alone, 700)
    state = alone.state_dict()
    loaders = [fl.Loader(pipe, rank=rank, world_size=256, uneven="keep") for rank in range(256)]
    for loader in loaders:
        loader.load_state_dict(state)
    assert given + in_turn(loaders) == list(pipe)


def test_a_distributed_sampler_is_not_split_a_second_time():
    from torch.utils.data import BatchSampler, DistributedSampler

    from feedline.nodes import MapStyleWrapper, SamplerWrapper

    sampler = DistributedSampler(range(8), 2, 1, shuffle=False)
    for source in (sampler, MapStyleWrapper("abcdefgh", sampler), SamplerWrapper(BatchSampler(sampler, 2, False))):
        with pytest.raises(ValueError, match="a second split would lose records"):
            fl.Loader(fl.items(source), rank=1, world_size=2)
    assert list(fl.Loader(fl.items(sampler), world_size=1)) == [1, 3, 5, 7]
