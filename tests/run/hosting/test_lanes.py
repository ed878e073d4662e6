"""Lanes in worker processes give what the trainer's own process would, whatever happens to the workers."""

import json
import logging
import os
import signal
import threading
import time
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline.core.stage import walk
from feedline.loader import compiled_of
from feedline.run.hosting.lane import HostedLane

LAYOUTS = [(1, 1), (1, 2), (2, 2), (3, 2)]


def hosted(pipe, **options):
    loader = fl.Loader(pipe, **options)
    assert any(isinstance(stage, HostedLane) for stage in walk(compiled_of(loader).root))
    return loader


def slid(n):
    return fl.items(range(n)).shuffle(buffer_size=7)


def tokens(n):
    if n % 11 == 3:
        raise ValueError(f"bad {n}")
    return np.full(1 + n % 9, n, np.int32)


def job():
    sources = {"a": slid(150).map(tokens, on_error="skip"), "b": slid(90).filter(bool).map(tokens, on_error="skip")}
    mixed = fl.mix(sources, {"a": 2, "b": 1}, stop="all_exhausted")
    return mixed.random_map(lambda ids, rng: ids + rng.integers(3)).pack(16).batch(2).collate()


def rows(batches):
    return [batch["tokens"].tolist() for batch in batches]


def until_error(loader, kind):
    seen = []
    with loader, pytest.raises(kind) as caught:
        seen.extend(loader)
    return seen, caught.value


@pytest.mark.parametrize(("lanes", "workers"), LAYOUTS)
def test_streams_skips_and_states_are_those_of_no_workers(lanes, workers):
    def trail(loader):
        return [(rows([batch]), loader.stats()["skips"], json.dumps(loader.state_dict())) for batch in loader]

    plain = fl.Loader(job(), lanes=lanes, uneven="keep")
    with hosted(job(), lanes=lanes, workers=workers, uneven="keep") as loader:
        for _ in range(2):
            expected, found = trail(plain), trail(loader)
            assert [step[:2] for step in found] == [step[:2] for step in expected]
        for cut in range(0, len(found) - 1, 5):
            for resumed, state in ((plain, found[cut][2]), (loader, expected[cut][2])):
                resumed.load_state_dict(json.loads(state))
                assert [step[:2] for step in trail(resumed)] == [step[:2] for step in expected[cut + 1 :]]


@pytest.mark.parametrize("collating", [{}, {"dtype": "int64"}])
def test_packed_batches_arrive_whole_and_writable(collating):
    def document(n):
        return {"tokens": np.full(1 + n % 9, n, np.int16 if n == 20 else np.int32), "url": str(n)}

    def described(batch):
        found = [
            (name, type(value), getattr(value, "dtype", None), [*map(list, value)]) for name, value in batch.items()
        ]
        batch["positions"][:] = batch["segment_ids"][:] = 7
        return found

    pipe = slid(60).map(document).pack(16, split=False, keep="url").batch(3).collate(**collating)
    with hosted(pipe, workers=1) as loader:
        assert list(map(described, loader)) == list(map(described, pipe))


def test_each_lane_has_a_process_of_its_own_that_also_maps():
    pipe = slid(40).map(lambda n: os.getpid()).batch(5)
    with hosted(pipe, lanes=2, workers=2) as loader:
        pids = [set(batch) for batch in loader]
    assert pids == pids[:2] * 4 and len(pids[0] | pids[1] | {os.getpid()}) == 3


def test_a_slow_function_spreads_over_the_workers_that_a_single_lane_leaves_free():
    pipe = slid(40).map(lambda n: time.sleep(0.01) or (n, os.getpid())).batch(2)
    plain, seen = fl.Loader(slid(40)), set()
    with hosted(pipe, workers=2) as loader:
        while len(seen) < 3:  # The host, and the two that it starts.
            numbers, pids = zip(*(pair for batch in loader for pair in batch), strict=True)
            assert list(numbers) == list(plain) and os.getpid() not in pids
            seen.update(pids)


def test_no_member_of_a_batch_goes_unmapped_when_its_function_moves_to_the_pool_and_back():
    def work(n):
        time.sleep(0.003 * (n < 100))
        return n, os.getpid()

    pipe = (
        fl.items(range(6000)).shuffle(buffer_size=2).map(work).batch(3).map(lambda batch: [*zip(*batch, strict=True)])
    )
    plain, pids = fl.Loader(fl.items(range(6000)).shuffle(buffer_size=2)), set()
    with hosted(pipe, workers=2) as loader:
        while len(pids) < 2:
            batches = list(loader)
            assert [n for numbers, _ in batches for n in numbers] == list(plain)
            pids.update(*(each for _, each in batches))


def test_a_function_that_is_cheaper_than_sending_its_item_stays_with_the_lane():
    with hosted(slid(3000).map(lambda n: os.getpid()).batch(100), workers=2) as loader:
        assert len({pid for batch in loader for pid in batch}) == 1


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_killed_host_is_replaced_and_nothing_is_lost_repeated_or_counted_twice(lanes):
    pipe = slid(30_000).map(tokens, on_error="skip", max_skips=None).map(lambda ids: (int(ids[0]), os.getpid()))
    plain = fl.Loader(pipe.batch(50), lanes=lanes, uneven="keep")
    found = []
    with hosted(pipe.batch(50), lanes=lanes, workers=1, uneven="keep") as loader:
        for step, batch in enumerate(loader):
            found.append([n for n, _ in batch])
            if step == 2:
                os.kill(batch[0][1], signal.SIGKILL)
        assert found == [[n for n, _ in batch] for batch in plain]
        assert (loader.stats()["worker_restarts"], loader.stats()["skips"]) == (1, plain.stats()["skips"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os._exit(7), r"killed its worker 3 times \(last: exit status 7\)"),
        (lambda: time.sleep(100), "timeout=1 s"),
    ],
)
def test_an_item_that_kills_or_hangs_its_host_is_named_after_the_items_before_it(fault, message):
    def faulty(n):
        return fault() if n == 17 else n

    order = list(slid(40))
    loader = hosted(slid(40).map(abs).batch(1).unbatch().map(faulty), workers=1, timeout=1)
    seen, error = until_error(loader, fl.WorkerError)
    assert seen == order[: order.index(17)]
    with pytest.raises(fl.WorkerError, match=rf"map\(faulty\), on item {order.index(17)}\b.*{message}"):
        raise error


@pytest.mark.filterwarnings("ignore:.*share")
def test_an_item_that_kills_its_host_is_named_where_ranks_share_the_lane():
    order = list(slid(400))
    pipe = slid(400).map(lambda n: os._exit(7) if n == order[300] else n)
    loader = hosted(pipe, workers=1, lanes=1, rank=0, world_size=2, uneven="keep")
    seen, error = until_error(loader, fl.WorkerError)
    assert seen == order[:300:2] and "on item 300" in str(error)
    assert loader.stats()["worker_restarts"] == 3


def test_an_error_keeps_its_type_and_note_and_comes_after_the_items_before_it():
    pipe = slid(40).map(lambda n: divmod(1, n - 17)).batch(3)
    expected, plain = until_error(fl.Loader(pipe), ZeroDivisionError)
    seen, error = until_error(hosted(pipe, workers=1), ZeroDivisionError)
    assert (seen, error.__notes__) == (expected, plain.__notes__) and "divmod(1, n - 17)" in str(error.__cause__)


def test_skips_are_logged_in_the_trainer_when_it_reaches_them(caplog):
    def logged(loader):
        caplog.clear()
        with loader:
            return [list(caplog.messages) for _ in loader]

    caplog.set_level(logging.WARNING, "feedline")
    pipe = slid(60).map(tokens, on_error="skip").batch(4)
    found = logged(hosted(pipe, workers=1))
    assert found == logged(fl.Loader(pipe)) and len(found[-1]) == 6


@pytest.mark.parametrize("first", [0, 2])
def test_advance_passes_over_an_item_whose_function_raises(first):
    order = list(slid(300))
    pipe = slid(300).map(lambda n: 1 // (n != order[12]) and n).batch(3)
    with hosted(pipe, workers=1) as loader:
        run = iter(loader)
        head = list(islice(run, first))
        loader.advance(50 - first)
        assert head + list(loader) == [order[at : at + 3] for at in [*range(0, 3 * first, 3), *range(150, 300, 3)]]


def test_stages_after_an_inline_map_resume_through_the_host():
    def pipe():
        return slid(200).map(tokens, on_error="skip").map(lambda ids: int(ids[0]), inline=True).shuffle(buffer_size=20)

    expected = list(pipe())
    with hosted(pipe(), workers=1) as loader:
        for cut in (1, 50, 170):
            loader.set_epoch(0)
            assert list(islice(loader, cut)) == expected[:cut]
            loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
            assert list(loader) == expected[cut:]


def test_new_weights_take_effect_at_the_same_item_as_without_workers():
    def pipe(weight):
        sources = {"a": slid(300).map(hex), "b": slid(300).map(oct)}
        return fl.mix(sources, {"a": 1, "b": weight}, stop="all_exhausted").shuffle(buffer_size=30).batch(4)

    first = fl.Loader(pipe(1))
    list(islice(first, 20))
    with fl.Loader(pipe(9)) as plain, hosted(pipe(9), workers=1) as loader:
        for each in (plain, loader):
            each.load_state_dict(first.state_dict(), allow_changes=True)
        assert list(loader) == list(plain)


def test_what_a_program_can_rely_on_stays_in_the_trainer():
    seen = []
    sources = [
        fl.items(lambda: iter(seen.append(n) or n for n in range(9))).map(abs),
        slid(9).map(lambda n: seen.append(n) or n, inline=True).map(abs),
        slid(9).threadpool_map(lambda n: seen.append(n) or n).map(abs),
        slid(9).map(lambda n: divmod(1, 0), on_error=seen.append),
    ]
    for source in sources:
        seen.clear()
        with fl.Loader(source.batch(2).shuffle(buffer_size=2), workers=1) as loader:
            list(loader)
        assert len(seen) == 9


def test_an_on_error_function_decides_in_the_trainer():
    seen = []

    def decide(error):
        seen.append(str(error))
        return len(seen) < 3

    pipe = slid(60).map(tokens, on_error=decide).map(len).batch(2)
    expected, plain = until_error(fl.Loader(pipe), ValueError)
    asked, seen[:] = seen[:], []
    found, error = until_error(hosted(pipe, workers=1), ValueError)
    assert (found, seen, error.args, error.__notes__) == (expected, asked, plain.args, plain.__notes__)


def test_a_list_that_changes_between_epochs_is_read_as_it_then_is():
    words = ["1", "x", "3", "4"]
    with hosted(fl.items(words).map(numbered, on_error="skip").batch(2), workers=1) as loader:
        assert list(loader) == [[1, 3], [4]]
        words[1] = "2"
        assert list(loader) == [[1, 2], [3, 4]]


def test_a_result_that_cannot_be_pickled_is_named():
    _, error = until_error(hosted(slid(9).map(lambda n: threading.Lock() if n == 5 else n), workers=1), fl.WorkerError)
    assert "cannot be pickled" in str(error) and f"item {list(slid(9)).index(5)}" in str(error)


def test_a_function_that_cannot_be_pickled_is_named_when_the_pass_starts():
    lock = threading.Lock()

    def locked(n):
        return lock and n

    with hosted(slid(9).map(locked), workers=1) as loader, pytest.raises(fl.WorkerError, match=r"map\(locked\) cannot"):
        iter(loader)


def test_a_host_that_is_stuck_in_a_closed_pass_does_not_hold_up_the_next(tmp_path):
    def once(n):
        if n == 15 and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(100)
        return n

    with hosted(fl.items(range(40)).shuffle(buffer_size=1).map(once).batch(10), workers=1) as loader:
        next(run := iter(loader))
        while not (tmp_path / "hung").exists():
            time.sleep(0.01)
        run.close()
        assert [n for batch in loader for n in batch] == list(range(40))


def numbered(line):
    return os.getpid() and int(line)


def test_a_lane_goes_on_in_the_trainer_at_a_file_that_only_it_has(tmp_path):
    import fsspec

    (tmp_path / "a.txt").write_text("".join(f"{n if n % 50 else 'x'}\n" for n in range(3000)))
    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}.txt", b"7\nx\n8\n")
    lines = fl.read_lines(fl.items([str(tmp_path / "a.txt"), url]), on_error="skip")
    pipe = lines.map(numbered, on_error="skip").shuffle(100).batch(4)
    with hosted(pipe, workers=1) as loader:
        assert list(loader) == list(pipe)
        assert loader.stats()["skips"] == 61


def test_relative_paths_follow_the_trainers_working_directory(tmp_path, monkeypatch):
    found = []
    with hosted(fl.read_lines(fl.items(["n.txt"])).map(numbered).batch(2), workers=1) as loader:
        for name in "12":
            (tmp_path / name).mkdir()
            (tmp_path / name / "n.txt").write_text(name)
            monkeypatch.chdir(tmp_path / name)
            found += loader
    assert found == [[1], [2]]


@pytest.mark.filterwarnings("ignore:.*share")
@pytest.mark.parametrize("source", [slid(200), fl.items(lambda: iter(range(200)))], ids=["hosted", "maps alone"])
@pytest.mark.parametrize("lanes", [1, 3])
def test_ranks_that_share_a_lane_count_each_skip_once_between_them(lanes, source):
    def skips(rank, workers):
        pipe = source.sharding_filter().map(tokens, on_error="skip").pack(16).batch(2).collate()
        with fl.Loader(pipe, workers=workers, lanes=lanes, rank=rank, world_size=2, uneven="keep") as loader:
            return [*(loader.stats()["skips"] for _ in loader), loader.stats()["skips"]]

    found = [skips(rank, 1) for rank in (0, 1)]
    assert found == [skips(rank, 0) for rank in (0, 1)] and found[0][-1] + found[1][-1] == 18
