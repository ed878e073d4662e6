import json
from collections import Counter
from itertools import islice

import pytest

import feedline as fl
from feedline.cli import main
from tests.resuming import cut, streamed


def mixed(source=fl.items, **options):
    sources = {"web": source(["w" * 90] * 100), "code": source(["c" * 10] * 250)}
    return fl.mix(sources, {"web": 3, "code": 1}, **{"by": len, "stop": "never"} | options)


def counts(loader):
    return {name: tuple(source.values()) for name, source in loader.stats()["sources"].items()}


@pytest.mark.parametrize("source", [fl.items, lambda values: fl.items(lambda: iter(values))], ids=["sized", "streamed"])
@pytest.mark.parametrize("batch_size", [None, 8])
@pytest.mark.parametrize("prefetch", [0, 50])
def test_counts_are_those_of_the_items_handed_over_and_go_on_after_a_resume(source, batch_size, prefetch):
    pipe = mixed(source).batch(batch_size) if batch_size else mixed(source)
    _, state = cut(pipe, 240 // (batch_size or 1), prefetch=prefetch)
    with fl.Loader(pipe, prefetch=prefetch) as loader:
        loader.load_state_dict(state)
        assert [items for items, _, _ in counts(loader).values()] == [180, 60]
        list(islice(run := iter(loader), 240 // (batch_size or 1)))
        assert counts(loader) == {"code": (360, 3600, 1.44), "web": (120, 10_800, 1.2)}
        run.close()


@pytest.mark.parametrize("by", [None, len])
def test_counts_never_run_ahead_when_lanes_run_in_workers_and_are_exact_at_the_end(by):
    sources = {name: fl.items(range(3000)).map(str) for name in "ab"}
    with fl.Loader(fl.mix(sources, by=by, tag=True).batch(3), workers=1, lanes=2) as loader:
        run = iter(loader)
        seen = Counter(name for batch in islice(run, 333) for name, _ in batch)
        assert all(items <= seen[name] for name, (items, _, _) in counts(loader).items())
        list(run)
        assert [(items, passes) for items, _, passes in counts(loader).values()] == [(3000, 1), (3000, 1)]


def test_ranks_add_up_and_the_command_shows_them(tmp_path, capsys):
    state = fl.merge_states(cut(mixed(), 240, rank=rank, world_size=2)[1] for rank in range(2))
    assert state["sources"]["code"] == {"items": 360, "size": 3600, "passes": 1.44}
    (tmp_path / "state.json").write_text(json.dumps(state))
    main(["state", str(tmp_path / "state.json")])
    assert "1.44" in capsys.readouterr().out


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize(
    ("after", "times"),
    [
        (lambda pipe: pipe, 1),
        (lambda pipe: pipe.concat(streamed("xyz")).shuffle(20), 1),
        (lambda pipe: pipe.cycle(3), 3),
        (lambda pipe: fl.Pipe.zip(*pipe.fork(2)), 1),
        (lambda pipe: pipe.apply(iter), 1),
    ],
    ids=["alone", "concat", "cycle", "fork", "before the split"],
)
def test_a_mix_that_ends_is_counted_once_for_each_pass_and_epoch(after, times, lanes):
    pipe, options = after(mixed(stop="all_exhausted")), {"lanes": lanes, "uneven": "keep"}
    loader = fl.Loader(pipe, **options)
    loader.load_state_dict(cut(pipe, 345 * times, **options)[1])
    for epoch in (1, 2):
        list(loader)
        assert counts(loader)["web"] == (100 * times * epoch, 9000 * times * epoch, times * epoch)


def test_a_mix_within_a_mix_has_names_of_its_own():
    loader = fl.Loader(fl.mix({"a": fl.mix({"x": fl.items("12"), "y": fl.items("3")}), "b": fl.items("4")}))
    list(loader)
    assert {name: items for name, (items, _, _) in counts(loader).items()} == {"a": 3, "a/x": 2, "a/y": 1, "b": 1}


@pytest.mark.parametrize("stop", ["never", "cycle_until_all_exhausted"])
@pytest.mark.parametrize("by", [None, len])
def test_origins_name_the_source_and_record_through_later_buffers(stop, by):
    sources = {name: fl.items([f"{name}{n}" for n in range(size)]).shuffle() for name, size in [("a", 7), ("b", 1500)]}
    pipe = fl.mix(sources, by=by, stop=stop).shuffle(50).max_token_bucketize(20, buffer_size=30).unbatch()
    loader = fl.Loader(pipe.bucket_by(len, 5, buffer_size=40))
    for batch in islice(loader, 400):
        assert set(batch) <= {f"{origin.source}{origin.index}" for origin in loader.origins()}


@pytest.mark.slow
def test_the_counts_after_each_batch_are_the_same_when_workers_run_the_lanes():
    sources = {name: fl.items(range(900)).shuffle().map(lambda n: [n] * (1 + n % 9)) for name in "ab"}
    pipe = fl.mix(sources, {"a": 3, "b": 1}, by=len, stop="never").pack(16).batch(2).collate()

    def counts(workers):
        with fl.Loader(pipe, workers=workers, lanes=2) as loader:
            return [loader.stats()["sources"] for at, _ in zip(range(600), loader, strict=False) if at % 37 == 0]

    assert counts(1) == counts(0)


@pytest.mark.parametrize(
    "after",
    [
        lambda pipe, f: f(pipe).batch(4).header(250),
        lambda pipe, f: f(pipe).header(1000).batch(4),
        lambda pipe, f: f(pipe.cycle()).batch(4).header(250),
        lambda pipe, f: f(pipe.filter(bool, inline=True).batch(4)).header(250),
    ],
    ids=["batch", "header", "cycle", "filter"],
)
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)], ids=["threads", "processes"])
def test_the_counts_after_each_batch_are_exact_when_a_pool_runs_a_map_after_the_mix(after, workers):
    sources = {name: fl.items(range(1, 601)) for name in "xy"}
    pipe = after(fl.mix(sources), lambda pipe: pipe.map(str) if workers else pipe.threadpool_map(str))
    with fl.Loader(pipe, workers=workers) as loader:
        totals = [sum(items for items, _, _ in counts(loader).values()) for _ in loader]
        assert totals == list(range(4, 1001, 4))
        assert sum(items for items, _, _ in counts(loader).values()) == 1000


def test_a_cycled_mix_within_a_mix_is_counted_up_to_the_last_item(monkeypatch):
    monkeypatch.setattr("feedline.stages.merging.mix_sources._SECONDS_PER_POSITION", 3600)
    inner = fl.mix({"x": fl.items(range(3)), "y": fl.items(range(3))}, {"x": 1, "y": 1}, stop="all_exhausted")
    outer = fl.mix({"a": fl.items(range(200)), "b": inner.cycle()}, {"a": 1, "b": 1}, stop="all_exhausted")
    with fl.Loader(outer.header(100), prefetch=0) as loader:
        assert len(list(loader)) == 100
        items = {name: counts["items"] for name, counts in loader.stats()["sources"].items()}
    assert items["b"] % 6, "It has to end in the middle of a pass."
    assert items["b/x"] + items["b/y"] == items["b"]
