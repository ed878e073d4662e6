"""New weights for a mix of which one lane, or one branch of a fork, has had its whole part."""

from collections import Counter

import pytest

import feedline as fl
from tests.run.changes.test_changes import changed, flat, saved, saved_again

pytestmark = pytest.mark.filterwarnings("ignore:uneven=")

OLD, NEW = {"a": 5, "b": 1}, {"a": 1, "b": 5}
RECORDS = [*range(1, 40), *range(100, 140)]


def mixed(weights):
    sources = {"a": range(1, 40), "b": range(100, 140), "c": range(200, 210)}
    return fl.mix({name: fl.items(sources[name]) for name in weights}, weights)


def dealt_unevenly(weights, limit=None):
    """Lane 1 gives three zeros after each record, so lane 0 comes to the end of the mix long before it."""
    dealt = mixed(weights).enumerate().apply(iter).sharding_filter()
    if limit:
        dealt = dealt.zip(fl.items(range(limit))).map(lambda pair: pair[0])
    return dealt.flatmap(lambda pair: [pair[1]] + [0] * 3 * (pair[0] % 2))


def with_one_lane_ahead(weights, zeros_first):
    late = fl.items([0, 1] * zeros_first).flatmap(lambda lane: [0] * 60 * lane)
    return late.concat(dealt_unevenly(weights), fl.items([0] * 600))


@pytest.mark.parametrize("weights", [NEW, NEW | {"c": 3}], ids=["weights", "a source"])
@pytest.mark.parametrize("zeros_first", [0, 1])
def test_lanes_that_share_a_mix_lose_nothing_when_one_has_gone_past_it(zeros_first, weights):
    for steps in range(2, 440, 9):
        seen, state = saved(with_one_lane_ahead(OLD, zeros_first), steps, lanes=2, uneven="keep")
        after = with_one_lane_ahead(weights, zeros_first)
        more, state = saved_again(changed(after, state, uneven="keep"), 3)
        records = sorted(filter(None, seen + more + list(changed(after, state, uneven="keep"))))
        assert records in (RECORDS, [*RECORDS, *range(200, 210)]), steps


def test_branches_that_read_a_pass_apart_lose_nothing_when_one_has_finished_it():
    def pipe(weights):
        first, second = mixed(weights).batch(3).demux(2, lambda batch: sum(batch) % 5 % 2)
        return first.cycle(2).concat(second.cycle(2))

    for steps in range(1, len(list(pipe(OLD)))):
        seen, state = saved(pipe(OLD), steps)
        assert Counter(flat(seen + list(changed(pipe(NEW), state)))) == Counter(RECORDS * 2), steps


def test_lanes_that_share_a_mix_repeat_nothing_when_one_has_left_it_early():
    def pipe(weights):
        return dealt_unevenly(weights, limit=40).concat(fl.items([0] * 200))

    for steps in range(2, 80, 3):
        seen, state = saved(pipe(OLD), steps, lanes=2, uneven="keep")
        records = [*filter(None, seen + list(changed(pipe(NEW), state, uneven="keep")))]
        assert len(records) == len(set(records)), steps


@pytest.mark.parametrize("options", [{}, {"prefetch": 3}, {"workers": 1}], ids=str)
def test_new_weights_wait_only_when_a_lane_is_done_and_the_load_says_so(options, caplog):
    def pipe(weights):
        return mixed(weights).apply(iter).sharding_filter().shuffle(buffer_size=2)

    for steps in range(1, 7):
        _, state = saved(pipe(OLD), steps, lanes=4, uneven="keep", **options)
        rest = list(changed(pipe(NEW), state, uneven="keep"))
        assert sum(n >= 100 for n in rest[15:45]) > 15, steps
    assert "waits for the next" not in caplog.text
    _, state = saved(with_one_lane_ahead(OLD, 0), 120, lanes=2, uneven="keep", **options)
    changed(with_one_lane_ahead(NEW, 0), state, uneven="keep")
    assert "A lane is done with this pass of mix#0, so its change waits for the next." in caplog.text
