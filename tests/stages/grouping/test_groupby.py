import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.testing import check_pipe
from tests.resuming import cut, rest


def first(item):
    return item[0]


def model(items, buffer_size, group_size, guaranteed):
    """Groups as lists, with those under `guaranteed` dropped from a full buffer."""
    held, out = [], []

    def take(key):
        group = [item for item in held if item[0] == key]
        held[:] = [item for item in held if item[0] != key]
        return group

    for item in items:
        held.append(item)
        keys = [key for key, _ in held]
        if keys.count(item[0]) == group_size:
            out.append(take(item[0]))
        elif len(held) == buffer_size and len(group := take(max(keys, key=keys.count))) >= guaranteed:
            out.append(group)
    while held:
        out.append(take(held[0][0]))
    return out


@settings(max_examples=150)
@given(st.text("abcde", min_size=10, max_size=80), st.integers(3, 9), st.sampled_from([None, 2, 3]), st.data())
def test_groups_match_a_list_model_also_after_a_resume(keys, buffer_size, group_size, data):
    items = list(zip(keys, range(80), strict=False))
    least = data.draw(st.integers(1, group_size or 3))
    pipe = fl.items(items).groupby(
        first, buffer_size=buffer_size, group_size=group_size, guaranteed_group_size=least, drop_remaining=True
    )
    expected = model(items, buffer_size, group_size, least)
    before, state = cut(pipe, data.draw(st.integers(0, len(expected))))
    assert before + rest(pipe, state) == expected


def test_lanes_get_whole_groups():
    pipe = fl.items(["a1", "b1", "a2", "c1", "b2"]).groupby(first, keep_key=True)
    assert check_pipe(pipe, workers=0, lanes=2) == [("a", ["a1", "a2"]), ("b", ["b1", "b2"]), ("c", ["c1"])]


def test_a_group_that_would_leave_too_small_is_an_error_that_names_its_key():
    with pytest.raises(BufferError, match=r"groupby\(first, buffer_size=3\) is full.*key 'b', has 2 of the 3"):
        list(fl.items(["a1", "b1", "b2"]).groupby(first, buffer_size=3, group_size=3))


def test_an_unhashable_key_is_an_error_that_names_the_item():
    with pytest.raises(TypeError, match="unhashable") as caught:
        list(fl.items([[0], [[]]]).groupby(first))
    assert "on item 1" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    "options", [{"group_size": 0}, {"group_size": 3, "buffer_size": 2}, {"group_size": 2, "guaranteed_group_size": 3}]
)
def test_sizes_that_cannot_be_met_are_refused(options):
    with pytest.raises(ValueError, match="group_size"):
        fl.items([]).groupby(first, **options)
