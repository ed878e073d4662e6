import json
import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import itemgetter

import pytest

import feedline as fl
from feedline.extend import Cursor, Unary, attach
from tests.resuming import streamed
from tests.run.lanes.test_order import in_turn, merged, ranks_of
from tests.run.test_samples import PIPES

pytestmark = pytest.mark.filterwarnings("ignore:uneven=", "ignore:A world size of")

NUMBERS = streamed(range(200))


def saved(pipe, steps, **options):
    with fl.Loader(pipe, **options) as loader:
        return list(islice(loader, steps)), json.loads(json.dumps(loader.state_dict()))


def changed(pipe, state, **options):
    loader = fl.Loader(pipe, **options)
    loader.load_state_dict(state, allow_changes=True)
    return loader


def job(pipe, world_size, state, **options):
    return [changed(pipe, state, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def flat(batches):
    return [item for batch in batches for item in batch]


def documents(copies):
    return fl.items(range(10000)).map(lambda n: [n] * copies).pack(16)


def write(folder, numbers):
    for number in numbers:
        (folder / f"{number:02}.jsonl").write_text("".join(f"{n}\n" for n in range(20 * number, 20 * number + 20)))


ALLOWED = {
    "batch": (NUMBERS.batch(2), NUMBERS.batch(3)),
    "shuffle": (NUMBERS.shuffle(buffer_size=9), NUMBERS.shuffle(buffer_size=4)),
    "filter added": (NUMBERS.batch(2), NUMBERS.filter(lambda n: n % 2).batch(2)),
    "filter removed": (NUMBERS.filter(lambda n: n % 2), NUMBERS),
    "filter changed": tuple(NUMBERS.filter(lambda n, k=k: n % 3 != k).shuffle(buffer_size=9) for k in (0, 1)),
    "tokenizer": (documents(7), documents(9)),
    "length": tuple(NUMBERS.map(lambda n: [n] * 3).pack(length) for length in (8, 16)),
}


@pytest.mark.parametrize("name", ALLOWED)
def test_without_the_option_each_change_is_an_error_that_names_it(name):
    before, after = ALLOWED[name]
    loader = fl.Loader(after)

    def resume():
        loader.load_state_dict(saved(before, 5)[1])
        next(iter(loader))

    with pytest.raises(fl.StateError, match="allow_changes=True"):
        resume()


@pytest.mark.parametrize("name", ALLOWED)
def test_the_option_changes_nothing_where_nothing_has_changed(name):
    pipe = ALLOWED[name][0].map(repr)
    seen, state = saved(pipe, 5)
    loader = changed(pipe, state)
    assert seen + list(islice(loader, 20)) == list(islice(pipe, 25))
    assert "changes" not in loader.state_dict()


@pytest.mark.parametrize("copies", [5, 12])
def test_another_tokenizer_goes_on_at_the_next_document(copies):
    loader = fl.Loader(documents(copies))
    loader.load_state_dict(saved(documents(10), 50)[1])
    assert next(iter(loader))["tokens"][0] == 80


def test_a_state_from_another_thread_never_goes_on_at_another_document():
    loader, states = fl.Loader(documents(10)), []
    run = iter(loader)
    list(islice(run, 50))
    thread = threading.Thread(target=lambda: states.append(loader.state_dict()))
    thread.start()
    thread.join()
    resumed = fl.Loader(documents(12))
    resumed.load_state_dict(states[0])
    with suppress(fl.StateError):  # Whether the state has a mark of the very row depends on the clock.
        assert next(iter(resumed))["tokens"][0] == 80


def tokens_in(row):
    return [token for token in row["tokens"].tolist() if token]


def rows_of(lengths, numbers, split):
    tokens = fl.items(numbers).map(lambda n: [1000 * n + at + 1 for at in range(lengths[n])])
    return (tokens.pack(8) if split else tokens.pack(64, split=False, buffer_size=4)).map(tokens_in)


HOLDING_ROWS = {
    "shuffle": lambda rows: rows(range(60)).shuffle(buffer_size=6),
    "a shuffle that holds all": lambda rows: rows(range(60)).shuffle(buffer_size=500),
    "two shuffles": lambda rows: rows(range(60)).shuffle(buffer_size=500).filter(bool).shuffle(buffer_size=3),
    "filter": lambda rows: rows(range(60)).filter(bool).shuffle(buffer_size=20),
    "batch": lambda rows: rows(range(60)).batch(2).map(flat).shuffle(buffer_size=4),
    "mix": lambda rows: fl.mix({"a": rows(range(30)), "b": rows(range(30, 60))}).shuffle(buffer_size=9),
}


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("name", HOLDING_ROWS)
def test_a_tokenizer_that_hardly_differs_loses_no_token_of_the_rows_that_were_held(name, split):
    """Its replay mostly arrives at the same document as the old one did."""
    for seed in range(15):
        rng = random.Random(seed)
        old = [rng.randint(20, 55) for _ in range(60)]
        new = [length + rng.randint(-6, 6) * (rng.random() < 0.3) for length in old]
        before, after = (HOLDING_ROWS[name](partial(rows_of, lengths, split=split)) for lengths in (old, new))
        seen, state = saved(before, rng.randint(1, 12))
        assert seen + list(changed(before, state)) == list(before)
        tokens = set(flat([*seen, *changed(after, state)]))
        # A mix ends with its first source, which another length can make the other one.
        begun = {token // 1000 for token in tokens}
        whole = begun - {max(n for n in begun if n < end) for end in (30, 60)} if name == "mix" else range(60)
        assert tokens >= {1000 * n + at + 1 for n in whole for at in range(min(old[n], new[n]))}


def three(rows, **options):
    return fl.mix(
        {name: rows(range(start, start + 20)) for name, start in zip("abc", (0, 20, 40), strict=True)}, **options
    )


def padded(pipe):
    return pipe.concat(fl.items([[]] * 200))


def joined(ref):
    return (
        fl.items(range(400))
        .zip_with_iter(padded(padded(ref)).enumerate(), int, itemgetter(0))
        .map(lambda pair: pair[1][1])
    )


@dataclass(frozen=True, eq=False)
class Traced(Unary):
    name = "traced"

    def open(self, ctx, mark):
        stream = ctx.open(self.source, mark)
        return Cursor(stream.items, stream.position, trace=stream.trace)


@dataclass(frozen=True, eq=False)
class Untraced(Unary):
    name = "untraced"

    def open(self, ctx, mark):
        stream = ctx.open(self.source, mark)
        return Cursor(stream.items, stream.position)


PASSING_OVER_ROWS = {
    "mix": three,
    "mix by size": partial(three, by=len),
    "mix, batch": lambda rows: three(rows).batch(2).map(flat),
    "mix, threads": lambda rows: three(rows).threadpool_map(list, max_workers=2),
    "mix, shuffle": lambda rows: three(rows).shuffle(buffer_size=3),
    "mix, pack": lambda rows: three(rows).pack(50).map(tokens_in),
    "mix, flatmap": lambda rows: three(rows).flatmap(lambda row: [row[:3], row[3:]]),
    "unbatch": lambda rows: rows(range(60)).batch(2).unbatch(),
    "mux_longest": lambda rows: rows(range(30)).mux_longest(rows(range(30, 60))),
    "mux": lambda rows: padded(rows(range(30))).mux(padded(rows(range(30, 60)))),
    "zip": lambda rows: padded(rows(range(30))).zip(padded(rows(range(30, 60)))).map(flat),
    "zip_longest": lambda rows: rows(range(30)).zip_longest(rows(range(30, 60)), fill_value=[]).map(flat),
    "zip_with_iter": lambda rows: joined(rows(range(60))),
    "zip_with_iter, left": lambda rows: (
        rows(range(60)).enumerate().zip_with_iter(fl.items(range(999)), itemgetter(0), int).map(lambda pair: pair[0][1])
    ),
    "concat": lambda rows: rows(range(2)).concat(rows(range(2, 60))),
    "cycle": lambda rows: rows(range(60)).cycle(1),
    "apply": lambda rows: rows(range(60)).apply(iter),
    "apply, shuffle": lambda rows: rows(range(60)).apply(iter).shuffle(buffer_size=3),
    "in_memory_cache, shuffle": lambda rows: rows(range(60)).in_memory_cache().shuffle(buffer_size=3),
    "skips, apply": lambda rows: rows(range(60)).map(list, on_error="skip").apply(iter),
    "a user's stage, shuffle": lambda rows: attach(rows(range(60)), Traced).shuffle(buffer_size=3),
    "a user's stage without a trace": lambda rows: attach(rows(range(60)), Untraced),
    "a user's stage without a trace, shuffle": lambda rows: attach(rows(range(60)), Untraced).shuffle(buffer_size=3),
    "apply, apply": lambda rows: rows(range(60)).apply(iter).apply(iter),
    "apply, in_memory_cache": lambda rows: rows(range(60)).apply(iter).in_memory_cache(),
    "apply, mix": lambda rows: three(lambda numbers: rows(numbers).apply(iter)),
    "in_memory_cache": lambda rows: rows(range(60)).in_memory_cache(),
    "enumerate": lambda rows: rows(range(60)).enumerate().map(itemgetter(1)),
    "header": lambda rows: rows(range(60)).header(999),
    "filter": lambda rows: rows(range(60)).filter(bool),
    "prefetch": lambda rows: rows(range(60)).prefetch(3),
    "demux": lambda rows: rows(range(60)).demux(2, lambda row: 0)[0],
    "unzip": lambda rows: rows(range(60)).map(lambda row: [row]).unzip(1)[0],
    "groupby": lambda rows: rows(range(60)).groupby(lambda row: row[0] % 2, group_size=2).map(flat),
    "bucket_by": lambda rows: rows(range(60)).bucket_by(lambda row: row[0] % 2, 2).map(flat),
    "bucketbatch": lambda rows: rows(range(60)).bucketbatch(2, batch_num=2).map(flat),
    "max_token_bucketize": lambda rows: rows(range(60)).max_token_bucketize(128, buffer_size=4).map(flat),
    "fork": lambda rows: fl.Pipe.zip(*rows(range(60)).fork(2)).map(flat),
}


@pytest.mark.filterwarnings("ignore:.*padding")
@pytest.mark.parametrize("name", PASSING_OVER_ROWS)
def test_another_tokenizer_for_some_records_loses_no_token_where_a_position_passes_over_rows(name, monkeypatch):
    """A state from another thread is an earlier mark and a number of items, of which only the last has a trace."""
    monkeypatch.setattr("feedline.run.driver._MARK_SECONDS", 1e6)

    def rows(lengths, numbers):
        return rows_of(lengths, numbers, split=(seed + numbers[0]) % 3 == 0)

    for seed in range(60):
        rng = random.Random(seed)
        old, part = [rng.randint(5, 55) for _ in range(60)], rng.choice([range(20), range(40, 60), range(60)])
        new = [max(1, length + rng.randint(-6, 6) * (n in part)) for n, length in enumerate(old)]
        before, after = (PASSING_OVER_ROWS[name](partial(rows, lengths)) for lengths in (old, new))
        with fl.Loader(before) as loader, ThreadPoolExecutor(1) as thread:
            seen = list(islice(run := iter(loader), rng.randint(1, 12)))
            state = thread.submit(loader.state_dict).result()
            assert list(changed(before, state)) == list(run)
        try:
            tokens = set(flat([*seen, *changed(after, state)]))
        except fl.StateError:
            assert not name.startswith(("mix", "unbatch")), "Only a stage that cannot give items back may refuse."
        else:
            assert tokens >= {1000 * n + at + 1 for n in range(60) for at in range(min(old[n], new[n]))}, seed


def test_without_the_option_other_rows_that_end_in_the_same_document_are_an_error():
    before, after = (rows_of([first, 500], range(2), True).shuffle(buffer_size=6) for first in (20, 21))
    loader = fl.Loader(after)
    loader.load_state_dict(saved(before, 2)[1])
    with pytest.raises(fl.StateError, match=r"(?s)packed other rows.*allow_changes=True"):
        next(iter(loader))


def test_a_position_that_passes_over_rows_notices_another_place_in_the_same_document(monkeypatch):
    monkeypatch.setattr("feedline.run.driver._MARK_SECONDS", 1e6)
    loader = fl.Loader(rows_of([16, 20, 500], range(3), True))
    run = iter(loader)
    list(islice(run, 2 + 4))  # The marks come after the rows 1, 3 and 7.
    with ThreadPoolExecutor(1) as thread:
        state = thread.submit(loader.state_dict).result()
    assert state["position"]["skip"] == 3
    resumed = fl.Loader(rows_of([16, 20, 501], range(3), True))
    resumed.load_state_dict(state)
    with pytest.raises(fl.StateError, match="packed other rows"):
        next(iter(resumed))


def test_a_cut_document_comes_again_whole_and_the_load_says_so(caplog):
    with caplog.at_level(logging.WARNING, "feedline"):
        loader = changed(documents(4), saved(documents(7), 1)[1])
    assert next(iter(loader))["tokens"].tolist() == [2] * 4 + [3] * 4 + [4] * 4 + [5] * 4
    assert "At most these can come twice: 1 sequences cut by pack(16)" in caplog.text


def test_a_filter_that_differs_only_on_the_last_record_that_it_saw_is_noticed(monkeypatch):
    monkeypatch.setattr("feedline.stages.merging.mix_sources._SECONDS_PER_POSITION", 3600)
    before, after = (fl.mix({"a": NUMBERS.filter(lambda n, k=k: n != k)}) for k in (-1, 2))
    seen, state = saved(before, 3)
    assert state["position"]["mark"]["sources"]["a"]["input"]["skip"]
    assert seen + list(changed(after, state)) == list(range(200))


def test_a_blocklist_applies_to_the_records_that_wait_in_the_buffer():
    def pipe(blocked):
        return NUMBERS.filter(lambda n: n not in blocked).shuffle(buffer_size=30)

    seen, state = saved(pipe({3}), 10)
    blocked = {3, *(n for n in range(40) if n not in seen and n % 2)}
    assert sorted(seen + list(changed(pipe(blocked), state))) == [n for n in range(200) if n not in blocked]


@pytest.mark.parametrize("merge", [True, False])
def test_ranks_with_a_known_length_end_a_changed_epoch_together_without_talking(merge):
    items = fl.items(range(100)).shuffle()
    loaders = ranks_of(items.batch(4), 2, lanes=4, uneven="pad")
    seen = in_turn(loaders, 3)
    for size, steps in [(7, 1), (2, None)]:
        states = [merged(loaders)] * 2 if merge else [loader.state_dict() for loader in loaders]
        loaders = [changed(items.batch(size), states[r], rank=r, world_size=2, uneven="pad") for r in range(2)]
        lengths = [len(loader) for loader in loaders]
        seen += in_turn(loaders, steps)
    assert sorted(flat(batch for batch, padding in seen if not padding)) == list(range(100))
    assert lengths == [len(seen) // 2] * 2
    assert in_turn(loaders) == in_turn(ranks_of(items.batch(2), 2, fresh_at_epoch(items.batch(2), 1), uneven="pad"))


def fresh_at_epoch(pipe, epoch):
    loader = fl.Loader(pipe, lanes=4, uneven="pad")
    loader.set_epoch(epoch)
    return loader.state_dict()


def test_a_filter_that_is_added_after_another_change_makes_the_lengths_unknown_again():
    numbers = fl.items(range(200))
    _, state = saved(numbers.batch(4), 2, lanes=2)
    more, state = saved_again(changed(numbers.batch(6), state), 2)
    rest = flat(changed(numbers.filter(lambda n: n % 4 < 2).batch(6), state))
    assert sorted(rest) == [n for n in range(max(flat(more)) + 1, 200) if n % 4 < 2]


def test_the_state_keeps_its_changes_through_merges_and_epochs():
    loaders = ranks_of(NUMBERS.batch(2), 2, uneven="keep")
    in_turn(loaders, 3)
    loaders = job(NUMBERS.batch(5), 3, merged(loaders), uneven="keep")
    in_turn(loaders)
    (change,) = merged(loaders)["changes"]
    assert (merged(loaders)["epoch"], change["epoch"], change["at"], change["repeats"]) == (1, 0, 6, {})
    assert "n=5, but the state was saved with n=2" in change["changed"][0]


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("cycled", ["records", "paths"])
def test_files_join_an_endless_pipe_and_each_pass_stays_whole(cycled, lanes, tmp_path):
    def pipe():
        paths = fl.files(tmp_path / "*.jsonl").shuffle()
        records = fl.read_jsonl(paths).cycle() if cycled == "records" else fl.read_jsonl(paths.cycle())
        return records.shuffle(buffer_size=2)

    write(tmp_path, range(3))
    seen, state = saved(pipe(), 72, lanes=lanes)
    write(tmp_path, range(3, 6))
    more, state = saved_again(changed(pipe(), state), 30)
    loader = fl.Loader(pipe())
    loader.load_state_dict(state)
    seen += more + list(islice(loader, 500))
    # The first pass had only the old files, and the shuffle holds a few records back.
    counts = [seen.count(n) - (n < 60) for n in range(120)]
    assert max(counts) - min(counts) <= 1 or (cycled == "paths" and max(counts) - min(counts) <= 2)
    assert set(seen[:320]) == set(range(120))


def saved_again(loader, steps):
    return list(islice(loader, steps)), loader.state_dict()


def test_added_files_are_read_with_the_others_in_the_next_epoch(tmp_path):
    def pipe():
        return fl.read_jsonl(fl.files(tmp_path / "*.jsonl").shuffle())

    write(tmp_path, range(3))
    seen, state = saved(pipe(), 30)
    write(tmp_path, range(3, 6))
    loader, fresh = changed(pipe(), state), fl.Loader(pipe())
    assert sorted(seen + list(loader)) == list(range(120))
    fresh.set_epoch(1)
    assert list(loader) == list(fresh)


def test_a_file_before_the_end_of_the_listing_is_refused(tmp_path):
    write(tmp_path, [1, 2])
    _, state = saved(fl.read_jsonl(tmp_path / "*.jsonl"), 5)
    write(tmp_path, [0])
    with pytest.raises(fl.StateError, match="only at the end of the listing"):
        changed(fl.read_jsonl(tmp_path / "*.jsonl"), state)


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (NUMBERS.batch(2), NUMBERS.batch(2).batch(2), "only filters and the sources of a mix may come and go"),
        (NUMBERS.batch(2).apply(iter), NUMBERS.batch(3).apply(iter), "cannot give back what it has read"),
        (fl.items(range(9)), fl.items(range(10)), "decides which items the saved position stands for"),
        (fl.items(range(9)).shuffle(), fl.items(range(9)).filter(bool).shuffle(), "filter after the shuffle"),
    ],
)
def test_what_cannot_change_says_why_and_changes_nothing(before, after, reason):
    loader = fl.Loader(after)
    with pytest.raises(fl.StateError, match=reason):
        loader.load_state_dict(saved(before, 2)[1], allow_changes=True)
    assert list(loader) == list(after)
    assert list(changed(after, saved(before, 0)[1])) == list(after)


def test_a_source_that_moves_the_split_of_a_tiny_mix_is_told_so():
    def pipe(**sizes):
        return fl.mix({name: fl.items(range(size)) for name, size in sizes.items()}, stop="all_exhausted").cycle()

    _, state = saved(pipe(a=4, b=2), 3, lanes=2)
    with pytest.raises(fl.StateError, match="changes where the data is split into lanes"):
        changed(pipe(a=4, b=2, c=3), state)


def test_a_change_before_the_split_needs_the_merged_state():
    def pipe(weight):
        return fl.mix({"a": fl.items(range(50)), "b": fl.items(range(50, 99))}, {"a": weight, "b": 1}).sharding_filter()

    loaders = ranks_of(pipe(1), 2, uneven="keep")
    in_turn(loaders, 3)
    with pytest.raises(fl.StateError, match="merge_states"):
        changed(pipe(2), loaders[0].state_dict(), rank=0, world_size=2, uneven="keep")


@pytest.mark.parametrize("stage", ["header", "skip", "cycle", "bucket_by", "stored"])
def test_a_change_goes_through_other_stages(stage):
    def pipe(size):
        numbers = NUMBERS.shuffle(buffer_size=size, **({"checkpoint": "items"} if stage == "stored" else {}))
        if stage == "bucket_by":
            return numbers.bucket_by(lambda n: n % 3, 4, buffer_size=size + 9)
        after = {"header": numbers.header(200), "skip": NUMBERS.skip(0).shuffle(buffer_size=size).skip(0)}
        return after.get(stage, numbers.cycle(1) if stage == "cycle" else numbers).batch(3)

    seen, state = saved(pipe(9), 7)
    assert sorted(flat(seen + list(changed(pipe(4), state)))) == list(range(200))


def test_origins_stay_right_after_a_change():
    items = fl.items(range(1000, 1100))
    _, state = saved(items.filter(lambda n: n % 5).shuffle(buffer_size=9).batch(2), 7)
    loader = changed(items.shuffle(buffer_size=4).batch(3), state)
    for batch in loader:
        assert [1000 + origin.index for origin in loader.origins()] == batch


def test_a_released_state_with_a_changed_filter_repeats_what_it_announces(samples):
    sample = json.loads((samples / "engine-states-1.json").read_text())["sliding shuffles, lanes=1"]
    pipe = streamed(range(60)).filter(lambda n: n % 4).shuffle(3).shuffle(fl.BufferSpec(6, max_bytes=32), seed=2)
    assert sorted(changed(pipe, sample["state"], uneven="keep")) == sorted(n for n in sample["rest"] if n % 4)


def test_a_released_state_warns_that_it_cannot_show_every_changed_function(samples, caplog):
    sample = json.loads((samples / "engine-states-1.json").read_text())["sliding shuffles, lanes=1"]
    pipe = PIPES["sliding shuffles"]()
    with caplog.at_level(logging.WARNING, "feedline"):
        assert list(changed(pipe, sample["state"], uneven="keep")) == sample["rest"]
    assert "as if shuffle(buffer_size=6" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 2])
def test_a_whole_job_on_workers_changes_and_resumes(lanes, tmp_path):
    def pipe(blocked, buffer, length):
        records = fl.read_jsonl(tmp_path / "*.jsonl").map(lambda n: n + 0 // (n % 50), on_error="skip")
        records = records.filter(lambda n: n % 11 != blocked).shuffle(buffer_size=buffer)
        return (
            records.map(lambda n: [n] * 3).pack(length).batch(2).map(lambda rows: [r["tokens"].tolist() for r in rows])
        )

    write(tmp_path, range(40))
    seen, state = saved(pipe(1, 50, 8), 20, workers=2, lanes=lanes, uneven="keep")
    write(tmp_path, range(40, 45))
    with changed(pipe(2, 20, 16), state, workers=2, uneven="keep") as loader:
        more, state = saved_again(loader, 3)
        rest = list(loader := changed(pipe(2, 20, 16), state, uneven="keep"))
    tokens = flat(flat(seen + more + rest))
    assert all(tokens.count(n) >= 3 for n in range(900) if n % 50 and n % 11 not in (1, 2))
    repeats = loader.state_dict()["changes"][0]["repeats"]
    assert sum(tokens.count(n) > 3 for n in range(1, 900)) <= sum(repeats.values()) * 6


@pytest.mark.slow
def test_a_blocklist_of_one_record_is_noticed_in_a_state_between_two_marks_of_a_worker(monkeypatch):
    """Such a state is a mark and a number to skip, and its log of the filter has to reach past those."""
    monkeypatch.setattr("feedline.run.hosting.connection._MARK_SECONDS", 1e6)

    def pipe(blocked):
        kept = fl.items(range(3000)).filter(lambda n: n != blocked).shuffle(buffer_size=8)
        return kept.map(lambda n: [n + 1] * 3).pack(6).map(tokens_in)

    seen, states = [], []
    with fl.Loader(pipe(-1), workers=1) as loader:
        for step, row in enumerate(islice(loader, 1400)):
            seen += row
            if step % 13 == 0:
                states.append((set(seen), loader.state_dict()))
    assert any(state["position"]["skip"] for _, state in states)
    for given, state in states:
        rest = set(flat(changed(pipe(max(given) - 1), state)))
        assert rest == set(range(1, 3001)) - given
