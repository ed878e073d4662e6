"""Every value of a state is replaced in turn, by one of another type or by a huge one."""

import copy
import json
from itertools import islice

import pytest

import feedline as fl
from tests.run.test_samples import PIPES

REPLACEMENTS = [None, True, "x", 1.5, [], {}, [7], {"x": 7}, 10**30, 10**12]


def places(value, path=()):
    for key, part in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key), part
        yield from places(part, (*path, key))


def edits(state):
    for path, old in places(state):
        for new in REPLACEMENTS:
            if type(new) is not type(old) or type(new) is int:
                edited = holder = copy.deepcopy(state)
                for key in path[:-1]:
                    holder = holder[key]
                holder[path[-1]] = new
                yield path, new, edited


def test_any_edit_of_a_new_state_is_refused_at_the_load():
    sources = {"a": fl.items(range(50)).filter(lambda n: n % 3), "b": fl.items(range(50, 99))}
    pipe = fl.mix(sources, stop="all_exhausted").shuffle(buffer_size=4).batch(2)
    loader = fl.Loader(pipe)
    list(islice(loader, 5))
    for _, _, edited in edits(json.loads(json.dumps(loader.state_dict()))):
        with pytest.raises(fl.StateError):
            loader.load_state_dict(edited)


def test_merging_and_changing_check_the_states_too():
    pipe = fl.items(range(20)).batch(2)
    first, second = (fl.Loader(pipe, rank=rank, world_size=2).state_dict() for rank in range(2))
    with pytest.raises(fl.StateError, match="checksum"):
        fl.merge_states([first, second | {"skips": 3}])
    with pytest.raises(fl.StateError, match="checksum"):
        fl.Loader(pipe).load_state_dict(fl.merge_states([first, second]) | {"epoch": 3}, allow_changes=True)


def test_the_checksum_survives_a_new_order_of_keys_and_keys_of_the_users_own():
    loader = fl.Loader(fl.items(range(9)).shuffle(buffer_size=3), lanes=2)
    next(iter(loader))
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict(), sort_keys=True)) | {"step": 1})


def could_be_right(path, new):
    """Values that nothing else in a state contradicts."""
    stored = "items" in path or "state" in path
    free = path in [("seed",), ("epoch",)] or (path[0] == "journals" and new in (10**12, [], {}))
    return stored or free or (new is None and (path == ("position",) or path[-2:-1] == ("lanes",)))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("name", PIPES)
def test_an_edit_of_a_version_1_state_is_refused_or_harmless(name, lanes, samples):
    sample = json.loads((samples / "engine-states-1.json").read_text())[f"{name}, lanes={lanes}"]
    wrong = []
    for path, new, edited in edits(sample["state"]):
        if could_be_right(path, new):
            continue
        loader = fl.Loader(PIPES[name](), uneven="keep")
        try:
            loader.load_state_dict(edited)
            rest = list(islice(loader, 1000))
        except fl.StateError:
            continue
        except Exception as error:
            rest = error
        if rest != sample["rest"]:
            wrong.append((path, new, repr(rest)[:40]))
    assert wrong == []
