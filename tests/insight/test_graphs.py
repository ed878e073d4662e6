"""explain, the picture and profile on plans that branch, merge, group and cache."""

import pytest

import feedline as fl
from tests.insight.test_explain import boxes, column, rows
from tests.insight.test_profile import by_label, numbers, quick, slow

pytestmark = pytest.mark.usefixtures("simulated_time")


def diamond(prefetch=False):
    left, right = numbers().map(slow).fork(2, buffer_size=50)
    return left.prefetch(2).zip(right.map(quick).prefetch(3)) if prefetch else left.zip(right.map(quick))


def slow_class(n):
    return slow(n) % 2


def test_explain_says_what_each_stage_of_a_graph_reads():
    assert [(row["stage"], row["reads"]) for row in rows(diamond().explain())] == [
        ("items(range)", ""),
        ("map(slow)", "#1"),
        ("fork(buffer_size=50)", "#2"),
        ("branch(0)", "#3"),
        ("branch(1)", "#3"),
        ("map(quick)", "#5"),
        ("zip(2 inputs)", "#4, #6"),
    ]
    mixed = fl.mix({"code": numbers(), "web": numbers()}, weights={"code": 1, "web": 3})
    assert column(mixed, "reads")["mix(code=1, web=3)"] == "code=#1, web=#2"


def test_a_shared_input_is_drawn_once_and_no_boxes_overlap():
    drawn = boxes(diamond())
    assert len(drawn) == len({place for _, place in drawn}) == 7


def test_groups_joins_and_memory_caches_are_pointed_out_as_rereading():
    pipe = (
        numbers()
        .in_memory_cache()
        .zip_with_iter(numbers(), quick, buffer_size=5)
        .groupby(str, buffer_size=9)
        .bucketbatch(2)
    )
    flagged = [label for label, resumes in column(pipe, "resumes").items() if resumes.startswith("RE-READS")]
    assert [label.partition("(")[0] for label in flagged] == ["in_memory_cache", "zip_with_iter", "groupby"]


@pytest.mark.parametrize(
    ("build", "label"),
    [
        (diamond, "map(slow)"),
        (lambda: diamond(prefetch=True), "map(slow)"),
        (lambda: fl.Pipe.mux(*numbers().demux(2, slow_class, buffer_size=9)), "demux(slow_class, buffer_size=9)"),
        (lambda: numbers().groupby(slow_class, buffer_size=9, group_size=2), "groupby(slow_class, buffer_size=9)"),
        (lambda: numbers().map(quick).concat(numbers().map(slow)).shuffle(), "map(slow)"),
        (lambda: fl.mix({"a": numbers().map(quick), "b": numbers().map(slow)}, weights={"a": 1, "b": 1}), "map(slow)"),
        (lambda: numbers().map(slow).in_memory_cache(), "map(slow)"),
        (lambda: numbers().cached_map(slow, "cache"), "cached_map(slow)"),
    ],
)
def test_profile_names_the_bottleneck_in_a_graph(build, label, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert fl.profile(build(), items=8).bottleneck == label


def test_a_fork_reads_its_input_once_and_holds_what_one_branch_is_ahead():
    ahead, behind = fl.items(range(40)).fork(2, buffer_size=50)
    stages = by_label(fl.profile(ahead.batch(10).zip(behind.batch(2)).map(slow), items=2))
    assert [stages[label].items_out for label in ("items(range)", "branch(0)", "branch(1)")] == [20, 20, 4]
    assert 16 <= stages["fork(buffer_size=50)"].buffer_peak <= 18
