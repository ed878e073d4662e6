import hashlib
import io
import json
import os
import shutil
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import feedline as fl
from feedline.testing import check_pipe
from feedline.testing.leaks import nothing_left


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def key(item):
    return f"cache/{item}"


def several(count):
    return [(f"cache/{count}-{part}", f"{count}:{part}") for part in range(count)]


def texts(paths):
    return [Path(path).read_text() for path in paths]


def test_1001_bare_items_come_in_order_cold_and_warm(tmp_path):
    def f(i):
        return f"{tmp_path}/{i}.tmp"

    pipe = fl.items(range(1001)).on_disk_cache(filepath_fn=f).end_caching(filepath_fn=f)
    assert list(pipe) == list(pipe) == [f(i) for i in range(1001)]
    assert texts(pipe) == [str(i) for i in range(1001)]
    assert len(os.listdir(tmp_path)) == 1001


@pytest.mark.parametrize("kind", ["map", "threadpool_map"])
def test_a_partly_warm_cache_keeps_the_order_and_runs_only_the_misses(kind):
    calls = []

    def block(items):
        inside = getattr(fl.items(items).on_disk_cache(key), kind)(lambda n: calls.append(n) or (n, str(n)))
        return list(inside.end_caching(same_filepath_fn=True))

    block([7, 2, 5])
    calls.clear()
    assert block([*range(9), 8, 0]) == [key(n) for n in [*range(9), 8, 0]]
    assert sorted(calls) == [0, 1, 3, 4, 6, 8]


@pytest.mark.parametrize(
    "data",
    [
        "é\r\n",
        "é\r\n".encode(),
        memoryview("é\r\n".encode()),
        io.BytesIO("é\r\n".encode()),
        io.StringIO("é\r\n"),
        iter([b"\xc3", b"", b"\xa9", "\r\n"]),
    ],
)
def test_each_kind_of_data_is_written_as_it_is(data):
    assert list(fl.items([Path("a")]).on_disk_cache().map(lambda path: (path, data)).end_caching()) == ["a"]
    assert Path("a").read_bytes() == b"\xc3\xa9\r\n"
    assert getattr(data, "closed", True)


def test_a_bare_item_of_bytes_is_its_own_data():
    assert texts(fl.items([b"ab"]).on_disk_cache(bytes.hex).end_caching(same_filepath_fn=True)) == ["ab"]


@pytest.mark.parametrize("data", [7, {"a": 1}, [1, 2]])
def test_other_data_is_refused(data):
    with pytest.raises(TypeError, match="end_caching cannot write"):
        list(fl.items("a").on_disk_cache().map(lambda name: (name, data)).end_caching())
    assert os.listdir() == []


def test_a_large_file_streams_through():
    pipe = fl.items("a").on_disk_cache().map(lambda name: (name, (bytes(1 << 18) for _ in range(64)))).end_caching()
    list(fl.items("b").on_disk_cache().end_caching())
    tracemalloc.start()
    try:
        assert list(map(os.path.getsize, pipe)) == [16 << 20]
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_an_item_may_give_many_files_or_none_and_is_made_again_if_one_is_lost():
    calls = []
    pipe = fl.items([2, 0, 3]).on_disk_cache(key).flatmap(lambda n: calls.append(n) or several(n)).end_caching()
    assert texts(pipe) == texts(pipe) == ["2:0", "2:1", "3:0", "3:1", "3:2"]
    os.unlink("cache/3-1")
    Path("cache/2-0").write_text("")
    assert texts(pipe) == ["2:0", "2:1", "3:0", "3:1", "3:2"]
    Path("cache/.0.feedline").write_text("{")
    assert len(list(pipe)) == 5
    assert calls == [2, 0, 3, 2, 3, 0]


def test_blocks_nest_and_follow_each_other():
    calls = []

    def pack(name):
        calls.append(name)
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            archive.writestr("x", name)
            archive.writestr("../../y", name * 2)
        return f"zips/{name}", content.getvalue()

    outer = fl.items("ab").on_disk_cache(lambda name: f"out/zips/{name}")
    zips = outer.on_disk_cache(lambda name: f"zips/{name}").map(pack).end_caching()
    members = fl.read_zip(zips).end_caching(filepath_fn=lambda name: f"out/{name}")
    upper = members.on_disk_cache(lambda path: f"{path}.up").map(lambda p: (f"{p}.up", Path(p).read_text().upper()))
    assert list(members) == ["out/zips/a/x", "out/zips/a/y", "out/zips/b/x", "out/zips/b/y"]
    shutil.rmtree("out")
    assert texts(upper.end_caching()) == ["A", "AA", "B", "BB"]
    shutil.rmtree("zips")
    assert texts(upper.end_caching()) == ["A", "AA", "B", "BB"]
    assert calls == ["a", "b"]


def test_nested_blocks_may_know_an_item_by_the_same_path():
    inner = fl.items("a").on_disk_cache().on_disk_cache().end_caching(timeout=5)
    assert texts(inner.map(lambda path: (path, "outer")).end_caching()) == ["outer"]


def test_threadpool_map_overlaps_items_while_other_stages_take_turns():
    together, alone = threading.Barrier(4, timeout=30), threading.Lock()

    def serial(item):
        assert alone.acquire(blocking=False)
        threading.Event().wait(0.001)
        alone.release()
        return item

    block = fl.items(range(12)).on_disk_cache(key).map(serial)
    pipe = block.threadpool_map(lambda n: (together.wait(), n)[1], max_workers=4).map(serial)
    assert list(pipe.end_caching(same_filepath_fn=True)) == [key(n) for n in range(12)]


def test_threadpool_map_overlaps_the_parts_of_one_item():
    together = threading.Barrier(3, timeout=30)
    block = fl.items([3]).on_disk_cache(key).flatmap(several)
    assert texts(block.threadpool_map(lambda pair: (together.wait(), pair)[1], max_workers=3).end_caching()) == [
        f"3:{part}" for part in range(3)
    ]


@pytest.mark.parametrize("kind", ["processpool_map", "async_map"])
def test_other_pools_work_inside_nested_blocks_and_close_with_the_run(kind):
    async def later(n):
        return -n

    inner = getattr(fl.items(range(6)).on_disk_cache(key).on_disk_cache(str), kind)
    negated = inner(later if kind == "async_map" else lambda n: -n, max_workers=1)
    paths = negated.map(lambda n: (str(-n), str(n))).end_caching()
    pipe = paths.threadpool_map(lambda path: (key(path), Path(path).read_text() * 2)).end_caching()
    with nothing_left("A block"):
        assert texts(pipe) == ["00", "-1-1", "-2-2", "-3-3", "-4-4", "-5-5"]


def test_opposite_orders_make_each_item_once_and_do_not_deadlock():
    calls, together = [], threading.Barrier(4, timeout=30)

    def read(order):
        block = fl.items(order).on_disk_cache(key).threadpool_map(lambda n: calls.append(n) or n, max_workers=3)
        together.wait()
        return texts(block.end_caching(same_filepath_fn=True))

    orders = [range(30), range(29, -1, -1)] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, orders)) == [list(map(str, order)) for order in orders]
    assert sorted(calls) == list(range(30))


def test_a_run_that_is_not_being_read_holds_nobody_up():
    pipe = fl.items(range(20)).on_disk_cache(key).threadpool_map(int).end_caching(same_filepath_fn=True, timeout=30)
    paused = iter(pipe)
    assert next(paused) == key(0)
    assert len(list(pipe)) == 20
    paused.close()


def test_waiting_for_a_stuck_maker_times_out():
    def stuck(name):
        with pytest.raises(fl.FeedlineError, match=r"is making a, and has written nothing for 0\.05 s"):
            list(fl.items("a").on_disk_cache().end_caching(timeout=0.05, on_error="skip"))
        return name

    assert list(fl.items("a").on_disk_cache().map(stuck).end_caching()) == ["a"]


def test_a_failed_hash_check_names_both_hashes_and_caches_nothing():
    right, wrong = hashlib.md5(b"2:0").hexdigest(), "0" * 32
    block = fl.items([2]).on_disk_cache(key, {"cache/2-0": right.upper(), Path("cache/2-1"): wrong}, "md5")
    with pytest.raises(fl.DataError, match=f"cache/2-1 is {hashlib.md5(b'2:1').hexdigest()}, but {wrong} was expected"):
        list(block.flatmap(several).end_caching())
    with pytest.raises(fl.FeedlineError, match="hash_dict has no hash for cache/1-0"):
        list(block.flatmap(lambda _: several(1)).end_caching())
    assert os.listdir("cache") == []


@pytest.mark.parametrize(
    "check",
    [{"hash_dict": {"a": hashlib.sha256(b"a").hexdigest()}}, {"extra_check_fn": lambda path: texts([path]) == ["a"]}],
)
def test_a_cached_file_that_fails_its_check_is_made_again(check):
    calls = []
    Path("a").write_text("b")
    pipe = fl.items("a").on_disk_cache(**check).map(lambda name: calls.append(name) or name).end_caching()
    assert texts(pipe) == texts(pipe) == calls == ["a"]


def test_a_name_from_inside_the_block_cannot_climb_out_of_the_folder():
    block = fl.items("a").on_disk_cache(key).map(lambda _: ("x/../../../evil", b""))
    with pytest.raises(fl.DataError, match="leads out of its folder"):
        list(block.end_caching(filepath_fn=key))
    os.chdir("cache")
    assert list(fl.items(["../b"]).on_disk_cache().end_caching()) == ["../b"]


def test_a_skipped_error_is_never_cached():
    failing = {1}

    def make(n):
        return key(n), str(n // (n not in failing))

    block = fl.items(range(3)).on_disk_cache(key)
    with pytest.raises(ZeroDivisionError) as caught:
        list(block.map(make).end_caching())
    assert "map(make)" in caught.value.__notes__[0] and "item 1" in caught.value.__notes__[-1]
    pipes = block.map(make).end_caching(on_error="skip"), block.map(make, on_error="skip").end_caching()
    assert [texts(pipe) for pipe in pipes] == [["0", "2"]] * 2
    failing.clear()
    assert texts(pipes[0]) == ["0", "1", "2"]


@pytest.mark.parametrize(
    "stage",
    [
        lambda pipe: pipe.shuffle(),
        lambda pipe: pipe.batch(2),
        lambda pipe: pipe.header(2),
        lambda pipe: pipe.enumerate(),
        lambda pipe: pipe.concat(fl.items("b")),
        lambda pipe: pipe.random_map(lambda item, rng: item),
        lambda pipe: fl.read_tar(pipe, interleave=2),
    ],
)
def test_a_stage_that_depends_on_other_items_is_refused_when_the_plan_is_built(stage):
    inside = stage(fl.items("a").on_disk_cache()).map(str)
    with pytest.raises(ValueError, match="cannot be between on_disk_cache and end_caching"):
        inside.end_caching()


def test_unpaired_calls_and_bad_arguments_are_refused():
    opened = fl.items("a").on_disk_cache()
    for unpaired in (fl.items("a").shuffle(), opened.end_caching()):
        with pytest.raises(ValueError, match="end_caching has no on_disk_cache"):
            unpaired.end_caching()
    with pytest.raises(ValueError, match=r"on_disk_cache at test_block\.py:\d+ has no end_caching"):
        iter(opened.map(str))
    with pytest.raises(ValueError, match="not both"):
        opened.end_caching(filepath_fn=key, same_filepath_fn=True)
    with pytest.raises(ValueError, match="mode must be one of"):
        opened.end_caching("ab")
    with pytest.raises(ValueError, match="hash_type must be one of"):
        fl.items("a").on_disk_cache(hash_type="sha")
    with pytest.raises(TypeError, match="filepath_fn"):
        list(fl.items([1]).on_disk_cache().end_caching())


@pytest.mark.parametrize("kind", ["map", "threadpool_map"])
def test_a_state_gives_the_same_rest_whatever_has_become_of_the_cache(kind):
    inside = getattr(fl.items([2, 0, 3, 1]).on_disk_cache(key), kind)(several)
    run = iter(pipe := inside.unbatch().end_caching())
    pairs = [(path, json.dumps(run.state_dict())) for path in run]
    for cut, (_, state) in enumerate(pairs, 1):
        for lose in (lambda: shutil.rmtree("cache"), lambda: os.unlink("cache/3-1"), int):
            list(pipe)
            lose()
            with fl.Loader(pipe) as loader:
                loader.load_state_dict(json.loads(state))
                assert list(loader) == [path for path, _ in pairs[cut:]]


def test_items_are_made_on_workers_with_open_files_between_the_stages(tmp_path):
    block = fl.items(range(4)).on_disk_cache(lambda n: f"{tmp_path}/{n}")
    pipe = block.map(lambda n: (n, io.StringIO(str(os.getpid())))).map(tuple).end_caching(same_filepath_fn=True)
    with fl.Loader(pipe, workers=1) as loader:
        (maker,) = set(texts(loader))
    assert maker != str(os.getpid())


@pytest.mark.parametrize(("kind", "workers"), [("map", 2), ("threadpool_map", 0)])
def test_a_block_keeps_every_promise(tmp_path, kind, workers):
    block = fl.items([2, 0, 3, 1]).shuffle().on_disk_cache(lambda n: f"{tmp_path}/{n}")
    inside = getattr(block, kind)(lambda n: [f"{n}-{part}" for part in range(n)]).unbatch()
    paths = check_pipe(inside.end_caching(same_filepath_fn=True), workers=workers, lanes=2)
    assert sorted(texts(paths)) == ["1-0", "2-0", "2-1", "3-0", "3-1", "3-2"]


def test_a_manifest_of_the_first_format_is_still_read_after_its_folder_has_moved(samples):
    shutil.copytree(samples / "cache-block-1", "moved")
    assert list(fl.items(["moved/item"]).on_disk_cache().end_caching()) == ["moved/b.txt", "moved/more/a.txt"]


@pytest.mark.parametrize("workers", [0, 1])
def test_skips_inside_a_block_are_counted_once_across_a_resume(tmp_path, workers, caplog):
    parts = (
        fl.items(range(6)).on_disk_cache(lambda n: f"{tmp_path}/{n}").flatmap(lambda n: [(n, 1), (n, n % 2), (n, 2)])
    )
    paths = parts.map(lambda pair: (f"{tmp_path}/{pair[0]}-{2 // pair[1]}", b""), on_error="skip")
    pipe = paths.filter(lambda pair: pair[0][-1] == "1").end_caching().shuffle(buffer_size=3)
    with fl.Loader(pipe, workers=workers) as first, fl.Loader(pipe) as second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert len(list(second)) == 5
        assert second.stats()["skips"] == caplog.text.count("skipped an error") == 3
