from pathlib import PurePosixPath

import numpy as np
import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.resuming import Spy, cut, rest, streamed

WEIGHTS = {"train": 0.7, "valid": 0.2, "none": 0, "test": 0.1}

SPLITS = {
    "indexed": lambda n, seed: fl.items(range(n)).random_split(WEIGHTS, seed),
    "of known length": lambda n, seed: streamed(range(n)).random_split(WEIGHTS, seed),
    "of unknown length": lambda n, seed: fl.items(lambda: range(n)).random_split(WEIGHTS, seed),
    "by key": lambda n, seed: fl.items(range(n)).shuffle().random_split(WEIGHTS, seed, str),
}


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_parts_are_disjoint_complete_and_the_same_in_every_epoch_seed_and_rank(split):
    parts = [sorted(part) for part in split(2000, 1)]
    assert sorted(n for part in parts for n in part) == list(range(2000))
    assert [len(part) for part in parts] == pytest.approx([1400, 400, 0, 200], rel=0.15)
    valid = split(2000, 1)[1]
    ranks = [fl.Loader(valid, seed=9, rank=rank, world_size=3, uneven="keep") for rank in range(3)]
    for _ in range(2):
        assert sorted(n for loader in ranks for n in loader) == parts[1]
    assert sorted(split(2000, 2)[1]) != parts[1]


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_a_part_resumes(split):
    check_pipe(split(20, 0)[0].shuffle(3), workers=0, lanes=2, cuts=5)


def test_a_seeds_split_never_changes():
    assert {name: list(split(20, 0)[1]) for name, split in SPLITS.items()} == {
        "indexed": [8, 15, 16, 1],
        "of known length": [0, 4, 15, 16],
        "of unknown length": [1, 16],
        "by key": [8, 10],
    }


def test_a_part_of_an_indexed_pipe_has_an_exact_size_and_reads_only_its_own_records():
    spy = Spy()
    train, valid = fl.items(range(100_000)).map(spy).random_split([99_997, 3])
    assert (len(train), len(valid)) == (99_997, 3)
    assert list(valid.shuffle()) == spy.seen


def test_a_record_keeps_its_part_when_others_are_dropped_or_added():
    def valid(source, key_fn=None):
        return set(source.random_split([1, 1], key_fn=key_fn)[1])

    numbers = fl.items(range(100))
    assert valid(numbers.filter(lambda x: x % 3)) == {x for x in valid(numbers.filter(lambda x: True)) if x % 3}
    assert valid(fl.items(range(50, 200)), int) & set(range(100)) == valid(numbers, int) & set(range(50, 100))


def test_keys_of_several_kinds_keep_their_records_together():
    def groups(key_fn):
        return [x // 4 for x in fl.items(range(80)).random_split([1, 1], key_fn=lambda x: key_fn(x // 4))[0]]

    assert groups(int) == groups(np.int16)
    assert groups(str) == groups(lambda n: PurePosixPath(str(n)))
    kept = groups(lambda n: (bytes([n]), "x"))
    assert 0 < len(kept) == 4 * len(set(kept)) < 80
    with pytest.raises(TypeError, match="key_fn must give a string"):
        groups(lambda n: object())


class Reshuffling(list):
    def set_epoch(self, epoch):
        self.reverse()


@pytest.mark.parametrize(
    "pipe",
    [
        fl.items(range(9)).shuffle().map(str),
        streamed(range(9)).shuffle(4, seed=1),
        fl.items(range(9)).cycle(2),
        fl.mix({"a": fl.items("ab"), "b": fl.items("c")}),
        fl.items(Reshuffling("abc"), indexed=False),
    ],
    ids=repr,
)
def test_without_a_key_it_is_refused_where_a_records_index_can_change(pipe):
    with pytest.raises(ValueError, match=r"(?s)would leak.*pass key_fn"):
        pipe.random_split([1, 1])


def test_total_length_gives_exact_sizes_and_is_checked():
    def valid(n):
        return fl.items(lambda: range(n)).random_split({"train": 7, "valid": 3}, total_length=10, target="valid")

    assert len(valid(10)) == len(list(valid(10))) == 3
    for n, found in [(9, "9"), (11, "more")]:
        with pytest.raises(fl.DataError, match=f"total_length=10, and its input has {found} items"):
            list(valid(n))


def test_a_state_does_not_load_into_another_split():
    _, state = cut(fl.items(range(9)).random_split([1, 1], 0)[0], 2)
    with pytest.raises(fl.StateError, match="seed=1, but the state was saved with seed=0"):
        rest(fl.items(range(9)).random_split([1, 1], 1)[0], state)


@pytest.mark.parametrize("key_fn", [None, str])
def test_a_part_splits_again_in_proportion_with_the_same_seed(key_fn):
    part = fl.items(lambda: range(4000))
    for size in (2000, 1000, 500):
        part, other = part.random_split([1, 1], key_fn=key_fn)
        assert [len(list(each)) for each in (part, other)] == pytest.approx([size, size], rel=0.15)
    assert list(other.header(5)) == ([6, 9, 11, 14, 17] if key_fn is None else [2, 18, 23, 25, 29])


def test_records_that_are_numbered_afresh_after_a_random_map_need_a_key():
    drawn = fl.items(range(100)).random_map(lambda n, rng: [n] * (rng.random() < 0.7))
    for renumbered in (drawn.flatmap(), drawn.filter(bool).batch(1)):
        with pytest.raises(ValueError, match="would leak"):
            renumbered.random_split([1, 1])
    train, valid = (fl.Loader(part.flatmap()) for part in drawn.filter(bool).random_split([1, 1]))
    assert not {*train, *train} & {*valid, *valid}


@pytest.mark.parametrize(
    "renumbered",
    [
        lambda pipe: pipe.map(int, on_error="skip").flatmap(range),
        lambda pipe: pipe.map(range, on_error="skip").map(list).unbatch(),
        lambda pipe: pipe.map(int, on_error="skip").batch(2),
    ],
)
def test_an_index_that_a_passing_error_would_shift_is_refused(renumbered):
    pipe = renumbered(fl.items(range(9)))
    with pytest.raises(ValueError, match=r"skipped error.*\nSplit before that stage, or pass key_fn"):
        pipe.random_split([1, 1])
    assert sum(len(list(part)) for part in pipe.random_split([1, 1], key_fn=str)) == len(list(pipe))
