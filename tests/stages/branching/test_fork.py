import json
import threading
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.resuming import Counter, Spy, cut, rest, streamed
from tests.stages.reads import Reads


def same(item):
    return item


def until_error(loader):
    """The items before a BufferError, and its text."""
    items = []
    with loader, pytest.raises(BufferError) as caught:
        items.extend(loader)
    return items, str(caught.value)


def test_the_input_is_read_once_and_branches_get_the_same_objects():
    spy, rows = Spy(), [[n] for n in range(4)]
    a, b, c = fl.items(rows).map(spy).fork(3)
    assert all(x is y is z is row for (x, y, z), row in zip(a.zip(b, c), rows, strict=True))
    assert spy.seen == rows
    assert len(a) == len(c) == 4


@pytest.mark.parametrize(("copy", "shares_inside"), [("shallow", True), ("deep", False)])
def test_copies_keep_one_branch_from_changing_what_another_gets(copy, shares_inside):
    def stamp(row):
        row["seen"] = True
        return row

    a, b = fl.items([{"inside": []}]).fork(2, copy=copy)
    [(first, second)] = a.map(stamp).zip(b)
    assert second == {"inside": []}
    assert (first["inside"] is second["inside"]) == shares_inside


def test_five_reads_fit_a_buffer_of_five_and_the_sixth_names_the_branch_that_lags():
    a, b = fl.items(range(9)).fork(2, 5)
    items, text = until_error(fl.Loader(b.concat(a)))
    assert items == [0, 1, 2, 3, 4]
    assert text.startswith("fork(buffer_size=5) is full: branch 1 is 5 items ahead of branch 0.")


@pytest.mark.parametrize("join", ["zip", "mux", "zip_longest", "mux_longest"])
def test_a_buffer_of_one_serves_branches_in_step_through_workers_resumes_and_lanes(join):
    a, b = fl.items(range(12)).fork(2, 1)
    joined = getattr(a.threadpool_map(lambda x: -x), join)(b.prefetch(4))
    pairs = [(-n, n) for n in range(12)]
    expected = pairs if "zip" in join else [each for pair in pairs for each in pair]
    assert check_pipe(joined, workers=0, lanes=3, cuts=4) == expected


READ_AHEAD = {
    "threads on the leader": lambda a, b: (a.threadpool_map(same), b, 0),
    "prefetch on both": lambda a, b: (a.prefetch(50), b.prefetch(50), 0),
    "prefetch of the loader": lambda a, b: (a, b, 50),
    "all of them": lambda a, b: (a.threadpool_map(same).prefetch(7), b.threadpool_map(same), 3),
}


@pytest.mark.parametrize("ahead", READ_AHEAD.values(), ids=READ_AHEAD)
@pytest.mark.parametrize("junction", ["fork", "demux", "fork of a fork"])
def test_reading_ahead_changes_neither_where_the_limit_is_passed_nor_the_error(ahead, junction):
    source = fl.items(range(200))
    a, b = source.demux(2, lambda x: x % 2, buffer_size=8) if junction == "demux" else source.fork(2, 8)
    if junction == "fork of a fork":
        a = fl.Pipe.zip(*a.fork(2, 1))
    plain = until_error(fl.Loader(a.batch(3).zip(b.batch(2))))
    a, b, prefetch = ahead(a, b)
    assert until_error(fl.Loader(a.batch(3).zip(b.batch(2)), prefetch=prefetch)) == plain
    assert 5 <= len(plain[0]) <= 8


def test_reading_ahead_stops_at_a_full_fork():
    source = Counter(10_000)
    a, b = fl.items(source).fork(2, 10)
    for taken, _ in enumerate(islice(a.threadpool_map(same, scheduled_tasks=1000).zip(b), 500), 1):
        assert source.reads <= taken + 11


def test_reading_ahead_for_a_class_that_never_comes_holds_a_bounded_number_of_items():
    source = Counter(10**9)
    rare, common = fl.items(source).demux(2, lambda x: int(x > 0), buffer_size=10)
    items, text = until_error(fl.Loader(rare.concat(common), prefetch=2))
    assert items == [0]
    assert "branch 0 has read past 10 items, 10 of them for branch 1" in text
    assert source.reads < 11_000


def test_a_branch_outside_the_loaders_plan_or_at_its_end_holds_nothing_back():
    a, b, _ = fl.items(range(50)).fork(3, 3)
    assert list(fl.Loader(a)) == list(range(50))
    assert check_pipe(a.header(2).concat(b), workers=0, cuts=5) == [0, 1, *range(50)]
    assert list(fl.Loader(a.prefetch(2).header(2).concat(b.prefetch(2)))) == [0, 1, *range(50)]


def test_branches_joined_again_run_on_workers():
    a, b = streamed(range(30)).map(abs).fork(2, 4)
    expected = [each for n in range(30) for each in (str(n), n)]
    assert check_pipe(a.map(str).mux(b), lanes=2, cuts=3) == expected


def test_a_restore_reads_once_from_the_slowest_branch_and_is_not_held_to_the_limit():
    source = Reads()
    a, b = fl.items(range(20_000)).filter(source).fork(2, 101)
    pipe = a.shuffle(100).zip(b)
    whole = list(pipe)
    _, state = cut(pipe, 15_000)
    assert len(json.dumps(state)) < 2000
    with fl.Loader(pipe) as loader:
        loader.load_state_dict(state)
        source.reads = 0
        assert next(iter(loader)) == whole[15_000]
    assert 100 < source.reads < 1000
    assert rest(pipe, state) == whole[15_000:]


def test_a_class_that_has_not_come_yet_does_not_send_a_restore_back_to_the_start():
    source = Reads()
    common, rare = fl.items(range(20_000)).filter(source).demux(2, lambda x: x == 19_500)
    _, state = cut(common.concat(rare), 19_000)
    source.reads = 0
    assert rest(common.concat(rare), state) == [*range(19_000, 19_500), *range(19_501, 20_000), 19_500]
    assert source.reads < 1400


def test_the_limit_may_change_with_a_checkpoint():
    def pipe(buffer_size):
        a, b = fl.items(range(6)).fork(2, buffer_size)
        return a.concat(b)

    _, state = cut(pipe(3), 3)
    assert rest(pipe(None), state) == [3, 4, 5, *range(6)]


@pytest.mark.parametrize("later", [lambda x: x % 3, lambda x: x < 4])
def test_an_input_that_does_not_repeat_itself_is_a_state_error(later):
    def pipe(keep):
        a, b = fl.items(range(40)).filter(keep).fork(2)
        return a.concat(b)

    _, state = cut(pipe(lambda x: x % 2), 10)
    with pytest.raises(fl.StateError, match=r"fork.*cannot be restored"):
        rest(pipe(later), state)


@pytest.mark.parametrize("ahead", [same, lambda pipe: pipe.prefetch(20)])
def test_a_skip_before_the_fork_is_counted_once_when_the_consumer_reaches_it(ahead):
    a, b = fl.items(range(20)).map(lambda x: x + 0 // (x - 7), on_error="skip").fork(2)
    pipe = ahead(a).zip(b)
    with fl.Loader(pipe) as loader:
        assert [loader.stats()["skips"] for _ in loader] == [0] * 7 + [1] * 12
    check_pipe(pipe, workers=0)


def test_an_error_in_the_input_comes_after_the_items_before_it_on_each_branch():
    for branch in fl.items([1, 0]).map(lambda x: 1 // x).fork(2):
        run = iter(branch)
        assert next(run) == 1
        with pytest.raises(ZeroDivisionError):
            next(run)


def test_a_branch_that_a_cycle_opens_again_gets_all_its_items():
    a, b = fl.items(range(3)).fork(2, 2)
    assert check_pipe(a.cycle(3).zip(b.cycle(3)), workers=0) == [(n, n) for n in range(3)] * 3


def test_a_branch_with_items_waiting_does_not_wait_for_anothers_read():
    entered, go_on = threading.Event(), threading.Event()

    def source():
        yield 0
        entered.set()
        go_on.wait()
        yield 1

    a, b = fl.items(source).fork(2)
    leader = threading.Thread(target=list, args=[a])
    leader.start()
    entered.wait()
    run = iter(b)
    assert next(run) == 0
    go_on.set()
    leader.join()
    assert list(run) == [1]


def test_lanes_read_only_their_own_part_when_branches_are_joined_one_to_one():
    spy = Spy()
    a, b = fl.items(range(12)).map(spy).filter(lambda x: x != 4).fork(2)
    assert list(fl.Loader(a.map(str).zip(b), rank=1, world_size=3, uneven="keep")) == [("1", 1), ("7", 7), ("10", 10)]
    assert spy.seen == [1, 4, 7, 10]


def test_demux_takes_numpy_classes_and_drops_none_on_request():
    small, large = fl.items(np.arange(5)).demux(2, lambda x: None if x == 0 else x > 2, drop_none=True)
    assert list(small.concat(large.map(str))) == [1, 2, "3", "4"]


@pytest.mark.parametrize("found", [2, -1, None, 0.5, "0"])
def test_a_class_out_of_range_is_an_error_that_names_the_item(found):
    a, b = fl.items("xy").demux(2, lambda item: found if item == "y" else 0)
    with pytest.raises(ValueError, match=f"gave {found!r}, and demux has the classes 0 to 1") as caught:
        list(a.concat(b))
    assert "on item 1" in caught.value.__notes__[0]


def test_the_limit_of_demux_counts_the_items_of_all_other_branches():
    def first_of_a(buffer_size):
        a, b, c = fl.items([1, 2, 1, 2, 0]).demux(3, same, buffer_size=buffer_size)
        return next(iter(a.concat(b, c)))

    assert first_of_a(4) == 0
    with pytest.raises(BufferError, match=r"demux\(buffer_size=3\) is full.*2 of them for branch 1"):
        first_of_a(3)


def test_unzip_leaves_out_skipped_columns_which_then_hold_nothing_back():
    a, c = fl.items([(n, None, -n) for n in range(5)]).unzip(3, 1, columns_to_skip=[1])
    assert list(zip(a, c, strict=True)) == [(n, -n) for n in range(5)]
    assert len(c) == 5


def test_unzip_refuses_a_sequence_of_another_length():
    a, b = fl.items([(1, 2), (1, 2, 3)]).unzip(2)
    with pytest.raises(ValueError, match="sequence_length=2, and met one of 3"):
        list(a.zip(b))


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda pipe: pipe.fork(0), "num_instances must be 1 or more"),
        (lambda pipe: pipe.fork(2, copy=True), "copy must be one of"),
        (lambda pipe: pipe.demux(2, 0), "classifier_fn must be callable"),
        (lambda pipe: pipe.unzip(2, columns_to_skip=[2]), "the columns are 0 to 1"),
        (lambda pipe: pipe.unzip(2, columns_to_skip=[0, 1]), "leaves no column"),
    ],
)
def test_bad_arguments_are_refused_when_the_plan_is_built(build, text):
    with pytest.raises((TypeError, ValueError), match=text):
        build(fl.items([]))


def test_traverse_gives_a_shared_input_as_one_node():
    a, b = fl.items("ab").fork(2, 5)
    graph = fl.traverse(a.map(str).zip(b))
    [(root, inputs)] = graph.items()
    mapped, second = inputs.values()
    [first] = mapped.values()
    assert [str(stage) for stage in (root, *inputs)] == ["zip(2 inputs)", "map(str)", "branch(1)"]
    assert str(first) == "{fork(buffer_size=5): {items(str): {}}}"
    [fork] = first
    assert first[fork] is second[fork]
