"""Random plans, cuts, changes and world sizes, against a model of sets and lists.

Record `n` becomes the tokens `(n, version, 0)`, `(n, version, 1)` and so on, each as one number. So what reaches the
consumer says which records it came from, and whether all of a record has come.
"""

import json
import os
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

import feedline as fl
from tests.run.lanes.test_order import merged
from tests.run.lanes.threads import together, transports

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = range(*map(int, os.environ.get("FEEDLINE_CHANGE_SEEDS", "0:40").split(":")))
PER_FILE = 23


def length_of(n, version):
    return 1 + (n * 7 + version * 3) % (5 + 2 * version)


def drops(rule, n):
    return rule is not None and n % rule[0] == rule[1]


def fails(n):
    return n + 0 // (n % 17 != 16)


def no_multiple_of_19(document):
    return [token + 0 // (token // 1000 % 19) for token in document]


@dataclass(frozen=True)
class Plan:
    source: str
    files: int
    skips: bool
    early: tuple | None
    buffer: int | None
    late: tuple | None
    grouping: str | None
    size: int
    version: int
    batch: int | None
    last_buffer: int | None
    weight: int = 1
    passes: int = 1
    members: bool = False

    def records(self):
        return range(self.files * PER_FILE)

    def wants(self, n):
        fails = (self.skips and n % 17 == 16) or (self.members and n % 19 == 0)
        return not (drops(self.early, n) or drops(self.late, n) or fails)

    def checked(self, pipe):
        pipe = pipe.map(fails, on_error="skip") if self.skips else pipe
        return pipe.filter(lambda n: not drops(self.early, n)) if self.early else pipe

    def pipe(self, folder):
        paths = [folder / f"{number}.jsonl" for number in range(self.files)]
        halves = {"a": self.records()[::2], "b": self.records()[1::2]}
        if self.source in ("mix", "split mix"):
            sources = {name: self.checked(fl.items(part)) for name, part in halves.items()}
            pipe = fl.mix(sources, {"a": self.weight, "b": 2}, stop="all_exhausted")
            pipe = pipe.sharding_filter() if self.source == "split mix" else pipe
        elif self.source == "concat":
            pipe = self.checked(fl.items(halves["a"])).concat(self.checked(fl.items(halves["b"])))
        elif self.source == "files":
            pipe = self.checked(fl.read_jsonl(fl.files(paths).shuffle(), interleave=2))
        elif self.source == "keyed split":
            parts = self.checked(fl.read_jsonl(paths)).random_split({"all": 1, "none": 1e-12}, seed=0, key_fn=int)
            pipe = parts[0]
        elif self.source == "indexed files":
            pipe = self.checked(fl.read_jsonl(paths, indexed=True).shuffle())
        elif self.source == "generator":
            pipe = self.checked(fl.items(lambda: iter(self.records())))
        elif self.source == "flatmap":
            pipe = self.checked(fl.items(range(self.files)).flatmap(lambda k: range(k * PER_FILE, (k + 1) * PER_FILE)))
        else:
            pipe = self.checked(fl.items(self.records()).shuffle())
        pipe = pipe.shuffle(buffer_size=self.buffer) if self.buffer else pipe
        pipe = pipe.cycle(self.passes) if self.passes > 1 else pipe
        pipe = pipe.filter(lambda n: not drops(self.late, n)) if self.late else pipe
        version = self.version
        pipe = pipe.map(lambda n: [1 + n * 1000 + version * 100 + k for k in range(length_of(n, version))])
        if self.source == "mix by size":
            others = fl.items(self.records()).map(lambda n: [0] * (1 + (n + version) % 4))
            pipe = fl.mix({"a": pipe, "b": others}, {"a": self.weight, "b": 1}, by=len, stop="all_exhausted")
        if self.grouping in ("pack", "fit"):
            options = {"split": False, "buffer_size": 6} if self.grouping == "fit" else {}
            pipe = pipe.pack(self.size + 9 * bool(options), **options).map(lambda row: row["tokens"].tolist())
        elif self.grouping == "buckets":
            pipe = pipe.max_token_bucketize(20, buffer_size=self.size)
        elif self.grouping == "bucketbatch":
            pipe = pipe.bucketbatch(2, batch_num=self.size)
        elif self.grouping == "bucket_by":
            pipe = pipe.bucket_by(len, 2, buffer_size=self.size)
        elif self.grouping == "groupby":
            pipe = pipe.groupby(len, group_size=2, guaranteed_group_size=1, buffer_size=self.size)
        pipe = pipe.shuffle(buffer_size=self.last_buffer) if self.last_buffer else pipe
        pipe = pipe.batch(self.batch) if self.batch else pipe
        return pipe.map_each(no_multiple_of_19, on_error="skip") if self.members else pipe


def rule(rng):
    return rng.choice([None, None, (3, rng.randrange(3)), (5, rng.randrange(5)), (41, rng.randrange(41))])


def random_plan(rng):
    sources = ["items", "files", "indexed files", "generator", "mix", "split mix", "concat", "flatmap"]
    plan = Plan(
        source=rng.choice([*sources, "mix by size", "keyed split"]),
        files=rng.randint(14, 18),
        skips=rng.random() < 0.25,
        early=rule(rng),
        buffer=rng.choice([None, 3, 12]),
        late=rule(rng),
        grouping=rng.choice([None, None, "pack", "pack", "fit", "buckets", "bucketbatch", "bucket_by", "groupby"]),
        size=rng.randint(3, 8),
        version=0,
        batch=rng.choice([None, 1, 2, 3]),
        last_buffer=rng.choice([None, None, None, 3]),
        passes=rng.choice([1, 1, 2]),
    )
    return replace(plan, members=bool(plan.batch and not plan.grouping) and plan.source != "mix by size")


def changed(plan, rng):
    options = {
        "early": rule(rng),
        "late": rule(rng),
        "buffer": plan.buffer and rng.randint(1, 15),
        "size": rng.randint(3, 8),
        "batch": plan.batch and rng.randint(1, 4),
        "last_buffer": plan.last_buffer and rng.randint(1, 5),
        "weight": rng.randint(1, 5),
        "version": rng.randrange(3) if plan.grouping in ("pack", "fit") and not plan.last_buffer else plan.version,
        "files": plan.files + rng.randint(1, 3) * ("files" in plan.source or plan.source == "keyed split"),
    }
    if plan.source == "concat" and not plan.skips and (options["early"] is None) != (plan.early is None):
        del options["early"]  # Without a filter, the concat is indexed.
    return replace(plan, **dict(rng.sample(sorted(options.items()), rng.randint(1, 3))))


def tokens(item):
    return [token for part in item for token in tokens(part)] if isinstance(item, list) else [item - 1] * (item > 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    for number in range(30):
        lines = range(number * PER_FILE, (number + 1) * PER_FILE)
        (folder / f"{number}.jsonl").write_text("".join(f"{n}\n" for n in lines))
    return folder


def job(pipe, world_size, state, changes=False, **options):
    loaders = [fl.Loader(pipe, group=transport, uneven="pad", **options) for transport in transports(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)), allow_changes=changes)
    return loaders


def real(items):
    return [item for item, padding in items if not padding]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_record_is_lost_and_repeats_are_announced(seed, folder, monkeypatch):
    # How old a position may be goes by the clock, so each seed takes one of the extremes.
    monkeypatch.setattr("feedline.stages.merging.mix_sources._SECONDS_PER_POSITION", 1e6 * (seed % 3 < 2))
    monkeypatch.setattr("feedline.run.driver._MARK_SECONDS", 1e6 * (seed % 5 < 3))
    rng = random.Random(seed)
    plans, lanes = [random_plan(rng)], rng.choice([1, 1, 2, 3])
    loaders = job(plans[0].pipe(folder), rng.randint(1, 2), None, lanes=lanes)
    seen = []
    for _ in range(rng.randint(1, 3)):
        given = real(together(loaders, rng.randint(1, 3)))
        assert all(plans[-1].wants(token // 1000) for token in tokens(given))
        seen += given
        state = merged(loaders)
        if state["epoch"]:
            return  # The data has run out before the change.
        plans.append(changed(plans[-1], rng))
        try:
            loaders = job(plans[-1].pipe(folder), rng.randint(1, 3), state, True, prefetch=rng.choice([0, 0, 2]))
        except fl.StateError as error:
            if "cannot take its part of the new files" in str(error):
                return  # The data has run out in one lane.
            raise

    # From the change on, the run resumes exactly, with no option and on any world size.
    pipe, state = plans[-1].pipe(folder), merged(loaders)
    rest = real(together(job(pipe, 1, state)))
    first = real(together(loaders, rng.randint(1, 4)))
    if (later := merged(loaders))["epoch"] == 0:
        assert first + real(together(job(pipe, rng.randint(1, 2), later, rng.random() < 0.5))) == rest
        assert later.get("changes") == state.get("changes")
    assert all(plans[-1].wants(token // 1000) for token in tokens(rest))

    # In each pass, a record must come whole in one version, and may begin to come only once.
    counts, passes = Counter(tokens(seen + rest)), plans[0].passes
    whole, begun = Counter(), Counter()
    for n, version in {(token // 1000, token // 100 % 10) for token in counts}:
        parts = [counts[n * 1000 + version * 100 + k] for k in range(length_of(n, version))]
        whole[n], begun[n] = whole[n] + min(parts), begun[n] + max(parts)
    assert [n for n in plans[-1].records() if all(plan.wants(n) for plan in plans) and whole[n] < passes] == []

    again = {n for n, count in begun.items() if count > passes}
    announced = sum((Counter(change["repeats"]) for change in state.get("changes", ())), Counter())
    traceable = plans[0].source not in ("flatmap", "split mix") and passes == 1
    traceable &= lanes == 1 or plans[0].grouping not in ("groupby", "bucketbatch")  # They can come before the split.
    if traceable and all(plan.version == 0 for plan in plans):
        assert all("cut by" in what for what in announced)
    most = sum(count * (1 if "cut by" in what else 30) for what, count in announced.items())
    assert len(again) <= most
