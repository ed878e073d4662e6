"""Damaged checkpoints.

One of today's format has a checksum, so it has to be refused, or go on exactly as the sound one does. One of the first
format has none, and a count that is off by one is just another place. It may go on from there, and else has to be
refused with a `StateError`.
"""

import json
import tempfile
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import feedline as fl
from tests.model import tangles
from tests.run.test_damaged_states import REPLACEMENTS, places
from tests.run.test_samples import PIPES
from tests.stages.test_combining_state import plans

_MOST_ITEMS = 200


def _edited(state, rng):
    state = holder = json.loads(json.dumps(state))
    # What the state of a user's object holds is for that object to check.
    found = [(path, value) for path, value in places(state) if "state" not in path[:-1]]
    path, old = rng.choice(found)
    for key in path[:-1]:
        holder = holder[key]
    near = [old + 1, old - 1, -old] if type(old) is int else [old[1:], old * 2] if type(old) in (str, list) else []
    elsewhere = json.loads(json.dumps(rng.choice(found)[1]))
    if rng.random() < 0.2:
        del holder[path[-1]]
    else:
        holder[path[-1]] = rng.choice([rng.choice(REPLACEMENTS), elsewhere, *near])
    return state


def _rest(loader, state):
    """The next items, or `None` if the state is refused."""
    try:
        with loader:
            loader.load_state_dict(state)
            return list(islice(loader, _MOST_ITEMS))
    except fl.StateError:
        return None


@cache
def _folder():
    return tempfile.TemporaryDirectory()


def state(rng):
    case = tangles.draw(rng.randrange(10**9), portable=True)

    def loader():
        return fl.Loader(tangles.build(case, Path(_folder().name)), lanes=case.lanes, uneven="keep")

    with loader() as first:
        list(islice(first, rng.randint(0, 9)))
        sound = json.loads(json.dumps(first.state_dict()))
    expected = _rest(loader(), sound)
    assert expected is not None
    for _ in range(5):
        assert _rest(loader(), edited := _edited(sound, rng)) in (None, expected), edited


@cache
def _released(kind):
    return json.loads((Path(__file__).parents[2] / "samples" / f"{kind}-states-1.json").read_text())


def released_state(rng):
    for _ in range(3):
        name = rng.choice(list(PIPES))
        sound = _released("engine")[f"{name}, lanes={rng.choice([1, 2])}"]["state"]
        _rest(fl.Loader(PIPES[name](), uneven="keep"), _edited(sound, rng))
        name, pipe = rng.choice(list(plans({"a": 1, "b": 3}).items()))
        with suppress(fl.DataError):  # From another place, the sides of a join may no longer match.
            _rest(fl.Loader(pipe), _edited(_released("combining")[name]["state"], rng))
