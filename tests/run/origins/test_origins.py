"""Each record holds its own file and number, so an item's content is a model of what its origins must be."""

import gzip
import io
import json
import pickle
import random
import tarfile
import warnings
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.core.origins import origins_in
from feedline.extend import Backlog, Cursor, Unary, attach
from feedline.run.origins.finder import OriginFinder

FILES = 3


def write(folder, records, padding=0, suffix=".jsonl"):
    paths = [str(folder / f"{file}{suffix}") for file in range(FILES)]
    for file, path in enumerate(paths):
        with (gzip.open if suffix.endswith(".gz") else open)(path, "wt") as out:
            for index in range(records):
                out.write(json.dumps({"path": path, "index": index, "n": file * records + index, "x": "x" * padding}))
                out.write("\n\n" if index % 50 == 7 else "\n")
    return paths


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write(tmp_path_factory.mktemp("origins"), 40)


def memory(n=50):
    return [{"path": None, "index": index, "n": index} for index in range(n)]


def records_in(item):
    if isinstance(item, dict):
        return [(item["path"], item["index"])]
    return [record for part in item for record in records_in(part)] if isinstance(item, list | tuple) else []


def places(origins):
    assert all(origin.exact for origin in origins)
    return [(origin.path, origin.index) for origin in origins]


def check(loader, every=1, most=None):
    seen = 0
    for seen, item in enumerate(islice(loader, most), 1):
        if seen % every == 0:
            assert places(loader.origins()) == records_in(item), f"item {seen}"
    assert seen


def n_of(record):
    return record["n"]


def fail_on_fifths(record):
    if record["n"] % 5 == 0:
        raise ValueError("a fifth")
    return record


def generate():
    yield from memory()


class Dataset:
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return memory()[index]


def forked(pipe):
    a, b = pipe.fork(2)
    return a.zip(b.shuffle(5))


def demuxed(pipe):
    a, b = pipe.demux(2, lambda record: record["n"] % 3 == 0)
    return b.concat(a)


def unzipped(pipe):
    a, b = pipe.map(lambda record: (record, dict(record))).unzip(2)
    return a.mux(b)


STAGES = {
    "map": lambda p: p.map(dict),
    "threadpool_map": lambda p: p.threadpool_map(dict).shuffle(4),
    "prefetch": lambda p: p.shuffle(4).prefetch(7).batch(3).prefetch(2),
    "filter": lambda p: p.filter(lambda record: record["n"] % 3 == 1),
    "on_error": lambda p: p.map(fail_on_fifths, on_error="skip").batch(4),
    "shuffle": lambda p: p.shuffle(16).shuffle(fl.BufferSpec(None, max_bytes=900)),
    "whole shuffle": lambda p: p.shuffle(),
    "batch": lambda p: p.batch(7).batch(2),
    "header, skip": lambda p: p.skip(5).header(20),
    "enumerate": lambda p: p.enumerate().shuffle(3),
    "cycle": lambda p: p.shuffle(8).cycle(2).batch(7),
    "flatmap": lambda p: p.flatmap(lambda record: [record] * ((record["n"] + 2) % 3)).shuffle(5),
    "unbatch": lambda p: p.bucketbatch(3, batch_num=4).shuffle(3).unbatch().shuffle(5),
    "map_each": lambda p: p.batch(6).map_each(fail_on_fifths, on_error="skip").shuffle(2),
    "map_each, unbatch": lambda p: p.batch(4).map_each(fail_on_fifths, on_error="skip").unbatch(),
    "groupby": lambda p: p.groupby(lambda record: record["n"] % 7, buffer_size=20),
    "bucketbatch": lambda p: p.bucketbatch(3, batch_num=4, sort_key=lambda items: sorted(items, key=n_of)[::-1]),
    "max_token_bucketize": lambda p: p.max_token_bucketize(9, lambda record: record["n"] % 5, 1, buffer_size=10),
    "bucket_by": lambda p: p.bucket_by(lambda record: record["n"] % 3, 4),
    "concat": lambda p: p.concat(fl.items(memory(9))).shuffle(6),
    "indexed concat": lambda p: p.concat(fl.items(memory(9))).shuffle(),
    "zip": lambda p: p.zip(fl.items(memory()).shuffle()).shuffle(4),
    "zip_longest": lambda p: p.zip_longest(fl.items(memory(9))),
    "mux": lambda p: p.mux(fl.items(memory()).shuffle()),
    "mux_longest": lambda p: p.mux_longest(fl.items(memory(9))),
    "zip_with_iter": lambda p: p.zip_with_iter(p.shuffle(9), n_of),
    "mix": lambda p: fl.mix({"a": p, "b": fl.items(memory(9))}, {"a": 2, "b": 1}, stop="all_exhausted").shuffle(5),
    "fork": forked,
    "demux": demuxed,
    "unzip": unzipped,
    "random_split": lambda p: p.random_split({"a": 0.5, "b": 0.5}, seed=1)[0],
    "in_memory_cache": lambda p: p.shuffle(4).in_memory_cache().cycle(2),
    "sharding_filter": lambda p: p.sharding_filter().batch(2),
}


@pytest.mark.filterwarnings("ignore:.*left .* items out")
@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("name", STAGES)
def test_origins_through_each_stage_and_after_a_resume(name, lanes, paths):
    for source in fl.read_jsonl(paths), fl.items(memory()):
        pipe = STAGES[name](source)
        loader = fl.Loader(pipe, lanes=lanes)
        check(loader)
        run = iter(loader)
        list(islice(run, 3))
        resumed = fl.Loader(pipe)
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        check(resumed, most=8)


@pytest.mark.filterwarnings("ignore:.*left .* items out")
@pytest.mark.parametrize("name", STAGES)
def test_origins_of_the_last_item_that_advance_passed(name, paths):
    pipe = STAGES[name](fl.read_jsonl(paths))
    expected = list(islice(fl.Loader(pipe), 7))
    loader = fl.Loader(pipe)
    for step, at in (1, 0), (4, 4), (2, 6):
        loader.advance(step)
        assert places(loader.origins()) == records_in(expected[at])


ONE_FOR_ONE = ["map", "threadpool_map", "filter", "shuffle", "header, skip", "flatmap", "concat", "mux", "mix", "demux"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(25))
def test_random_plans_on_any_rank(seed, paths):
    rng = random.Random(seed)
    pipe = fl.read_jsonl(paths, interleave=rng.choice([1, 2])).cycle(2)
    for name in [*rng.sample(ONE_FOR_ONE, 2), rng.choice(["batch", "groupby", "bucketbatch", "zip", "fork", "cycle"])]:
        pipe = STAGES[name](pipe)
    world_size, lanes = rng.choice([(1, 1), (1, 3), (2, 2), (2, 4), (3, 2)])
    options = {"rank": rng.randrange(world_size), "world_size": world_size, "uneven": "keep"}
    check(fl.Loader(pipe, seed=seed, lanes=lanes, prefetch=rng.choice([0, 3]), **options), every=rng.choice([1, 3]))


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_a_lane_that_starts_inside_a_file_counts_the_records_before_it(suffix, tmp_path):
    pipe = fl.read_jsonl(write(tmp_path, 700, 900, suffix)).shuffle(50).batch(20)
    loader = fl.Loader(pipe, lanes=2, uneven="keep")
    for _ in islice(loader, 70):
        pass
    resumed = fl.Loader(pipe, uneven="keep")
    resumed.load_state_dict(loader.state_dict())
    for each in fl.Loader(pipe, lanes=2, uneven="keep"), resumed:
        for batch in each:
            assert places(origins := each.origins()) == records_in(batch)
            assert origins[3 % len(batch)].read() == batch[3 % len(batch)]


def test_logs_stay_short_and_still_answer():
    pipe = fl.items(range(60_000)).filter(lambda n: n % 3).shuffle(200).batch(5).shuffle(7).prefetch(3)
    loader = fl.Loader(pipe)
    for step, batch in enumerate(run := iter(loader)):
        if step % 997 == 0:
            origins = origins_in(*run.driver.lineage.made_of([step]))
            assert [origin.index for origin in origins] == batch
            oldest = origins_in(*run.driver.lineage.made_of([0]))
    assert not oldest[0].exact


@pytest.mark.parametrize("source", [generate, Dataset(), np.array(memory())], ids=["generator", "dataset", "array"])
def test_data_in_memory_has_no_path_and_can_be_read(source):
    loader = fl.Loader(fl.items(source).shuffle(5))
    for item in loader:
        [origin] = loader.origins()
        assert (origin.source, origin.path, origin.index, origin.read()) == (None, None, item["index"], item)


def test_an_indexed_reader_names_the_file_and_the_record_in_it(paths):
    loader = fl.Loader(fl.read_jsonl(paths, indexed=True).shuffle().batch(9))
    for batch in loader:
        assert places(loader.origins()) == records_in(batch)
        assert [origin.read() for origin in loader.origins()] == batch


def test_nested_mixes_name_the_source():
    inner = fl.mix({"x": fl.items("x" * 9), "y": fl.items("y" * 9)}, stop="all_exhausted")
    loader = fl.Loader(fl.mix({"in": inner, "z": fl.items("z" * 9)}, stop="all_exhausted").shuffle(4).batch(3))
    for batch in loader:
        assert [origin.source for origin in loader.origins()] == [{"z": "z"}.get(at, f"in/{at}") for at in batch]


def encode(record):
    return np.arange(record["n"] * 5 % 23) + 100 * record["n"]


@pytest.mark.parametrize("options", [{}, {"split": False, "too_long": "truncate", "buffer_size": 6}])
def test_a_packed_row_says_which_tokens(options, paths):
    pipe = fl.read_jsonl(paths).shuffle(10).map(encode).pack(16, **options)
    loader = fl.Loader(pipe)
    loader.advance(5)
    resumed = fl.Loader(pipe)
    resumed.load_state_dict(loader.state_dict())
    for each in fl.Loader(pipe), resumed:
        for row in each:
            expected = np.zeros(16, int)
            for origin in each.origins():
                expected[origin.columns] = encode(origin.read())[origin.tokens]
            assert row["tokens"].tolist() == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 2])
def test_origins_with_workers_and_skips(lanes, paths):
    pipe = fl.read_jsonl(paths).shuffle(9).map(fail_on_fifths, on_error="skip").batch(4).map(tuple)
    with fl.Loader(pipe, workers=2, lanes=lanes, uneven="keep") as loader:
        check(loader)
        assert loader.stats()["skips"] == 24


@pytest.mark.slow
def test_lanes_in_workers_answer_without_a_replay(tmp_path, monkeypatch):
    monkeypatch.setattr(OriginFinder, "_replayed", None)
    paths = write(tmp_path, 3000)
    sources = {"a": fl.read_jsonl(paths[:2]).shuffle(50), "b": fl.read_jsonl(paths[2], indexed=True).shuffle()}
    pipe = fl.mix(sources, stop="never").map(fail_on_fifths, on_error="skip", max_skips=None).batch(4).map(tuple)
    with fl.Loader(pipe, workers=2, lanes=2) as loader:
        check(loader, most=300)
        check(loader, every=199, most=600)
        loader.advance(40)
        batch = next(iter(loader))  # The pass is dropped at once.
        assert [origin.read() for origin in loader.origins()] == list(batch)


@pytest.mark.slow
def test_an_error_in_the_trainer_names_a_record_that_a_worker_read(paths):
    pipe = fl.read_jsonl(paths).cycle().shuffle(9).batch(1).map(tuple).map(fail_on_one, inline=True)
    with fl.Loader(pipe, workers=1) as loader, pytest.raises(ValueError, match="this one") as caught:
        list(loader)
    assert f"({paths[1]}, line 22)" in caught.value.__notes__[0]


def test_a_repeat_for_padding_has_the_origins_of_what_is_repeated():
    loader = fl.Loader(fl.items(memory(7)).batch(2), lanes=3, uneven="pad")
    repeats = 0
    for batch, repeated in loader:
        repeats += repeated
        assert places(loader.origins()) == records_in(batch)
    assert repeats == 2


def test_a_replay_leaves_the_pass_alone(paths, caplog):
    judged = []
    pipe = fl.read_jsonl(paths).map(fail_on_fifths, on_error=judged.append).map(lambda record: random.random())
    pipe = pipe.zip(fl.items(memory(200))).apply(iter)

    def read(asking):
        random.seed(0), judged.clear(), caplog.clear()
        loader = fl.Loader(pipe)
        items = [(item, asking and loader.origins())[0] for item in loader]
        return items, len(judged), len(caplog.records), loader.stats()["skips"]

    assert read(asking=True) == read(asking=False)


def test_apply_gives_what_it_had_read_and_says_that_this_is_not_exact():
    loader = fl.Loader(fl.items(range(6)).apply(lambda numbers: (a + b for a, b in zip(numbers, numbers, strict=True))))
    found = [[(origin.index, origin.exact) for origin in loader.origins()] for _ in loader]
    assert found == [[(0, False), (1, False)], [(2, False), (3, False)], [(4, False), (5, False)]]


@dataclass(frozen=True, eq=False)
class Reversed(Unary):
    name = "reversed"

    def open(self, ctx, mark):
        backlog = Backlog(ctx, self.source, fl.BufferSpec(3), mark)

        def items():
            while backlog.held or backlog.fill() or backlog.held:
                yield backlog.release(max(backlog.held))

        return Cursor(items(), backlog.mark)


def test_a_users_stage_is_followed_through_its_backlog():
    loader = fl.Loader(attach(fl.items(range(8)), Reversed))
    for item in loader:
        assert [(origin.index, origin.exact) for origin in loader.origins()] == [(item, False)]


def test_an_iterator_that_cannot_be_read_again_keeps_its_items():
    loader = fl.Loader(fl.items(generate()).apply(iter))
    with pytest.warns(UserWarning, match="could not be read again"):
        found = [(item["n"], loader.origins()[0].index) for item in loader]
    assert found == [(n, None) for n in range(50)]


def test_items_out_of_a_checkpoint_never_get_a_wrong_origin():
    pipe = fl.items(generate).shuffle(4, checkpoint="items")
    loader = fl.Loader(pipe)
    next(iter(loader))
    resumed = fl.Loader(pipe)
    resumed.load_state_dict(loader.state_dict())
    with warnings.catch_warnings(action="error"):
        for item in resumed:
            assert resumed.origins()[0].index in (None, item["index"])


def test_asking_before_the_first_item_is_an_error():
    with pytest.raises(fl.FeedlineError, match="has given none yet"):
        fl.Loader(fl.items("abc")).origins()


def test_a_pickled_origin_keeps_its_numbers(paths):
    loader = fl.Loader(fl.read_jsonl(paths).map(encode).pack(16))
    loader.advance(2)
    copies = pickle.loads(pickle.dumps(loader.origins()))
    assert copies == loader.origins()
    with pytest.raises(fl.FeedlineError, match="was pickled"):
        copies[0].read()


def fail_on_one(item):
    if any(index == 20 and path.endswith("1.jsonl") for path, index in records_in(item) if path):
        raise ValueError("this one")
    return item


@pytest.mark.parametrize("name", ["shuffle", "mix", "cycle", "concat", "flatmap", "prefetch", "groupby"])
@pytest.mark.parametrize("how", ["map", "threadpool_map"])
def test_an_error_names_the_place_of_its_own_record(name, how, paths):
    pipe = STAGES[name](fl.read_jsonl(paths).skip(59).header(3))
    with pytest.raises(ValueError, match="this one") as caught:
        list(getattr(pipe, how)(fail_on_one))
    # Record 20 is on line 22, since a blank line comes before it.
    assert f"{paths[1]}, line 22" in caught.value.__notes__[0]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("last", [lambda p: p.shuffle(300), lambda p: p.batch(2)], ids=["shuffle", "batch"])
@pytest.mark.parametrize("name", ["fork", "demux", "unzip", "zip_longest", "zip_with_iter", "indexed concat"])
def test_an_error_names_its_record_behind_branches_and_joins(name, last, indexed, tmp_path):
    paths = write(tmp_path, 900)
    records = fl.read_jsonl(paths, indexed=indexed)
    pipe = last(STAGES[name](records if indexed or name == "zip_with_iter" else records.shuffle(100)))
    if name == "demux":  # It holds one class until the other has ended.
        pipe = last(fl.Pipe.mux_longest(*records.shuffle(100).demux(2, lambda record: record["n"] % 2)))
    with pytest.raises(ValueError, match="this one") as caught:
        list(pipe.map(fail_on_one))
    assert f"{paths[1]}, {'record 20' if indexed else 'line 22'}" in caught.value.__notes__[0]


def test_an_error_names_its_record_in_a_branch_that_is_iterated_apart(paths):
    first, second = fl.read_jsonl(paths).shuffle(9).fork(2)
    assert len(list(first)) == 120
    with pytest.raises(ValueError, match="this one") as caught:
        list(second.shuffle(30).map(fail_on_one))
    assert f"({paths[1]}, line 22)" in caught.value.__notes__[0]


@pytest.mark.parametrize("name", ["fork", "unzip", "zip_longest", "zip_with_iter", "indexed concat"])
def test_branches_and_joins_answer_without_a_replay_and_keep_short_logs(name, monkeypatch):
    monkeypatch.setattr(OriginFinder, "_replayed", None)
    records = fl.items(memory(20_000))
    pipe = STAGES[name](records if name == "indexed concat" else records.shuffle(40)).shuffle(500)
    loader = fl.Loader(pipe)
    for step, item in enumerate(islice(run := iter(loader), 19_000)):
        if step % 331 == 0:
            assert places(loader.origins()) == records_in(item)
    assert not origins_in(*run.driver.lineage.made_of([0]))[-1].exact


@pytest.mark.parametrize("stage", [lambda p: p.map_each(fail_on_one), lambda p: p.unbatch().map(fail_on_one)])
def test_an_error_on_a_member_of_a_batch_names_that_record_alone(stage, paths):
    with pytest.raises(ValueError, match="this one") as caught:
        list(stage(fl.read_jsonl(paths).shuffle(30).batch(50)))
    assert f"({paths[1]}, line 22)" in caught.value.__notes__[-1]


def test_the_parts_of_a_batch_that_a_map_may_have_sorted_have_all_its_origins():
    loader = fl.Loader(fl.items("abc").batch(3).map(lambda batch: batch[::-1]).unbatch())
    assert next(iter(loader)) == "c"
    assert [origin.read() for origin in loader.origins()] == ["a", "b", "c"]


def test_a_replay_leaves_out_the_maps_that_no_later_stage_depends_on():
    calls = []
    loader = fl.Loader(fl.items(memory(12)).apply(iter).map(calls.append).shuffle(3).batch(2), lanes=2)
    found = [origin.index for _ in loader for origin in loader.origins()]
    assert (sorted(found), len(calls)) == ([*range(12)], 12)


@pytest.mark.parametrize("lanes", [1, 2])
def test_origins_after_a_run_has_been_changed(lanes, paths):
    def build(buffer, size, blocked):
        kept = fl.read_jsonl(paths).filter(lambda record: record["n"] % 7 != blocked)
        return fl.Loader(kept.shuffle(buffer).batch(size), lanes=lanes, uneven="keep")

    loader = build(16, 4, 0)
    list(islice(loader, 6))
    for replayed in False, True:
        changed = build(9, 3, 1)
        changed.load_state_dict(loader.state_dict(), allow_changes=True)
        if replayed:  # Once a pass is closed, its logs are gone.
            batch = next(iter(changed))
            assert places(changed.origins()) == records_in(batch)
        else:
            check(changed)


def test_a_replay_knows_the_skips_of_a_long_pass():
    pipe = fl.items(range(4000)).map(lambda n: n // (n % 3 > 0), on_error="skip", max_skips=None).shuffle(50).batch(64)
    loader = fl.Loader(pipe.apply(iter))
    for step, batch in enumerate(loader):
        if step % 9 == 0:
            assert [origin.index for origin in loader.origins()] == batch


def write_tar(path, rows):
    with tarfile.open(path, "w") as tar:
        for row in rows:
            member = tarfile.TarInfo(f"{row['n']}.txt")
            member.size = len(data := row["x"].encode())
            tar.addfile(member, io.BytesIO(data))


FORMATS = {
    "csv": lambda path, rows: Path(path).write_text("n,x\n" + "".join(f'{row["n"]},"{row["x"]}\n"\n' for row in rows)),
    "json": lambda path, rows: Path(path).write_text(json.dumps(rows)),
    "lines": lambda path, rows: Path(path).write_text("".join(f"{row}\n" for row in rows)),
    "parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=300),
    "webdataset": write_tar,
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_numbers_its_records_from_the_start_of_the_file(name, tmp_path):
    rng, path = random.Random(0), str(tmp_path / "data")
    FORMATS[name](path, [{"n": n, "x": rng.randbytes(700).hex()} for n in range(900)])
    pipe = getattr(fl, f"read_{name}")(path)
    records, loader = list(pipe), fl.Loader(pipe, lanes=2, uneven="keep")
    loader.advance(401)
    resumed = fl.Loader(pipe, uneven="keep")
    resumed.load_state_dict(loader.state_dict())
    for each in loader, resumed:
        for record in islice(each, 0, None, 61):
            [origin] = each.origins()
            assert (origin.path, records[origin.index], origin.read()) == (path, record, record)
