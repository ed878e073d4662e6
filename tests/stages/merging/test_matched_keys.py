import pytest

import feedline as fl
from tests.resuming import cut, rest


def join(left, ref, **options):
    return fl.items(left).zip_with_iter(fl.items(ref), lambda key: key, **options)


@pytest.mark.parametrize("left", [[*range(50), 0], [*range(51)]])
def test_a_repeat_is_found_far_beyond_the_buffer_and_across_resumes(left):
    pipe = join(left, [*range(50), 0, 50], buffer_size=2)
    with pytest.raises(fl.DataError, match="the key 0 twice"):
        list(pipe)
    with fl.Loader(pipe) as loader:
        loader.load_state_dict(cut(pipe, 20)[1])
        assert next(iter(loader)) == (20, 20)
        state = loader.state_dict()
    with pytest.raises(fl.DataError, match="the key 0 twice"):
        rest(pipe, state)


def test_keys_may_come_again_in_a_later_pass():
    keys = fl.items(range(9)).cycle(3)
    pipe = keys.zip_with_iter(keys, int, buffer_size=4)
    first, state = cut(pipe, 13)
    assert first + rest(pipe, state) == [(n, n) for n in range(9)] * 3


def test_keys_with_no_stable_hash_are_not_taken_for_each_other():
    pipe = join([0.5, 1.5, 2.5], [1.5, 0.5, 2.5])
    assert rest(pipe, cut(pipe, 1)[1]) == [(1.5, 1.5), (2.5, 2.5)]
