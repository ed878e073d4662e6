import random
import warnings

import numpy as np
import pytest

import feedline as fl
from tests.resuming import cut, rest

IMAGE = np.arange(200 * 200, dtype=np.float32).reshape(200, 200)


@pytest.fixture
def A(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations

    return albumentations


@pytest.mark.slow
def test_albumentations_crops_are_each_items_own_on_any_workers_and_after_a_resume(A):
    crop = A.Compose([A.OneOf([A.RandomCrop(4, 4), A.RandomCrop(3, 3)], p=1)], seed=1)

    def built_late():
        import albumentations as A

        late = A.RandomCrop(4, 4)
        return lambda n: int(late(image=IMAGE)["image"][0, 0])

    for fn in (lambda n: int(crop(image=IMAGE)["image"][0, 0]), lambda n: built_late()(n)):
        pipe = fl.items(range(200)).map(fn, seed_globals=True)
        with warnings.catch_warnings(action="error"):
            alone = list(pipe)
        before, state = cut(pipe, 50)
        assert len(set(alone)) > 195
        assert before + rest(pipe, state, workers=2) == alone


@pytest.mark.slow
def test_a_seed_that_the_function_gives_a_transform_holds_and_so_does_one_outside_a_pipe(A):
    def corner(seed):
        return int(A.Compose([A.RandomCrop(4, 4)], seed=seed)(image=IMAGE)["image"][0, 0])

    outside = [corner(seed) for seed in range(5)]
    assert list(fl.items(range(5)).map(corner, seed_globals=True)) == outside == [corner(seed) for seed in range(5)]


class Augment:
    def __init__(self, generator):
        self.steps = [{"generator": generator}]

    def __call__(self, item):
        return self.steps[0]["generator"].random()


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_of_the_functions_own_gives_one_warning(make):
    with pytest.warns(UserWarning, match="of its own.*random_map") as caught:
        list(fl.items(range(50)).map(Augment(make(0)), seed_globals=True))
    assert len(caught) == 1


def test_global_and_unused_generators_give_none():
    unused, draw, other = random.Random(0), random.random, np.random.rand
    with warnings.catch_warnings(action="error"):
        list(fl.items(range(3)).map(lambda n: (unused, draw(), other()), seed_globals=True))
