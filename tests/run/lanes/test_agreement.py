"""Four real ranks. They go through all the scenarios in one launch, and each test looks at one."""

import gc
import os
import random
import threading
import warnings
from itertools import islice

import pytest

import feedline as fl
from tests.run.lanes.job import launch
from tests.run.lanes.test_order import lopsided

pytestmark = pytest.mark.filterwarnings("ignore:uneven=")

CASES = [
    ([rng.randrange(low, low + 4) for _ in range(lanes)], uneven, rng.choice([0, 2]), rng.choice([1, 3, 32]))
    for rng in [random.Random(0)]
    for lanes in (4, 8)
    for low in (0, 1, 20)
    for uneven in ("drop", "pad")
]
RESUMED = lopsided([5, 4, 6, 4]).shuffle(buffer_size=3)
KEPT_OPEN = []


def outcome(items, on_item=None):
    """The items, and then the error if there was one."""
    given = []
    try:
        for item in items:
            given.append(item)
            if on_item:
                on_item(item)
    except Exception as error:
        return [given, f"{type(error).__name__}: {error}"]
    return [given, None]


def scenarios(rank, record, folder):
    import torch
    import torch.distributed as dist

    from feedline.torch import as_dataset

    warnings.simplefilter("ignore")
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    pair = pairs[rank % 2]

    def train(item):
        dist.all_reduce(torch.ones(1))

    def gathered(loader, group=None):
        states = [None] * dist.get_world_size(group)
        dist.all_gather_object(states, loader.state_dict(), group)
        return fl.merge_states(states)

    five = fl.items(range(5))
    record("five", [list(fl.Loader(pipe, group=pair)) for pipe in (five, five.filter(lambda n: n != 1))])
    record("five padded", list(fl.Loader(five.filter(lambda n: True), group=pair, uneven="pad")))

    for number, (lengths, uneven, prefetch, lookahead) in enumerate(CASES):
        pipe = lopsided(lengths).fullsync(depth=lookahead)
        with fl.Loader(pipe, lanes=len(lengths), uneven=uneven, prefetch=prefetch) as loader:
            record(f"case {number}", [outcome(loader, train), outcome(loader)])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for lengths in ([2, 3, 3, 4], [2, 4, 4, 4]):
            list(fl.Loader(lopsided(lengths)))
    record("warnings", [str(warning.message) for warning in caught])

    # The ranks read ahead by different amounts, so they have made different numbers of exchanges when they break.
    loader = fl.Loader(lopsided([60] * 4).fullsync(depth=1 + 10 * rank))
    record("breaks", [list(islice(loader, steps)) for steps in (1, 7, 0, 20, 99)])
    if rank == 1:
        loader.close()
    record("reopened", len(list(loader)))

    loader = fl.Loader(lopsided([9, 8, 9, 9]), prefetch=2)
    loader.advance(3 + 8)
    record("advanced", [loader.epoch, list(loader)])

    loader = fl.Loader(RESUMED, uneven="pad")
    first = list(islice(loader, 1))
    on_two = fl.Loader(RESUMED, group=pair, uneven="pad")
    on_two.load_state_dict(gathered(loader))
    second = list(islice(on_two, 3))
    loader.load_state_dict(gathered(on_two))
    record("resumed", [first, second, list(loader)])

    failing = fl.items(range(400)).filter(lambda n: 1 / (n - 42))
    loader = fl.Loader(failing, prefetch=2)
    record("error", [*outcome(loader, train), gathered(loader)["position"]["count"]])
    record("error padded", outcome(fl.Loader(failing, uneven="pad"), train))

    with fl.Loader(lopsided([999] * 4)) as loader:
        record("left", outcome(islice(loader, 2 if rank == 3 else None)))

    with fl.Loader(lopsided([6, 5, 7, 5, 5, 9, 5, 6]).batch(2), workers=1, lanes=8, start_method="fork") as loader:
        record("workers", outcome(loader, train))

    record("seeds", outcome(fl.Loader(lopsided([3] * 4), seed=rank // 3)))
    record("wrong size", outcome(fl.Loader(lopsided([3] * 2), rank=rank % 2, world_size=2)))

    if rank == 0:
        record("timeout", outcome(fl.Loader(lopsided([3] * 4), timeout=0.2)))
        record("alone", outcome(fl.Loader(lopsided([1] * 4), world_size=1)))
    dist.barrier()
    record("after timeout", outcome(fl.Loader(lopsided([1] * 4))))

    own = fl.items(range(100 * rank, 100 * rank + 9 + rank)).fullsync().shuffle(buffer_size=3)
    loader, resumed = fl.Loader(own, world_size=1), fl.Loader(own, world_size=1)
    first = list(islice(loader, 5))
    loader.close()
    resumed.load_state_dict(loader.state_dict())
    record("fullsync", [list(own), first + list(resumed)])
    record("fullsync kept", list(fl.Loader(lopsided([2, 1, 3, 3]).fullsync(), uneven="keep")))
    record("as_dataset", list(as_dataset(lopsided([2, 1, 3, 3]), split_ranks=True)))

    del loader, resumed, on_two
    dist.barrier()
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "feedline agreement":
            thread.join(20)
    record("threads", [thread.name for thread in threading.enumerate() if "feedline" in thread.name])

    run = iter(fl.Loader(lopsided([999] * 4).fullsync(depth=1 + 10 * rank)))
    KEPT_OPEN.append(iter(fl.Loader(lopsided([999] * 4).fullsync(depth=1 + 10 * rank))))
    list(islice(KEPT_OPEN[0], 5))
    next(run)
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), 9)
    record("killed", outcome(run))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    statuses, results = launch(__name__, "scenarios", 4, tmp_path_factory.mktemp("job"))
    assert "crash" not in results, "".join(filter(None, results["crash"]))
    return results | {"statuses": statuses}


def in_turn(parts):
    return [tuple(item) if type(item) is list else item for step in zip(*parts, strict=True) for item in step]


def test_five_rows_on_two_ranks_give_equal_steps_and_equal_rows_to_tensor_parallel_peers(job):
    assert job["five"] == [[[0, 2], [0]]] * 2 + [[[1, 3], [3]]] * 2
    assert in_turn(job["five padded"][::2]) == [*((n, False) for n in range(5)), (1, True)]


@pytest.mark.parametrize("number", range(len(CASES)))
def test_ranks_agree_on_the_epoch_that_one_process_would_run(job, number):
    lengths, uneven, _, _ = CASES[number]
    expected = list(fl.Loader(lopsided(lengths), lanes=len(lengths), uneven=uneven))
    assert len(expected) == len(lengths) * (min if uneven == "drop" else max)(lengths)
    for epoch in zip(*job[f"case {number}"], strict=True):
        assert [error for _, error in epoch] == [None] * 4
        assert in_turn(items for items, _ in epoch) == expected


def test_ranks_with_workers_agree_too(job):
    expected = fl.Loader(lopsided([6, 5, 7, 5, 5, 9, 5, 6]).batch(2), lanes=8)
    assert [error for _, error in job["workers"]] == [None] * 4
    assert in_turn(items for items, _ in job["workers"]) == [tuple(batch) for batch in expected]


def test_the_warning_counts_what_all_ranks_leave_out(job):
    assert [[text[:35] for text in texts] for texts in job["warnings"]] == [['uneven="drop" left at least 6 items']] * 4


def test_ranks_that_break_at_the_same_step_go_on_with_the_next_epoch(job):
    assert [in_turn(epoch) for epoch in zip(*job["breaks"], strict=True)] == [
        list(range(4 * steps)) for steps in (1, 7, 0, 20, 60)
    ]


def test_one_rank_may_close_its_loader_between_epochs(job):
    assert job["reopened"] == [60] * 4


def test_advance_crosses_the_agreed_end(job):
    assert job["advanced"] == [[1, list(range(12 + rank, 32, 4))] for rank in range(4)]


def test_saved_on_four_ranks_then_on_two_and_resumed_on_four(job):
    first, second, third = zip(*job["resumed"], strict=True)
    given = in_turn(first) + in_turn(second[::2]) + in_turn(third)
    assert given[:24] == list(fl.Loader(RESUMED, lanes=4, uneven="pad"))
    assert [padding for _, padding in given[24:]] == [True, True]


@pytest.mark.parametrize("name", ["error", "error padded"])
def test_an_error_on_one_rank_ends_all_at_that_step(job, name):
    assert [len(items) for items, *_ in job[name]] == [10] * 4
    errors = [error[:28] for _, error, *_ in job[name]]
    assert errors.pop(2) == "ZeroDivisionError: division "
    assert errors == ["FeedlineError: Rank 2 failed"] * 3
    assert [count for *_, count in job["error"]] == [40] * 4


def test_a_rank_that_stops_alone_ends_the_others_with_an_error(job):
    assert all("Rank 3 has stopped reading" in error for _, error in job["left"][:3])


def test_ranks_with_different_seeds_are_refused(job):
    assert all(not items and "differ in their seed" in error for items, error in job["seeds"])


def test_a_world_size_that_is_not_the_groups_asks_for_the_group(job):
    assert all("pass group=" in error for _, error in job["wrong size"])


def test_a_rank_that_reads_alone_times_out_and_is_told_of_world_size_1(job):
    assert "waited 0.2 s" in job["timeout"][0][1] and "world_size=1" in job["timeout"][0][1]
    assert job["alone"][0] == [[0, 1, 2, 3], None]
    assert job["after timeout"] == [[[rank], None] for rank in range(4)]


def test_fullsync_ends_with_the_shortest_rank_and_resumes(job):
    for rank, (whole, resumed) in enumerate(job["fullsync"]):
        assert (sorted(whole), resumed) == (list(range(100 * rank, 100 * rank + 9)), whole)


def test_fullsync_and_as_dataset_keep_split_ranks_in_step(job):
    assert job["fullsync kept"] == job["as_dataset"] == [[0], [1], [2], [3]]


def test_no_thread_outlives_its_loader(job):
    assert job["threads"] == [[]] * 4


def test_a_killed_rank_ends_the_others_which_exit_cleanly_with_a_pass_still_open(job):
    assert all(job["killed"][rank][1].startswith("FeedlineError") for rank in (0, 1, 3))
    assert job["statuses"] == [0, 0, -9, 0]
