import gzip
import io
from itertools import chain, islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.io.reading.dealing import Dealing
from feedline.io.reading.opening import Storage
from feedline.testing import check_pipe
from tests.io.sample_files import KINDS, by_rank, rest_from, state_after


@given(st.lists(st.integers(0, 40) | st.integers(200, 203), min_size=1, max_size=12), st.integers(1, 15))
def test_a_deal_gives_out_everything_once_and_evenly(weights, lanes):
    hands = [Dealing(weights, lanes).parts(lane) for lane in range(lanes)]
    units = [[(part.file, unit) for part in hand for unit in range(part.start, part.stop)] for hand in hands]
    assert sorted(chain(*units)) == [(file, unit) for file, weight in enumerate(weights) for unit in range(weight)]
    assert min(map(len, units)) >= min(sum(weights) // lanes, 0.99 * sum(weights) / lanes)
    assert {part.file for hand in hands for part in hand} == set(range(len(weights)))


def test_the_work_for_a_lane_does_not_grow_with_the_number_of_lanes():
    assert [tuple(part) for part in Dealing([10**15], 10**15).parts(7)] == [(0, 7, 8, 10**15)]


@pytest.fixture
def bytes_read(monkeypatch):
    counts = []

    class Counting(io.FileIO):
        def readinto(self, buffer):
            counts.append(super().readinto(buffer))
            return counts[-1]

    monkeypatch.setattr(Storage, "open", lambda self, path, *_, **__: io.BufferedReader(Counting(path), 1 << 14))
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_divide_one_file_evenly_read_their_share_and_resume(put, bytes_read, kind):
    read, content, number = KINDS[kind]
    data = content(range(1000), 8000)
    pipe = read(put("a", data)).map(number)
    parts = by_rank(pipe, 3)
    assert sorted(chain(*parts)) == list(range(1000))
    assert min(map(len, parts)) >= 330
    assert sum(bytes_read) < len(data) * (3.1 if kind == "json" else 1.5)

    middle = {"rank": 1, "world_size": 3, "uneven": "keep"}
    taken, state = state_after(fl.Loader(pipe, **middle), 100)
    assert taken + rest_from(fl.Loader(pipe, **middle), state) == parts[1]


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)], ids=["plain", "gzip"])
def test_files_of_unequal_size_are_balanced_to_one_percent(put, pack):
    bounds = [0, 6000, 6100, 6100, 9000, 9001, 12_000]
    paths = [put(str(n), pack(KINDS["lines"].content(range(*bounds[n : n + 2]), 100))) for n in range(6)]
    pipe = fl.read_lines(paths, interleave=2).map(int)
    parts = by_rank(pipe, 4)
    assert sorted(chain(*parts)) == list(range(12_000))
    assert min(map(len, parts)) >= 2970

    last = {"rank": 3, "world_size": 4, "uneven": "keep"}
    taken, state = state_after(fl.Loader(pipe, **last), 2000)
    assert taken + rest_from(fl.Loader(pipe, **last), state) == parts[3]


@pytest.mark.parametrize("kind", ["lines", "csv", "tfrecord", "tar", "webdataset"])
def test_more_lanes_than_records_lose_and_repeat_nothing(put, kind):
    read, content, number = KINDS[kind]
    parts = by_rank(read(put("a", content(range(3), 400_000))).map(number), 7)
    assert list(chain(*parts)) == [0, 1, 2]


def test_a_hundred_equal_shards_on_64_ranks_come_out_even(put):
    paths = [put(f"{n:03d}", "".join(f"{16 * n + k}\n" for k in range(16))) for n in range(100)]
    pipe = fl.read_jsonl(paths)
    with fl.Loader(pipe, lanes=64, uneven="drop") as loader:
        assert sorted(loader) == list(range(1600))


@pytest.mark.parametrize("buffer", [{}, {"buffer_size": 5}], ids=["whole", "sliding"])
def test_a_rank_gets_whole_shards_and_others_in_the_next_epoch(put, buffer):
    shards = fl.files([put(f"{n:02d}", f"{n}\n" * 3) for n in range(12)]).shuffle(**buffer)
    first, second = (by_rank(fl.read_jsonl(shards), 2, epoch) for epoch in (0, 1))
    assert sorted(first[0] + first[1]) == sorted(second[0] + second[1]) == sorted([*range(12)] * 3)
    assert len(set(first[0])) == len(set(second[0])) == 6
    assert set(first[0]) != set(second[0])


def test_each_pass_of_cycled_paths_is_divided_among_the_lanes(put):
    pipe = fl.read_jsonl(fl.files(put("a", "0\n1\n2\n3\n4\n5\n")).cycle())
    with fl.Loader(pipe, lanes=3) as loader:
        items = list(islice(loader, 12))
    assert sorted(items[:6]) == sorted(items[6:]) == [0, 1, 2, 3, 4, 5]
    finite = fl.read_jsonl(fl.files([put("b", "0\n"), put("c", "1\n2\n")]).cycle(3), interleave=2)
    assert sorted(check_pipe(finite, workers=0, lanes=4)) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_paths_that_no_listing_knows_are_divided_too(put):
    paths = fl.items([put("a", "0\n1\n2\n"), put("b", "3\n")]).filter(bool)
    assert by_rank(fl.read_jsonl(paths), 2) == [[0, 1], [3, 2]]
    assert by_rank(fl.read_jsonl(paths.sharding_filter()), 2) == [[0, 1, 2], [3]]


def test_a_bad_record_in_a_divided_file_is_skipped_by_one_rank(put, caplog):
    lines = KINDS["jsonl"].content(range(2000), 600).splitlines(True)
    pipe = fl.read_jsonl(put("a", b"".join([*lines[:1500], b"?\n", *lines[1500:]])), on_error="skip")
    assert sum(map(len, by_rank(pipe, 2))) == 2000
    (message,) = caplog.messages
    assert f"byte {1500 * len(lines[0]):,}: not valid JSON" in message


@pytest.mark.parametrize(
    ("weights", "lanes", "hands"),
    [
        ([9, 0, 1, 30], 3, [[(0, 0, 9), (3, 0, 5)], [(1, 0, 0), (3, 5, 18)], [(2, 0, 1), (3, 18, 30)]]),
        ([7, 7], 3, [[(0, 0, 5)], [(1, 0, 5)], [(0, 5, 7), (1, 5, 7)]]),
    ],
)
def test_the_parts_that_saved_states_rely_on_stay_the_same(weights, lanes, hands):
    assert [[part[:3] for part in Dealing(weights, lanes).parts(lane)] for lane in range(lanes)] == hands


def test_the_lanes_of_a_process_work_a_deal_out_once_and_restore_from_one_reading_too(put):
    seen = []
    paths = fl.files([put(f"{n:02d}", f"{n}\n" * 2) for n in range(20)]).filter(lambda path: not seen.append(path))
    taken, state = state_after(fl.Loader(fl.read_jsonl(paths), lanes=10), 15)
    assert len(seen) == 20
    assert sorted(taken + rest_from(fl.Loader(fl.read_jsonl(paths), lanes=10), state)) == sorted([*range(20)] * 2)
    assert len(seen) == 40
