import contextlib
import json
import os
import signal
import threading
import time
import traceback
import weakref

import numpy as np
import psutil
import pytest

import feedline as fl
from tests.workers.probes import gone, output_of, script, until


def read_until_error(loader, error, match):
    seen = []
    with loader, pytest.raises(error, match=match) as caught:
        for item in loader:
            seen.append(item)
    return seen, caught.value


def test_a_killed_worker_changes_nothing_in_the_stream():
    seen = []
    pipe = fl.items(range(400)).map(lambda n: time.sleep(0.001) or (n, os.getpid())).batch(4)
    with fl.Loader(pipe, workers=2, prefetch=0) as loader:
        for batch in loader:
            if batch[0][0] == 40:
                os.kill(batch[0][1], signal.SIGKILL)
            seen += [n for n, _ in batch]
        assert (seen, loader.stats()["worker_restarts"]) == (list(range(400)), 1)


def test_an_item_that_kills_three_workers_is_named_inside_its_batch():
    def fatal(n):
        return os.kill(os.getpid(), signal.SIGKILL) if n == 42 else n

    loader = fl.Loader(fl.items(range(99)).map(abs).map(fatal).batch(5), workers=2)
    seen, _ = read_until_error(loader, fl.WorkerError, r"map\(fatal\), on item 42\b.*3 times \(last: SIGKILL\)")
    assert seen == [list(range(n, n + 5)) for n in range(0, 40, 5)]


def test_after_a_timeout_the_workers_are_gone():
    def hang(n):
        return time.sleep(100) if n >= 9 else os.getpid()

    pids = set()
    with pytest.raises(fl.WorkerError, match=r"map\(hang\), on item 9\b"):
        for pid in (loader := fl.Loader(fl.items(range(20)).map(hang), workers=2, timeout=0.3)):
            pids.add(pid)
    assert pids and all(map(gone, pids))
    assert loader.state_dict()["position"]["count"] == 9


def test_a_result_that_cannot_be_pickled_is_found_within_its_chunk():
    loader = fl.Loader(fl.items(range(900)).map(lambda n: threading.Lock() if n == 700 else n), workers=1)
    seen, _ = read_until_error(loader, fl.WorkerError, r"on item 700\b.*cannot be pickled")
    assert seen == list(range(700))


def test_what_cannot_be_sent_is_an_early_error_and_fork_or_inline_serve_it():
    lock = threading.Lock()

    def guarded(n):
        with lock:
            return -n

    source = fl.items(range(3)).map(abs)
    with pytest.raises(fl.WorkerError, match=r"map\(guarded\) cannot be sent"):
        iter(fl.Loader(source.map(guarded), workers=2))
    assert list(fl.Loader(source.map(guarded), workers=1, start_method="fork")) == [0, -1, -2]
    assert list(fl.Loader(source.map(guarded, inline=True), workers=1)) == [0, -1, -2]


def test_an_exception_keeps_its_type_and_the_workers_traceback():
    def parse(text):
        return json.loads(text)

    _, error = read_until_error(fl.Loader(fl.items(["1", "{"]).map(parse), workers=1), json.JSONDecodeError, "1")
    assert "return json.loads(text)" in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("wrapped", [False, True])
def test_building_a_per_worker_function_is_never_skipped(wrapped):
    model = fl.per_worker(lambda: {}["model"])
    pipe = fl.items(range(3)).map((lambda n: model(n)) if wrapped else model, on_error="skip")
    assert read_until_error(fl.Loader(pipe, workers=1), KeyError, "model")[0] == []


def test_large_batches_that_are_filled_in_shared_memory_stay_as_they_came():
    import numpy as np

    def sample(n):
        kind = np.float64 if n == 21 else np.float32  # One odd member changes the type of its batch.
        return {"image": np.full((3, 200, 200), n, kind), "depth": np.full(300_000, -n, np.int32), "label": n}

    pipe = fl.items(range(44)).map(sample).batch(8).collate()
    with fl.Loader(pipe, workers=1) as loader:
        kept = list(loader)
    for found, expected in zip(kept, pipe, strict=True):
        assert found.keys() == expected.keys() and found["image"].flags.writeable
        assert all(
            found[name].dtype == array.dtype and (found[name] == array).all() for name, array in expected.items()
        )


def test_one_file_keeps_all_workers_busy_and_they_last_across_epochs(tmp_path):
    (tmp_path / "rows.txt").write_text("".join(f"{n}\n" for n in range(12)))
    pipe = fl.read_lines(tmp_path / "rows.txt").map(lambda line: time.sleep(0.01) or (int(line), os.getpid()))
    with fl.Loader(pipe, workers=2) as loader:
        pids = set()
        while len(pids) < 3:
            rows = dict(loader)
            assert list(rows) == list(range(12))
            pids |= set(rows.values())
        assert len(pids) == 3  # the one that reads the file calls the function until it has proved slow


def test_a_workers_memory_does_not_grow_with_the_list_of_paths():
    def memory_with(paths):
        pipe = fl.items(paths).shuffle().map(lambda path: psutil.Process().memory_info().rss).header(2000)
        return max(fl.Loader(pipe, workers=1))

    assert memory_with([f"/data/{n:040}.jpg" for n in range(400_000)]) < memory_with(["/data/a.jpg"]) + 10 * 2**20


@pytest.mark.parametrize("dtypes", [("u1", "u1"), ("f4", "f8"), (">i4", ">i4")])
def test_large_batches_are_those_of_no_workers(dtypes):
    def image(n):
        return {"image": (np.arange(300 * 400) + n).astype(dtypes[n % 2]).reshape(300, 400).T, "label": n}

    pipe = fl.items(range(7)).map(image).batch(4).collate()
    for got, expected in zip(fl.Loader(pipe, workers=1), pipe, strict=True):
        assert got["image"].dtype == expected["image"].dtype and got["image"].flags.writeable
        assert np.array_equal(got["image"], expected["image"]) and np.array_equal(got["label"], expected["label"])


def test_seeded_globals_give_the_stream_of_no_workers_and_unseeded_ones_a_warning():
    def draw(n):
        import random

        return random.random(), np.random.rand()

    seeded = fl.items(range(20)).map(draw, seed_globals=True)
    assert list(fl.Loader(seeded, workers=2)) == list(seeded)
    with pytest.warns(RuntimeWarning, match=r"map\(draw\) draws from the global") as caught:
        assert len(set(fl.Loader(fl.items(range(20)).map(draw), workers=2))) == 20
    assert len(caught) == 1


def test_a_script_without_a_main_guard_runs_once_and_exits_in_mid_epoch():
    assert output_of("""
        import feedline as fl
        print("started")
        offset = 10
        def shift(n): return n + offset
        run = iter(fl.Loader(fl.items(range(10**6)).map(shift).map(lambda n: -n), workers=2))
        print(next(run), next(run))
    """) == ["started", "-10 -11"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_group_is_one_exception_in_the_trainer_which_can_save(number):
    with script("""
        import os, signal, time
        import feedline as fl

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        loader = fl.Loader(fl.items(range(9)).map(lambda n: time.sleep(100 * (n >= 3)) or (n, os.getpid())), workers=2)
        try:
            for n, pid in loader:
                if n == 2:
                    print(pid, flush=True)
        except KeyboardInterrupt:
            print(loader.state_dict()["position"]["count"], loader.stats()["worker_restarts"])
    """) as trainer:
        worker = int(trainer.stdout.readline())
        os.killpg(trainer.pid, number)
        assert trainer.communicate() == ("3 0\n", "")
    assert until(lambda: gone(worker))


def test_auto_gives_the_same_stream_within_the_usable_cpus(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    rows = dict(fl.Loader(fl.items(range(40)).map(lambda n: time.sleep(0.005) or (n, os.getpid())), workers="auto"))
    assert (list(rows), len(set(rows.values()))) == (list(range(40)), 1)


def stops_once(folder):
    with contextlib.suppress(FileExistsError):
        (folder / "stopped").touch(exist_ok=False)
        os.kill(os.getpid(), signal.SIGSTOP)
    return abs


@pytest.mark.parametrize("lanes", [None, 2])
def test_a_worker_that_is_stopped_as_it_starts_does_not_hold_up_the_pass(tmp_path, lanes):
    numbers = fl.items(range(40)).shuffle(buffer_size=4) if lanes else fl.items(range(40))
    pipe = numbers.map(fl.per_worker(lambda: stops_once(tmp_path))).batch(4)
    with fl.Loader(pipe, workers=2, lanes=lanes, timeout=1) as loader:
        assert sorted(n for batch in loader for n in batch) == list(range(40))
    assert (tmp_path / "stopped").exists()


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("max_bytes", "fewest", "most"), [(2**21, 0, 4), (None, 5, 60)])
def test_no_more_is_read_ahead_than_max_bytes_allows(batched, max_bytes, fewest, most):
    alive, peak = weakref.WeakSet(), 0

    class Sample(dict):
        __hash__, __eq__ = object.__hash__, object.__eq__

        def __reduce__(self):
            return dict, (dict(self),)

    def samples():
        nonlocal peak
        for _ in range(60):
            alive.add(sample := Sample(mp4=bytes(2**20)))
            peak = max(peak, len(alive))
            yield sample

    pipe = fl.items(samples).map(lambda sample: os.getpid() and len(sample["mp4"]))
    with fl.Loader(pipe.batch(15) if batched else pipe, workers=2, max_bytes=max_bytes) as loader:
        assert np.sum(list(loader)) == 60 * 2**20
    assert fewest <= peak <= most
