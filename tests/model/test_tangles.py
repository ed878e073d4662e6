"""A fixed set of the random plans in `tangles.py`, and the plans that have failed before."""

import pytest

from tests.model import tangles
from tests.model.tangles import Branches, Case, Leg

SKIP, APPLY, CACHE, CYCLE = ("skip errors", 2), ("apply", 1), ("cache", 1), ("cycle", 1)

ONCE_WRONG = {
    "a shuffled cache that is read at two depths": (
        ("whole shuffle", 1),
        CACHE,
        Branches("twice", (), (CYCLE,), "concat"),
    ),
    "a cycle on each branch": (SKIP, Branches("fork", (CYCLE,), (CYCLE,), "mux_longest")),
    "a fork that is used twice": (SKIP, Branches("fork", (CYCLE,), (), "concat"), Branches("twice", (), (), "mux")),
    "a branch that restarts": (SKIP, Branches("fork", (APPLY,), (("endless cycle", 3),), "concat")),
    "a stored shuffle before it": (
        ("stored shuffle", 3),
        Branches("fork", (APPLY,), (("endless cycle", 3),), "concat"),
    ),
    "a cache under a cycle": (SKIP, CACHE, ("endless cycle", 4)),
    "branches in an endless mix": (SKIP, Branches("demux", (), (), "endless mix")),
    "a mix that a fork reads at two depths": (
        Branches("demux", (), (), "mix"),
        Branches("fork", (), (("endless cycle", 6),), "concat"),
    ),
    "a mix that later passes of a mix and of a cycle both read": (
        Branches("demux", (), (), "mix"),
        Branches("fork", (), (("pack", 4), Branches("demux", (CYCLE,), (), "mux")), "endless mix"),
    ),
    "branches that split into lanes apart": (SKIP, APPLY, Branches("fork", (), (APPLY,), "concat")),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tangles.quietly(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("indexes")))
        yield tmp_path_factory.mktemp("tangles")


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("name", ONCE_WRONG)
def test_a_plan_that_was_once_wrong_resumes_after_every_item(folder, name, lanes):
    legs = tuple(Leg(1, prefetch=2 * (at % 3 == 0), marks_every_item=at % 2 == 0) for at in range(24))
    case = Case("range", 9, ONCE_WRONG[name], legs, lanes)
    assert tangles.unbroken(case, folder)
    assert tangles.fault(case, folder) is None


def test_a_replay_may_pass_over_the_end_of_a_cycles_pass_that_it_has_begun_to_read(folder):
    steps = ("skip errors", 5), Branches("twice", (SKIP,), (), "zip_longest"), APPLY, ("endless cycle", 3)
    case = Case("stateful", 8, (*steps, ("whole shuffle", 1)), (Leg(34, 547, 2, marks_every_item=True),), 2)
    assert tangles.fault(case, folder) is None


def test_a_mix_may_end_in_two_readings_that_are_under_different_numbers_of_cycles(folder):
    mixed, later = Branches("fork", (), (), "cycling mix"), Branches("demux", (), (("endless cycle", 3),), "concat")
    case = Case("range", 6, (mixed, ("endless cycle", 6), later), (Leg(0, marks_every_item=True),))
    assert tangles.unbroken(case, folder)
    assert tangles.fault(case, folder) is None


def test_two_readings_of_a_branch_count_their_own_skips_in_every_pass_of_a_later_cycle(folder):
    steps = ("skip errors", 4), Branches("demux", (), (Branches("twice", (), (), "endless mix"),), "concat")
    case = Case("range", 3, (*steps, ("cycle", 3)), (Leg(13, prefetch=2),))
    skips = [count for _, count in tangles.unbroken(case, folder)[:82]]
    assert skips[40] >= 39 and skips[81] - skips[40] >= 39  # Each item of the mix but the first two is a new reading.
    assert tangles.fault(case, folder) is None


def check(folder, seeds, **kind):
    for seed in seeds:
        assert (text := tangles.report(tangles.draw(seed, **kind), folder)) is None, f"Seed {seed}: {text}"


def test_every_way_of_reading_gives_the_same_items_and_skips(folder):
    check(folder, range(30))


@pytest.mark.parametrize("portable", [False, True])
def test_workers_change_neither(folder, portable):
    check(folder, range(3), workers=True, portable=portable)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_many_more_plans(folder):
    check(folder, range(30, 300))
    check(folder, range(3, 15), workers=True)
    check(folder, range(3, 25), workers=True, portable=True)
