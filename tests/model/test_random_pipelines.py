"""Random pipelines against plain lists: unbroken, and resumed again and again at other speeds and in lanes."""

import json
import logging
import os
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from tests.model.steps import SOURCES, SPEEDS, STEPS

# A longer search: FEEDLINE_MODEL_SCALE=20 pytest tests/model --timeout 0
SCALE = int(os.environ.get("FEEDLINE_MODEL_SCALE", "1"))


def plans(steps=STEPS):
    return st.tuples(
        st.sampled_from(list(SOURCES)),
        st.integers(0, 40),
        st.lists(st.tuples(st.sampled_from(list(steps)), st.integers(1, 6)), min_size=1, max_size=5),
    )


def legs(workers=(0,), most=4):
    """Stretches of one epoch, each read by a new loader: how many items, the steps' speeds, and the loader's."""
    leg = st.tuples(
        st.integers(0, 15),
        st.lists(st.sampled_from(list(SPEEDS)), max_size=6),
        st.fixed_dictionaries({"workers": st.sampled_from(workers), "prefetch": st.sampled_from([0, 2])}),
    )
    return st.lists(leg, min_size=2, max_size=most)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    logger = logging.getLogger("feedline")
    logger.disabled = True
    yield tmp_path_factory.mktemp("model")
    logger.disabled = False


def build(plan, folder, speeds=()):
    (source, count, steps), speeds = plan, iter(speeds)
    pipe = SPEEDS[next(speeds, "plain")][1](SOURCES[source](count, folder))
    for name, size in steps:
        mapped, after = SPEEDS[next(speeds, "plain")]
        pipe = after(STEPS[name].build(pipe, size, mapped))
    return pipe


def modelled(plan, folder):
    """The plan's items. What a step leaves to chance is read from the pipe, after the rest of it has been checked."""
    source, count, steps = plan
    items, random = list(range(count)), False
    for done, (name, size) in enumerate(steps, 1):
        step, actual = STEPS[name], list(build((source, count, steps[:done]), folder))
        # A random input gives other items in each pass of a cycle, and under the name that a mix gives it.
        if not (random and (step.repeats or name == "mix")):
            expected = step.model(items, size)
            assert step.known(actual) == (sorted(expected) if step.known is sorted else expected), name
        items, random = actual, random or step.draws
    return items


def in_legs(plan, folder, legs, **options):
    items, state = [], None
    for number, (count, speeds, speed) in enumerate(legs, 1):
        with fl.Loader(build(plan, folder, speeds), **speed, **options) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(state))
            run = iter(loader)
            # Marks are taken as time passes. An odd count asks for one at every item, so both kinds of state come up.
            run.driver.run.marks_every_item |= count % 2 == 1
            items += islice(run, None if number == len(legs) else count)
            if loader.epoch == 1:
                break
            state = json.dumps(loader.state_dict())
    return items


def check_length(sized, count):
    try:
        length = len(sized)
    except TypeError:
        return
    assert length == count


@settings(max_examples=120 * SCALE)
@given(plans(), legs())
def test_a_pipeline_resumed_at_any_speeds_gives_the_models_items(folder, plan, legs):
    expected = modelled(plan, folder)
    check_length(build(plan, folder), len(expected))
    assert in_legs(plan, folder, legs) == expected


@settings(max_examples=4 * SCALE)
@given(plans(), legs(workers=(1, 0, 2), most=3))
def test_workers_may_come_and_go_between_save_and_load(folder, plan, legs):
    assert in_legs(plan, folder, legs) == modelled(plan, folder)


@settings(max_examples=40 * SCALE)
@given(plans(), st.integers(0, 15), st.integers(0, 30))
def test_advancing_passes_over_what_reading_would_give(folder, plan, read, passed):
    expected = modelled(plan, folder)
    read = min(read, len(expected))
    passed = min(passed, len(expected) - read)
    with fl.Loader(build(plan, folder)) as first, fl.Loader(build(plan, folder)) as second:
        run = iter(first)
        assert list(islice(run, read)) == expected[:read]
        first.advance(passed)
        second.load_state_dict(first.state_dict())
        assert list(second) == expected[read + passed :]


@settings(max_examples=40 * SCALE)
@given(plans([name for name, step in STEPS.items() if not step.by_position]), st.integers(2, 4))
def test_ranks_together_give_each_of_the_models_items_once(folder, plan, ranks):
    pipe, items = build(plan, folder), []
    for rank in range(ranks):
        with fl.Loader(pipe, rank=rank, world_size=ranks, uneven="keep") as loader:
            items += (own := list(loader))
            check_length(loader, len(own))
    assert sorted(items) == sorted(modelled(plan, folder))


@settings(max_examples=40 * SCALE)
@given(plans(), legs(), st.integers(2, 4), st.sampled_from(["keep", "drop", "pad"]))
@pytest.mark.filterwarnings("ignore:.*uneven")
def test_lanes_resumed_at_any_speeds_give_the_unbroken_order(folder, plan, legs, lanes, uneven):
    with fl.Loader(build(plan, folder), lanes=lanes, uneven=uneven) as loader:
        unbroken = list(loader)
        check_length(loader, len(unbroken))
    assert in_legs(plan, folder, legs, lanes=lanes, uneven=uneven) == unbroken
