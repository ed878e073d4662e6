import copy

import pytest

import feedline as fl
from tests.resuming import cut, rest, streamed


def build(n=3):
    return streamed(range(40)).shuffle(6).filter(bool).batch(n)


def test_maps_and_speed_settings_may_change():
    head, state = cut(build(), 4)
    changed = streamed(range(40)).prefetch(2).shuffle(6).threadpool_map(abs).filter(bool).random_map(lambda x, _: x)
    assert head + rest(changed.batch(3).map(list), state, workers=1, prefetch=3) == list(build())


def test_another_argument_is_an_error_that_names_the_stage_and_both_values():
    with pytest.raises(fl.StateError, match=r"batch\(4\) at test_state.py:\d+ has n=4, .* with n=3"):
        fl.Loader(build(4)).load_state_dict(cut(build(), 4)[1])


def test_another_stage_is_an_error_that_lists_both_plans():
    with pytest.raises(
        fl.StateError, match=r"\[items, shuffle, filter, batch\].*\[items, shuffle, filter, batch, header\]"
    ):
        fl.Loader(build().header(99)).load_state_dict(cut(build(), 4)[1])


def test_a_source_of_another_length_is_an_error():
    with pytest.raises(fl.StateError, match=r"length=6.*length=5"):
        fl.Loader(fl.items(range(6))).load_state_dict(cut(fl.items(range(5)), 1)[1])


def key_paths(value, path=()):
    for name, inner in (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    ):
        if isinstance(name, str) or isinstance(inner, dict):
            yield (*path, name)
        yield from key_paths(inner, (*path, name))


def test_any_missing_key_is_an_error_at_once_and_the_loader_is_unchanged():
    _, state = cut(build(), 4)
    loader = fl.Loader(build())
    paths = list(key_paths(state))
    assert len(paths) > 30
    for *parents, last in paths:
        holder = damaged = copy.deepcopy(state)
        for name in parents:
            holder = holder[name]
        del holder[last]
        with pytest.raises(fl.StateError):
            loader.load_state_dict(damaged)
    assert list(loader) == list(build())


@pytest.mark.parametrize(("change", "message"), [({"feedline": 99}, "Upgrade"), ({"epoch": "0"}, "damaged")])
def test_a_later_format_or_a_damaged_value_is_an_error(change, message):
    with pytest.raises(fl.StateError, match=message):
        fl.Loader(build()).load_state_dict(cut(build(), 1)[1] | change)


def test_a_state_shares_nothing_with_the_loader():
    loader = fl.Loader(build())
    _, state = cut(build(), 4)
    loader.load_state_dict(state)
    state["position"].clear()
    loader.state_dict()["position"].clear()
    assert list(loader) == list(build())[4:]
