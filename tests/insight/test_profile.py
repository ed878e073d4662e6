import asyncio
import itertools
import json
import re
import sys
import threading
import time

import pytest

import feedline as fl
from feedline.insight.measuring.sampler import Sampler
from tests.clock import LONG, work

pytestmark = pytest.mark.usefixtures("simulated_time")


def slow(n):
    work()
    return n


def quick(n):
    return n


def spin(n):
    work(gil=True)
    return n


def digest(n):
    work(cpu=True)
    return n


async def slow_async(n):
    await asyncio.sleep(0)
    return slow(n)


async def blocking_async(n):
    return slow(n)


def slow_filter(n):
    return slow(True)


def slow_parts(n):
    yield slow(n)


def slow_source():
    return map(slow, range(1000))


def slow_generator(items):
    return map(slow, items)


class SlowDataset:
    def __len__(self):
        return 1000

    def __getitem__(self, n):
        return slow(n)


def numbers():
    return fl.items(range(1000))


def by_label(report):
    return {stage.label: stage for stage in report.stages}


PLANTED = {
    "items(slow_source)": lambda: fl.items(slow_source).map(quick).batch(2),
    "items(SlowDataset)": lambda: fl.items(SlowDataset()).shuffle().map(quick).batch(2),
    "map(slow)": lambda: numbers().map(quick).map(slow).map(abs).batch(2),
    "filter(slow_filter)": lambda: numbers().map(quick).filter(slow_filter).map(abs).batch(2),
    "flatmap(slow_parts)": lambda: numbers().map(quick).flatmap(slow_parts).batch(2),
    "apply(slow_generator)": lambda: numbers().map(quick).apply(slow_generator).batch(2),
    "collate(slow)": lambda: numbers().map(quick).batch(2).collate(slow),
    "threadpool_map(slow)": lambda: numbers().threadpool_map(quick).threadpool_map(slow, max_workers=2).batch(2),
    "async_map(slow_async)": lambda: numbers().map(quick).async_map(slow_async, scheduled_tasks=2).batch(2),
}


@pytest.mark.parametrize("label", PLANTED)
@pytest.mark.parametrize("prefetch", [0, 2])
def test_it_names_the_planted_bottleneck(label, prefetch):
    report = fl.profile(fl.Loader(PLANTED[label](), prefetch=prefetch), items=5)
    assert (report.bottleneck, report.cause) == (label, "waiting")


@pytest.mark.parametrize("label", ["items(slow_source)", "items(SlowDataset)", "filter(slow_filter)", "collate(slow)"])
def test_it_names_the_bottleneck_among_stages_fused_on_workers(label):
    assert fl.profile(fl.Loader(PLANTED[label](), workers=1), items=10).bottleneck == label


def test_a_process_pool_is_timed_inside_its_workers():
    report = fl.profile(fl.items(range(20)).processpool_map(slow, max_workers=2), items=100)
    stage = report.stages[1]
    assert (report.bottleneck, stage.runs_on) == ("processpool_map(slow)", "2 processes")
    assert (stage.items_in, stage.items_out) == (20, 20)
    assert stage.seconds >= 20 * LONG > 4 * stage.cpu_seconds


def test_a_wide_pool_is_not_blamed_for_having_the_most_time():
    together = threading.Barrier(4)

    def slower(n):
        if n < 4:
            together.wait()
        work(3 * LONG)

    report = fl.profile(fl.items(range(30)).map(slow).threadpool_map(slower, max_workers=4), items=100)
    assert report.stages[2].seconds > report.stages[1].seconds
    assert report.bottleneck == "map(slow)"


def test_a_slow_import_in_a_first_call_is_not_blamed(tmp_path, monkeypatch):
    (tmp_path / "heavy_module.py").write_text("from tests.clock import LONG, work; work(20 * LONG)")
    monkeypatch.syspath_prepend(tmp_path)
    report = fl.profile(fl.items(["heavy_module"] * 5).map(__import__).map(slow), items=5)
    del sys.modules["heavy_module"]
    assert report.stages[1].seconds >= 20 * LONG
    assert report.bottleneck == "map(slow)"


def test_own_time_leaves_out_the_inputs():
    report = fl.profile(fl.items(range(15)).map(slow).map(quick).prefetch(2).batch(5), items=100)
    assert [round(stage.seconds / LONG) for stage in report.stages] == [0, 15, 0, 0, 0]


def test_the_sampler_tells_whether_the_gil_is_held():
    seen, free = [], threading.Event()

    def look(now):
        seen.append(sampler.gil_seconds)
        if seen[-3:] == [seen[-1]] * 3 and seen[-1]:
            free.set()

    sampler = Sampler(look)
    with sampler:
        while not sampler.gil_seconds:
            pass
        assert free.wait(60)


@pytest.mark.parametrize(
    ("build", "cause", "advice"),
    [
        (lambda: numbers().map(spin), "gil", "holds the GIL .*: use workers"),
        (lambda: numbers().threadpool_map(spin, max_workers=3), "gil", "threads cannot run it side by side"),
        (lambda: numbers().map(digest), "cpu", "GIL released: use threadpool_map"),
        (lambda: numbers().map(slow), "waiting", "waits .*: use threadpool_map"),
        (lambda: numbers().threadpool_map(slow, max_workers=2), "waiting", "raise max_workers above 2"),
        (lambda: numbers().threadpool_map(slow, scheduled_tasks=2, max_workers=8), "waiting", "raise scheduled_tasks"),
        (lambda: numbers().async_map(blocking_async, scheduled_tasks=3), "waiting", "blocks the event loop"),
    ],
)
def test_the_advice_follows_what_the_function_does(build, cause, advice):
    report = fl.profile(build(), items=12)
    assert report.cause == cause
    assert re.search(advice, report.advice)


def test_a_stage_that_only_queues_for_the_gil_is_not_blamed():
    def queues(n):
        work(1.1 * LONG)
        return n

    pipe = fl.items(range(20)).map(queues).prefetch(64).threadpool_map(spin, max_workers=2)
    assert fl.profile(pipe, items=20).bottleneck == "threadpool_map(spin)"


class SlowToPickle:
    def __reduce__(self):
        work(cpu=True)
        return list, ()


def test_it_tells_when_hand_over_costs_more_than_the_work():
    report = fl.profile(fl.items([SlowToPickle()] * 10).processpool_map(len, max_workers=1), items=10)
    assert (report.bottleneck, report.cause) == ("processpool_map(len)", "hand-over")
    assert report.stages[1].hand_over_seconds > report.stages[1].seconds


def fails_on_tens(n):
    return n // (n % 10 != 0)


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"lanes": 2}])
def test_counts_skips_and_fill_are_those_of_the_pass(options):
    pipe = fl.items(range(100)).shuffle().sharding_filter().map(fails_on_tens, on_error="skip")
    pipe = (
        pipe.filter(lambda n: n % 10 < 5)
        .flatmap(lambda n: [n, n])
        .shuffle(buffer_size=8)
        .map(quick)
        .batch(80)
        .collate(len)
    )
    lanes = options.get("lanes", 1)
    stages = fl.profile(fl.Loader(pipe, prefetch=0, **options)).stages[:10]
    assert [(stage.items_in, stage.items_out, stage.skips) for stage in stages] == [
        (None, 100, 0),
        (100, 100, 0),
        (100, 100, 0),
        (100, 90, 10),
        (90, 40, 0),
        (40, 80, 0),
        (80, 80, 0),
        (80, 80, 0),
        (80, lanes, 0),
        (lanes, lanes, 0),
    ]
    assert [stage.buffer_size for stage in stages] == [None] * 6 + [8 * lanes] + [None] * 3


def test_buffers_before_a_stage_that_waits_are_full():
    filled = threading.Event()
    source = fl.items(lambda: (filled.set() if n == 53 else n for n in itertools.count()))
    report = fl.profile(source.shuffle(buffer_size=50).prefetch(8).map(lambda _: filled.wait()), items=1)
    stages = by_label(report)
    assert stages["shuffle(buffer_size=50)"].buffer_peak >= 49
    assert 3 <= stages["prefetch(8)"].buffer_peak <= 8


@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 2, "lanes": 2}])
def test_a_lane_in_a_worker_is_profiled_stage_by_stage(tmp_path, options):
    (tmp_path / "a.jsonl").write_text("".join(f"{n}\n" for n in range(40)))
    pipe = fl.read_jsonl(tmp_path).shuffle(buffer_size=4).map(quick).map(slow).batch(5)
    report = fl.profile(fl.Loader(pipe, uneven="keep", **options), items=100)
    stages = by_label(report)
    assert report.bottleneck == "map(slow)"
    assert [stages[label].items_out for label in ("read_jsonl()", "map(slow)")] == [40, 40]
    assert round(stages["map(slow)"].seconds / LONG) == 40


def test_a_reader_has_its_records_and_skips_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n{\n2\n3\n")
    stage = fl.profile(fl.read_jsonl(tmp_path, on_error="skip")).stages[1]
    assert (stage.label, stage.items_in, stage.items_out, stage.skips) == ("read_jsonl()", 1, 3, 1)


def test_it_prints_the_report_and_stops_at_the_count(capsys):
    report = fl.profile(numbers().cycle().map(slow), items=3)
    assert capsys.readouterr().out == f"{report}\n"
    assert "Bottleneck: map(slow) at test_profile.py:" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["items"] == 3


def test_the_time_limit_ends_an_endless_pipe():
    report = fl.profile(numbers().cycle(), seconds=0.05)
    assert report.items > 0
    assert report.seconds >= 0.05


def test_the_time_limit_holds_while_a_buffer_is_still_filling():
    endless = numbers().cycle().map(lambda n: time.sleep(0.001))
    assert fl.profile(endless.shuffle(buffer_size=10**7).prefetch(2), seconds=0.01).items == 0


def test_the_time_limit_holds_when_a_pooled_function_hangs():
    released = threading.Event()

    def hang(n):
        released.wait()

    try:
        report = fl.profile(numbers().threadpool_map(hang, max_workers=1), seconds=0.01)
    finally:
        released.set()
    assert (report.items, report.bottleneck, report.cause) == (0, "threadpool_map(hang)", "unknown")


class Counter:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 30:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("source", [lambda: range(30), Counter])
@pytest.mark.parametrize("taken", [0, 7])
def test_profiling_a_loader_does_not_move_it(source, taken):
    def build():
        return fl.Loader(fl.items(source()).shuffle(buffer_size=4), seed=3)

    loader = build()
    run = iter(loader)
    head = [next(run) for _ in range(taken)]
    before = loader.state_dict()
    assert fl.profile(loader).items == 30
    assert (loader.state_dict(), loader.stats()["items"]) == (before, taken)
    assert head + list(run) == list(build())


def test_a_loader_over_a_one_shot_iterator_is_refused_and_keeps_its_items():
    loader = fl.Loader(fl.items(iter("abc")))
    with pytest.raises(ValueError, match="one-shot iterator"):
        fl.profile(loader)
    assert list(loader) == ["a", "b", "c"]


def test_one_rank_is_profiled_without_the_others():
    assert fl.profile(fl.Loader(fl.items(range(10)).filter(bool), rank=1, world_size=2)).items == 5


def test_an_error_comes_through_and_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        fl.profile(numbers().threadpool_map(fails_on_tens).prefetch(2))
    assert set(threading.enumerate()) <= before


def test_an_empty_pipe_has_a_report(tmp_path):
    report = fl.profile(fl.items([]).threadpool_map(quick).batch(2))
    report.save_html(tmp_path / "page.html")
    assert report.items == 0


@pytest.mark.parametrize(
    ("arguments", "error"), [({"items": 0}, ValueError), ({"seconds": -1}, ValueError), ({"items": 1.5}, TypeError)]
)
def test_bad_limits_are_refused(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        fl.profile(numbers(), **arguments)
