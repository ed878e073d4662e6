"""Random plans that branch and join again, each checked against its own plain, unbroken run.

`steps.py` checks what each operation means. This looks for what goes wrong between them: a fork under a cycle, a cache
that is read twice, a skip behind a stage that restarts. Every way of reading a plan must give the same items and, after
each item, the same count of skipped errors. A case follows from its seed, and one that fails is made as small as it
can be. For a long search: `python -m tests.model --seconds 600`.
"""

import json
import logging
import random
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import NamedTuple

import feedline as fl
from tests.model import steps as modelled
from tests.model.readers import READERS
from tests.model.steps import SPEEDS, digest, fail_on_multiples

EPOCHS = 2
MOST_ITEMS = 400
MOST_SKIPS = 500
"""Mixes that cycle, one inside another, can read their inputs thousands of times."""

SOURCES = modelled.SOURCES | READERS
# These have no model in lists, which a plan that is checked against itself does not need.
UNMODELLED = {
    "mix by size": lambda p, n, _: fl.mix(
        {"a": p, "b": fl.items(range(n))}, {"a": n, "b": 2}, by=lambda x: x % 3 + 1, stop="all_exhausted"
    ),
    "skips in batches": lambda p, n, _: (
        p.batch(3).map_each(lambda x: fail_on_multiples(x, n), on_error="skip", max_skips=None).unbatch()
    ),
    "bucket_by": lambda p, n, _: p.bucket_by(lambda x: x % 3, n).unbatch(),
    "cutting pack": lambda p, n, mapped: mapped(
        p.map(lambda x: [x % 9999] * (x % 4 + 1)).pack(n + 1), lambda row: digest(row["tokens"])
    ),
    "shuffle once": lambda p, n, _: p.shuffle(buffer_size=n, reshuffle=False),
    "random_split": lambda p, n, _: p.random_split([n, 1], key_fn=int)[0],
}
STEPS = {name: step.build for name, step in modelled.STEPS.items()} | UNMODELLED

# Where two of these meet, most of the faults have been. So they are drawn more often.
HAZARDS = ["skip errors", "skip errors", "cycle", "endless cycle", "apply", "cache", "stored shuffle", "whole shuffle"]
# With only these, `PORTABLE_SOURCES` and no fork, whole lanes run in the workers.
PORTABLE_STEPS = [
    *("map", "filter", "skip errors", "skip errors", "flatmap", "enumerate", "batch", "whole batches", "header"),
    *("skip", "cycle", "endless cycle", "whole shuffle", "sliding shuffle", "pack", "random_map", "bucketbatch"),
    *UNMODELLED,
]
PORTABLE_SOURCES = ["range", "files", "damaged files", *READERS]

SPLITS = {
    "fork": lambda pipe: pipe.fork(2, buffer_size=None),
    "demux": lambda pipe: pipe.demux(2, lambda x: int(x % 3 == 1), buffer_size=None),
    "twice": lambda pipe: (pipe, pipe),
}
JOINS = {
    "concat": lambda a, b: a.concat(b),
    "zip": lambda a, b: a.zip(b).map(digest),
    "zip_longest": lambda a, b: a.zip_longest(b).map(digest),
    "mux": lambda a, b: a.mux(b),
    "mux_longest": lambda a, b: a.mux_longest(b),
    "mix": lambda a, b: fl.mix({"a": a, "b": b}, {"a": 2, "b": 1}, stop="all_exhausted"),
    "cycling mix": lambda a, b: fl.mix({"a": a, "b": b}, {"a": 4, "b": 1}, stop="cycle_until_all_exhausted"),
    "endless mix": lambda a, b: fl.mix({"a": a, "b": b}, {"a": 1, "b": 2}, stop="never").header(40),
}


class Branches(NamedTuple):
    """A step that makes two pipes of one, takes each through steps of its own, and joins them."""

    split: str
    left: tuple
    right: tuple
    join: str


class Leg(NamedTuple):
    """A stretch that one new loader reads."""

    items: int
    speed: int | None = None
    """Seeds the choice of `SPEEDS` for the steps. `None` is plain."""
    workers: int = 0
    prefetch: int = 0
    marks_every_item: bool = False
    start_method: str = "fork"
    """It is much the quickest."""


@dataclass(frozen=True)
class Case:
    source: str
    size: int
    steps: tuple
    legs: tuple
    """After these, one more with the settings of the first reads to the end."""
    lanes: int = 1


def draw(seed, *, workers=False, portable=False):
    rng = random.Random(seed)

    def steps(count, depth):
        return tuple(step(depth) for _ in range(count))

    def step(depth):
        if rng.random() < (0.15 if portable else 0.35) / depth**2:
            left, right = (steps(rng.randint(0, 2), depth + 1) for _ in range(2))
            return Branches("twice" if portable else rng.choice(list(SPLITS)), left, right, rng.choice(list(JOINS)))
        names = PORTABLE_STEPS if portable else HAZARDS if rng.random() < 0.65 else list(STEPS)
        return rng.choice(names), rng.randint(1, 6)

    def leg():
        speed = None if portable or rng.random() < 0.4 else rng.randrange(1000)
        count = rng.choice([0, 1, 2, 2]) if workers else 0
        drawn = Leg(rng.randint(0, rng.choice([8, 40])), speed, count, rng.choice([0, 0, 2]), rng.random() < 0.5)
        return drawn._replace(start_method="spawn") if workers and rng.random() < 0.1 else drawn

    sources = PORTABLE_SOURCES if portable else list(modelled.SOURCES if rng.random() < 0.7 else READERS)
    first = (("skip errors", rng.randint(2, 6)),) * (rng.random() < 0.5)
    return Case(
        rng.choice(sources),
        rng.randint(0, 60 if portable else 24),
        first + steps(rng.randint(1, 4), 1),
        tuple(leg() for _ in range(rng.randint(1, 2 if workers else 4))),
        rng.choice([1, 2, 2, 3] if portable else [1, 1, 1, 2, 3]),
    )


def build(case, folder, speed=None):
    rng = random.Random(speed)

    def through(pipe, steps):
        for step in steps:
            mapped, after = SPEEDS["plain" if speed is None else rng.choice(list(SPEEDS))]
            if isinstance(step, Branches):
                left, right = SPLITS[step.split](pipe)
                pipe = after(JOINS[step.join](through(left, step.left), through(right, step.right)))
            else:
                pipe = after(STEPS[step[0]](pipe, step[1], mapped))
        return pipe

    return through(SOURCES[case.source](case.size, folder), case.steps)


def events(loader):
    """Each item, and each end of an epoch, with the count of skips so far."""
    while loader.epoch < EPOCHS:
        for item in loader:
            yield int(item), loader.stats()["skips"]
        yield "end", loader.stats()["skips"]


def unbroken(case, folder):
    """The events of a plain run, or `None` if the plan is too long or one that feedline rightly refuses."""
    try:
        with fl.Loader(build(case, folder), lanes=case.lanes, uneven="keep", prefetch=0) as loader:
            found = list(islice(takewhile(lambda event: event[1] <= MOST_SKIPS, events(loader)), MOST_ITEMS + 1))
            ended = loader.epoch == EPOCHS and loader.stats()["skips"] <= MOST_SKIPS
    except BufferError:  # A step with a small fork, when a mix reads the plan from two places.
        return None
    return found if ended and len(found) <= MOST_ITEMS else None


def in_legs(case, folder):
    found, state = [], None
    for leg in (*case.legs, case.legs[0]._replace(items=MOST_ITEMS + 1)):
        options = {"lanes": case.lanes, "uneven": "keep", "workers": leg.workers, "prefetch": leg.prefetch}
        with fl.Loader(build(case, folder, leg.speed), start_method=leg.start_method, **options) as loader:
            if state is not None:
                loader.load_state_dict(json.loads(state))
            if leg.marks_every_item and loader.epoch < EPOCHS:
                run = iter(loader)
                run.driver.run.marks_every_item = True
                found += (part := [(int(item), loader.stats()["skips"]) for item in islice(run, leg.items)])
                if len(part) < leg.items:
                    found.append(("end", loader.stats()["skips"]))
                    found += islice(events(loader), leg.items - len(part) - 1)
            else:
                found += islice(events(loader), leg.items)
            state = json.dumps(loader.state_dict())
    return found


def fault(case, folder):
    """What is wrong with a case, or `None`."""
    try:
        if (expected := unbroken(case, folder)) is None:
            return None
        found = in_legs(case, folder)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    if found == expected:
        return None
    at = next((at for at, pair in enumerate(zip(found, expected, strict=False)) if pair[0] != pair[1]), None)
    at = min(len(found), len(expected)) if at is None else at
    return f"From event {at} on, (item, skips) is {found[at : at + 4]}, and unbroken {expected[at : at + 4]}."


def smallest(case, folder):
    """A case that still fails, and from which nothing more can be taken."""
    while smaller := next((each for each in _simpler(case) if fault(each, folder)), None):
        case = smaller
    return case


def _simpler(case):
    yield from (replace(case, steps=steps) for steps in _fewer(case.steps))
    for at, leg in enumerate(case.legs):
        plainer = {leg._replace(**{name: value}) for name, value in Leg._field_defaults.items()} - {leg}
        for instead in [()] * (len(case.legs) > 1) + [(each,) for each in sorted(plainer, key=str)]:
            yield replace(case, legs=(*case.legs[:at], *instead, *case.legs[at + 1 :]))
    plainer = replace(case, lanes=1), replace(case, source="range"), replace(case, size=case.size // 2)
    yield from (each for each in plainer if each != case)


def _fewer(steps):
    for at, step in enumerate(steps):
        options = [()]
        if isinstance(step, Branches):
            options += [step.left, step.right, *([(step._replace(join="concat"),)] * (step.join != "concat"))]
            options += [(step._replace(left=left),) for left in _fewer(step.left)]
            options += [(step._replace(right=right),) for right in _fewer(step.right)]
        yield from ((*steps[:at], *instead, *steps[at + 1 :]) for instead in options)


def report(case, folder):
    """Nothing for a sound case, and else its smallest form and what goes wrong."""
    if (first := fault(case, folder)) is None:
        return None
    small = smallest(case, folder)
    return f"{small}\n{fault(small, folder) or f'It fails only at times. At first: {first}'}"


@contextmanager
def quietly():
    logger = logging.getLogger("feedline")
    logger.disabled = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.disabled = False
